# After bench/medians.awk, whose rows are the sizes here: prints the tables of compare-tcp.

function print_table(offset,    r, p, row, ratio, log_sum) {
  print "| Offset " offset ": bytes | Ping-pong, µs: Dapple | TCP | Ratio | Stream, µs: Dapple | TCP | Ratio | Exchange, µs: Dapple | TCP | Ratio |"
  print "|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
  for (r = 1; r <= row_count; ++r) {
    printf "| %d |", rows[r]
    for (p = 1; p <= pattern_count; ++p) {
      row = offset "-" patterns[p] "-" rows[r]
      ratio = get_median(row, "Dapple", "TCP")
      printf " %.1f | %.1f | %.2f |", get_median(row, "Dapple"), get_median(row, "TCP"), ratio
      log_sum += log(ratio)
    }
    print ""
  }
  printf "\nThe geometric mean of the ratios is %.2f.\n\n", exp(log_sum / (pattern_count * row_count))
}

END {
  pattern_count = split("ping-pong stream exchange", patterns)
  offset_count = split(offset_list, offsets)
  for (o = 1; o <= offset_count; ++o) print_table(offsets[o])
}
