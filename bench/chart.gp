# gnuplot -c chart.gp PATH TEST: draws PATH-TEST.txt, whose first column is the size, as PATH-TEST.svg.
name = ARG1 . "-" . ARG2
set terminal svg size 760,440 font "sans-serif,13" background "white" noenhanced
set output name . ".svg"
set title "Send " . ARG2 . (ARG1 eq "shm" ? ", shared memory" : ", loopback at MTU 1500")
set xlabel "message size"
set ylabel (ARG2 eq "latency" ? "microseconds, one way (lower is better)" : "GB/s (higher is better)")
set datafile missing "-"
stats name . ".txt" using 1 skip 1 nooutput
set logscale x 2
if (ARG2 eq "latency") { set logscale y } else { set yrange [0:*] }
set xtics 8, 8 nomirror format "%.0b %BB"
set ytics nomirror
set border 3
set grid linecolor "#dddddd" linetype 1
set key top left Left reverse
colours = "#000000 #0072b2 #56b4e9 #d55e00 #e69f00"
plot for [column = 2:STATS_columns] name . ".txt" using 1:column with linespoints \
  title columnheader(column) linewidth (column == 2 ? 3 : 1.5) pointtype 2 * column + 1 \
  pointsize 0.6 linecolor rgb word(colours, column - 1)
