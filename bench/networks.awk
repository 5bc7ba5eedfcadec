# After median.awk: makes the tables of bench/networks from lines of: row, implementation, p99 in
# us, goodput in MB/s.

function get_goodput(row, implementation) { return compute_median(samples[row, implementation, "goodput"]) }
function get_p99(row, implementation) { return compute_median(samples[row, implementation, "p99"]) }
function get_ratio(numerator, denominator) { return denominator > 0 ? numerator / denominator : 0 }

function print_alone(row,    cubic, bbr, best, small, large, min_p99) {
  cubic = get_goodput(row, "cubic"); bbr = get_goodput(row, "bbr"); best = cubic > bbr ? cubic : bbr
  small = get_goodput(row, "dapple-small"); large = get_goodput(row, "dapple-large")
  min_p99 = get_p99(row, "cubic") < get_p99(row, "bbr") ? get_p99(row, "cubic") : get_p99(row, "bbr")
  printf "| %-12s | %6.0f | %6.0f | %6.0f | %6.0f | %5.2f | %5.2f | %7.0f | %6.0f | %6.0f |\n",
    row, cubic, bbr, small, large, get_ratio(small, best), get_ratio(large, best), min_p99,
    get_p99(row, "dapple-small"), get_p99(row, "dapple-large")
}

function print_shared(row, tcp,    tcp_goodput, dapple_goodput) {
  tcp_goodput = get_goodput(row, tcp); dapple_goodput = get_goodput(row, "beside-" tcp)
  printf " %6.0f | %6.0f | %5.2f |", tcp_goodput, dapple_goodput, get_ratio(2 * tcp_goodput, tcp_goodput + dapple_goodput)
}

function print_rails(row,    one, all, tcp, dapple) {
  one = get_goodput(row, "dapple-one"); all = get_goodput(row, "dapple-all")
  tcp = get_goodput(row, "mpi-tcp"); dapple = get_goodput(row, "mpi-dapple")
  printf "| %-17s | %6.0f | %6.0f | %5.2f |", row, one, all, get_ratio(all, one)
  if (tcp > 0) printf " %6.0f | %6.0f | %5.2f |\n", tcp, dapple, get_ratio(dapple, tcp)
  else print " - | - | - |"
}

{
  if (!($1 in seen)) rows[++row_count] = $1
  seen[$1] = 1
  samples[$1, $2, "p99"] = samples[$1, $2, "p99"] " " $3
  samples[$1, $2, "goodput"] = samples[$1, $2, "goodput"] " " $4
}

END {
  for (r = 1; r <= row_count; ++r) {
    if (rows[r] ~ /^(shared|rails)/) continue
    if (!alone_count++) {
      print "| Network | CUBIC, MB/s | BBR | Dapple, small buffers | large | Ratio, small | large" \
        " | TCP's p99, us | Dapple's, small | large |"
      print "|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    }
    print_alone(rows[r])
  }
  for (r = 1; r <= row_count; ++r) {
    if (rows[r] !~ /^shared/) continue
    if (!shared_count++) {
      print "\n| Network | CUBIC, MB/s | Dapple beside it | CUBIC's part of a fair share" \
        " | BBR | Dapple beside it | BBR's part |"
      print "|---|--:|--:|--:|--:|--:|--:|"
    }
    printf "| %-17s |", rows[r]
    print_shared(rows[r], "cubic")
    print_shared(rows[r], "bbr")
    print ""
  }
  for (r = 1; r <= row_count; ++r) {
    if (rows[r] !~ /^rails/) continue
    if (!rails_count++) {
      print "\n| Network | Dapple on the best link, MB/s | on both | Ratio" \
        " | Open MPI on its TCP | on Dapple | Ratio |"
      print "|---|--:|--:|--:|--:|--:|--:|"
    }
    print_rails(rows[r])
  }
}
