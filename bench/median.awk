# The median of the numbers in `list`, which spaces separate; 0 if there are none.
function compute_median(list,    count, sorted, i, j, value) {
  count = split(list, sorted, " ")
  for (i = 2; i <= count; ++i) {
    value = sorted[i] + 0
    for (j = i; j > 1 && sorted[j - 1] + 0 > value; --j) sorted[j] = sorted[j - 1]
    sorted[j] = value
  }
  return count ? (sorted[int((count + 1) / 2)] + sorted[int(count / 2) + 1]) / 2 : 0
}
