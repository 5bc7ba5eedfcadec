# After median.awk: reads the rows, then the measurements, and computes medians over the rounds. A missing value is 0.

FNR == NR {
  rows[++row_count] = $1
  test[$1] = $3; bytes[$1] = $5; target[$1] = $6; min_target[$1] = $7
  is_baseline_reference[$1] = $8 ~ /^=/
  next
}

{
  if ($2 > round_count) round_count = $2
  keep_best($1, $2, $3, $4)
  if ($3 != "Dapple" && ($3 != "baseline" || is_baseline_reference[$1])) keep_best($1, $2, "best", $4)
}

function keep_best(row, round, implementation, microseconds) {
  if (!cost[row, round, implementation] || microseconds + 0 < cost[row, round, implementation])
    cost[row, round, implementation] = microseconds + 0
}

# Microseconds per message of `implementation`; with `base`, how many times faster `implementation` is than that.
function get_median(row, implementation, base,    round, value, list) {
  for (round = 1; round <= round_count; ++round) {
    value = cost[row, round, implementation]
    if (value && base != "") value = cost[row, round, base] / value
    if (value) list = list sprintf(" %.17g", value)
  }
  return compute_median(list)
}
