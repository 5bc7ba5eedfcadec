# shellcheck shell=bash
# bench/count: its counts are repeatable, and those that follow from the protocol are exact.
export targets="all count-programs"
export packages="valgrind"

host() {
  spawn check "every path is counted" counts_every_path
  spawn check "the provider's counts are within 2% through every DAT library" repeats_on_every_library
}

# assert_rows COUNT: the file "counts" has so many rows with instructions in both libraries.
assert_rows() {
  awk -v expected="$1" 'NR > 1 && $4 > 0 && $5 > 0 { ++count } END { exit count != expected }' counts ||
    fail "expected $1 rows: $(<counts)"
}

counts_every_path() {
  in_netns 65536 true
  "$TOP/bench/count" libdat2 >counts
  assert_rows 30
  # The last columns are system calls, clock reads and packets.
  grep -E '^shm +libdat2 +post-send .* 0\.000 +0\.000 +0\.000$' counts
  grep -E '^udp +libdat2 +post-send .* 1\.000 +[0-9.]+ +1\.000$' counts
}

repeats_on_every_library() {
  in_netns 65536 true
  "$TOP/bench/count" shm >counts
  assert_rows 29
  awk 'NR == 1 { next }
    !($3 in first) { first[$3] = $4 }
    $4 > 1.02 * first[$3] || first[$3] > 1.02 * $4 { print; differs = 1 }
    END { exit differs }' counts
}
