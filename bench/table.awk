# After medians.awk: prints the table, or with form=columns the data for chart.gp.

function get_unit(row) {
  return test[row] == "latency" ? "us" : test[row] == "bandwidth" ? "GB/s" : \
         test[row] == "rate" ? "M/s" : "k/s"
}

function format_value(row, implementation,    us) {
  if (!(us = get_median(row, implementation))) return "-"
  if (get_unit(row) == "us") return sprintf("%.4g", us)
  return sprintf("%.4g", (get_unit(row) == "GB/s" ? bytes[row] / 1e3 : get_unit(row) == "M/s" ? 1 : 1e3) / us)
}

# Coming within 1.15 times of the baseline mechanism is enough, but never less than the lowest target.
function get_required_ratio(row,    baseline_ratio) {
  baseline_ratio = get_median(row, "baseline", "best") / 1.15
  if (is_baseline_reference[row] || !baseline_ratio || baseline_ratio > target[row]) return target[row]
  return baseline_ratio < min_target[row] ? min_target[row] : baseline_ratio
}

function print_columns(    r, c, line) {
  print "row bytes Dapple " peers
  for (r = 1; r <= row_count; ++r) {
    line = rows[r] " " bytes[rows[r]]
    for (c = 1; c < column_count; ++c) line = line " " format_value(rows[r], columns[c])
    print line
  }
}

function print_cells(row, first, second, ratio, required, result,    c, width) {
  printf "| %-15s | %-4s |", first, second
  for (c = 1; c <= column_count; ++c) {
    width = length(columns[c]) < 8 ? 8 : length(columns[c])
    printf " %" width "s |", row == "heading" ? columns[c] : row == "rule" ? "--:" : format_value(row, columns[c])
  }
  printf " %6s | %6s | %-7s |\n", ratio, required, result
}

function print_table(    r, row, ratio, required) {
  print_cells("heading", "row", "unit", "ratio", "target", "result")
  print_cells("rule", "---", "---", "--:", "--:", "---")
  for (r = 1; r <= row_count; ++r) {
    row = rows[r]
    ratio = get_median(row, "Dapple", "best")
    required = get_required_ratio(row)
    print_cells(row, row, get_unit(row), ratio ? sprintf("%.2fx", ratio) : "-", sprintf("%.2fx", required),
                !ratio ? "no data" : ratio >= required ? "met" : "MISSED")
  }
  print "\nMedians of " round_count + 0 " round(s). The ratio is to the best peer of each round; for"
  print "connections, to plain TCP; for a target that polls occasionally, to one that polls rarely."
  print "Latency is one way, and a GB is 10^9 bytes."
}

END {
  column_count = split("Dapple " peers " baseline", columns, " ")
  if (form == "columns") print_columns(); else print_table()
}
