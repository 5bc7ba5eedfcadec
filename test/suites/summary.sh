# shellcheck shell=bash
# The option stats_dir, and dapple-info --summary.
export targets="libdapple.la tools/dapple-info test/system/streamer"
export packages="nftables libxml2-utils"

# shellcheck source=test/lib/jobs.sh
source "$TOP/test/lib/jobs.sh"

host() {
  local test
  for test in counts_bytes_and_names_a_straggler names_a_lossy_link names_a_killed_rank \
    takes_the_latest_run skips_invalid_files survives_an_unwritable_directory keeps_names_as_text \
    counts_tcp_bytes reports_blocked_udp summarizes_10000_ranks; do
    DAPPLE_STATS_DIR=out/stats spawn check "${test//_/ }" in_job_namespaces "$test"
  done
}

assert_summary() { assert_json "$1" "$INFO" --summary out/stats "${@:2}"; }

# Each of 3 senders sends 64 messages of 8,192 bytes.
counts_bytes_and_names_a_straggler() {
  SLURM_JOB_ID=77 run_job --messages 64 --receiver-pause 100
  assert_summary '.job | .id == "77" and .ranks == 4 and .missing_ranks == [] and
    .bytes_sent == 1572864 and .bytes_received == 1572864'
  assert_summary '[.paths[] | [.path, .bytes_sent, .bytes_received]] ==
    [["shm", 524288, 524288], ["udp", 1048576, 1048576]]'
  assert_summary '.message_sizes == [{min_bytes: 8192, max_bytes: 16383, messages: 192}]'
  assert_summary '[.ranks[].bytes_sent] == [0, 524288, 524288, 524288] and
    .ranks[0].bytes_received == 1572864 and .ranks[1].wait_ms > .ranks[0].wait_ms'
  assert_summary '[.findings[].kind] == ["straggler", "fallback"] and
    (.findings[0].subject | startswith("rank 0 ")) and
    (.findings[1].text | test("udp in place of shm.*different network namespaces"))'
  "$INFO" --summary out/stats --plot matrix.svg >text
  assert_matches 'bytes_sent +1.6 MB' text
  xmllint --noout matrix.svg
  [[ $(grep -Eo '[0-9] to [0-9]: [0-9]+' matrix.svg | xargs) == \
    '1 to 0: 524288 2 to 0: 524288 3 to 0: 524288' ]] || fail "the plot has other cells"
}

names_a_lossy_link() {
  with_loss 5 run_job --messages 128
  assert_summary '[.findings[] | select(.kind == "loss") | .subject |
    capture("from rank (?<from>.) .* to rank (?<to>.)") | .from + .to] |
    contains(["20", "30"]) and all(contains("1") | not)'
}

counts_tcp_bytes() {
  SLURM_JOB_ID=bulk run_job --messages 32 --size 100000
  assert_summary '.job.bytes_sent == 9600000 and .job.bytes_received == 9600000 and
    any(.paths[]; .path == "tcp" and .bytes_sent > 0 and .bytes_received > 0)'
  SLURM_JOB_ID=tunnel DAPPLE_LINK=tcp run_job --messages 8
  assert_summary '[.paths[] | [.path, .bytes_sent]] == [["shm", 65536], ["tcp", 131072]]'
}

reports_blocked_udp() {
  nft 'add table inet wall; add chain inet wall input { type filter hook input priority 0; }
    add rule inet wall input iif veth0 meta l4proto udp drop'
  run_job --messages 8
  assert_summary 'any(.findings[]; .kind == "fallback" and (.text | test("firewall blocks UDP")))'
}

has_broken_connection() { grep -Eqs '"break_time_us": [1-9]' out/stats/*.json; }

# As a launcher would, this kills the other ranks once one has died.
names_a_killed_rank() {
  local pids
  start_job
  assert_summary '.findings[0] | .kind == "unfinished" and (.text | contains("sleep 6"))'
  kill -KILL "${pids[2]}"
  wait_until has_broken_connection
  kill -KILL "${pids[0]}" "${pids[1]}" "${pids[3]}"
  assert_summary '.job.missing_ranks == [0, 1, 2, 3] and .findings[0].kind == "killed" and
    (.findings[0].subject | startswith("rank 2 ")) and .findings[1].subject == "ranks 0-1, 3"'
}

takes_the_latest_run() {
  SLURM_JOB_ID=1 run_job --messages 8
  SLURM_JOB_ID=2 run_job --messages 16
  SLURM_JOB_ID=2 run_job --messages 24
  assert_summary '.job.id == "2" and .job.bytes_sent == 3 * 24 * 8192 and
    (.findings[-1].text | startswith("8 files of other runs"))'
  assert_summary '.job.bytes_sent == 3 * 8 * 8192' --job 1
  expect_error 'no file of job "3"; its latest jobs are "2", "1"' "$INFO" --summary out/stats --job 3
}

skips_invalid_files() {
  expect_error 'no process opened Dapple' "$INFO" --summary out/stats
  mkdir -p out/stats
  expect_error 'no process opened Dapple' "$INFO" --summary out/stats
  expect_error 'require --summary' "$INFO" --plot matrix.svg

  run_job --messages 8
  local file
  file=$(grep -l '"rank": 3, "host": "[^"]*", "pid": [0-9]*,$' out/stats/*.json)
  jq '.peers[0].send_bytes = -1' "$file" >out/stats/negative.json
  jq '.dapple_stats = 2' "$file" >out/stats/newer.json
  truncate -s 300 "$file"
  echo '[1]' >out/stats/other.json
  mkfifo out/stats/pipe.json
  assert_summary ".job.missing_ranks == [3] and [.skipped_files[].name] ==
    [\"${file##*/}\", \"negative.json\", \"newer.json\", \"other.json\", \"pipe.json\"]"
  expect_output "skipped ${file##*/}: it is truncated" "$INFO" --summary out/stats
}

survives_an_unwritable_directory() {
  touch out
  run_job --messages 8
  assert_matches 'warning: cannot write statistics to stats_dir=.*: Not a directory' rank1
  assert_line_count 2 rank1
  # The file is larger than this limit, and exceeding it would raise SIGXFSZ.
  rm out
  ulimit -f 1
  run_job --messages 8
  assert_matches 'File too large' rank1
}

keeps_names_as_text() {
  SLURM_JOB_ID=$'<b>&"\\\e[2J\xff' unshare --uts "$CALL" run_job_on_odd_host
  assert_summary '.job.id == "<b>&\"\\\u001b[2J\\xff" and .job.hosts == ["</text>&é"]'
  "$INFO" --summary out/stats --plot matrix.svg >text
  if grep -q $'\e' text; then fail "the output has a control character"; fi
  xmllint --xpath '//*[local-name() = "text"]/text()' matrix.svg >labels
  assert_matches 'in job &lt;b&gt;&amp;"\\\\x1b\[2J\\xff$' labels
  assert_matches '^&lt;/text&gt;&amp;' labels
}

run_job_on_odd_host() {
  printf '</text>&é' >/proc/sys/kernel/hostname || skip_check "this user may not set the host name"
  run_job --messages 8
}

# A ring of 10,000 ranks, made from one real file, in which rank 4321 waits least.
summarizes_10000_ranks() {
  DAPPLE_STATS_DIR=template run_job --messages 8
  mkdir -p out/stats
  jq -cs 'map(select(.rank == 1))[0] | range(10000) as $rank |
    .rank = $rank | .rank_count = 10000 | .host = "node\($rank / 100 | floor)" |
    .counters |= {udp_blocked_peers, tcp_resets, tcp_bytes_sent, tcp_bytes_received} |
    .sampled_ms = 1000 | .wait_ms = (if $rank == 4321 then 10 else 600 end) |
    .peers[0].rank = ($rank + 1) % 10000' template/*.json | split -l 1 -a 4 - out/stats/
  "$INFO" --summary out/stats --plot matrix.svg >text
  assert_matches 'ranks +10000$' text
  assert_matches 'bytes_sent +655 MB$' text
  assert_matches 'rank 4321 .* is a straggler' text
  (($(wc -l <text) <= 50)) || fail "the summary has more than 50 lines"
  xmllint --noout matrix.svg
}
