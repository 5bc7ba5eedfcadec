# After bench/medians.awk, whose rows are the sizes here: prints the tables of compare-osu.

function print_path(path, title,    r, latency, bandwidth, sum) {
  print "| " title ": bytes | Latency, µs: Dapple | Open MPI | Ratio | MB/s: Dapple | Open MPI | Ratio |"
  print "|--:|--:|--:|--:|--:|--:|--:|"
  for (r = 1; r <= row_count; ++r) {
    latency = path "-osu_latency-" rows[r]
    bandwidth = path "-osu_bw-" rows[r]
    printf "| %d | %.2f | %.2f | %.2f | %.0f | %.0f | %.2f |\n", rows[r], get_median(latency, "Dapple"),
           get_median(latency, "best"), get_median(latency, "Dapple", "best"),
           rows[r] / get_median(bandwidth, "Dapple"), rows[r] / get_median(bandwidth, "best"),
           get_median(bandwidth, "Dapple", "best")
    sum += log(get_median(latency, "Dapple", "best") * get_median(bandwidth, "Dapple", "best"))
  }
  printf "\nThe geometric mean of the ratios is %.2f.\n\n", exp(sum / (2 * row_count))
}

END {
  print_path("shm", "Shared memory")
  print_path("udp", "UDP against TCP")
}
