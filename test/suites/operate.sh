# shellcheck shell=bash
# dapple-top, dapple-info --pid, and the provider's stall warning.
export targets="libdapple.la tools/dapple-info tools/dapple-top test/system/streamer"
export packages="nftables tmux"

# shellcheck source=test/lib/jobs.sh
source "$TOP/test/lib/jobs.sh"
DAPPLE_TOP=$BUILD/tools/dapple-top

host() {
  local test
  # This one sleeps for most of its 40 s, so it starts first.
  TIMEOUT=120 spawn check "warns once of requests that make no progress" in_job_namespaces warns_of_a_stall
  for test in shows_a_healthy_job names_a_stopped_rank names_a_rank_without_receives \
    names_a_computing_rank names_a_lossy_link names_a_dropped_route names_a_black_hole \
    counts_bulk_bytes_by_peer \
    names_a_straggler names_a_polling_straggler shows_the_age_of_a_handshake \
    rejects_other_processes shows_names_as_text counts_shared_memory_at_exit draws_on_a_terminal; do
    spawn check "${test//_/ }" in_job_namespaces "$test"
  done
  spawn check "prints metrics that promtool accepts" checks_metrics
}

# A loaded host can delay any rank, so the checks repeat these with wait_until.
top_output_matches() { "$DAPPLE_TOP" --once | tee top && grep -Eq -- "$1" top; }
top_json_satisfies() { "$DAPPLE_TOP" --json | tee top && jq -e "$1" top >/dev/null; }
info_json_satisfies() { "$INFO" --json --pid "$1" >info && jq -e "$2" info >/dev/null; }

shows_a_healthy_job() {
  local pids
  start_job
  wait_until top_json_satisfies '.findings == [] and [.processes[].rank] == [0, 1, 2, 3] and
    all(.processes[]; .state == "active") and .processes[0].bytes_received_per_second > 0'
  assert_json ".process.rank == 0 and .ias[0].connections == 3 and
    (.ias[0].address | startswith(\"$LOCAL_ADDRESS QPN \")) and
    any(.settings[]; .option == \"shm\" and .source == \"default\") and
    ([.peers[] | [.rank, .pid, .path]] | sort) ==
      [[1, ${pids[1]}, \"shm\"], [2, ${pids[2]}, \"udp\"], [3, ${pids[3]}, \"udp\"]] and
    all(.peers[]; .bytes_received > 0) and all(.connections[]; .state == \"established\")" \
    "$INFO" --pid "${pids[0]}"
  assert_json '.peers[0] | .round_trip_us > 0 and .window_bytes > 0 and .packet_size > 1000 and .packets_sent > 0' \
    "$INFO" --pid "${pids[2]}"
  expect_output round_trip_min_ns "$INFO" --count 1 --ping "$(jq -r '.peers[0].address' json)"
}

names_a_stopped_rank() {
  local pids
  start_job
  kill -STOP "${pids[0]}"
  wait_until top_output_matches "! rank 0 \(pid ${pids[0]}\) is stopped.*: rank 1 .*, rank 2 .* and rank 3"
  expect_output 'state +stopped' "$INFO" --pid "${pids[0]}"
  wait_until info_json_satisfies "${pids[2]}" '.connections[0].stalled_ms > 500 and .peers[0].silent_ms > 500'
  kill -CONT "${pids[0]}"
  wait_until top_json_satisfies '.findings == []'
}

names_a_rank_without_receives() {
  local pids rank
  start_job --no-receives
  wait_until top_json_satisfies '(.findings | length == 1) and
    (.findings[0].text | test("^rank 0 .* posts no receives.*rank 1")) and
    [.processes[].state] == ["blocking", "stalled", "stalled", "stalled"]'
  for rank in 1 2; do
    assert_json '.connections[0] | .waits_for == "receive" and .requests == 8' "$INFO" --pid "${pids[rank]}"
  done
}

names_a_computing_rank() {
  "$STREAMER" --computes >listener 2>&1 &
  local listener=$!
  wait_until grep -qs listening listener
  "$STREAMER" --host "$LOCAL_ADDRESS" >sender 2>&1 &
  wait_until info_json_satisfies "$listener" '.ias[0] | .unpolled_ms > 1000 and .completions_waiting == 8'
  wait_until top_output_matches "! pid $listener (posts no receives|has not polled for messages)"
}

names_a_straggler() {
  local pids
  SLURM_JOB_ID=77 start_job --receiver-pause 200 "$@"
  wait_until top_json_satisfies "[.findings[] | [.kind, .subject]] ==
    [[\"straggler\", \"rank 0 (pid ${pids[0]})\"]] and .processes[0].state == \"straggler\" and
    all(.processes[]; .user == \"$(id -un)\" and .job == \"77\")"
}

counts_bulk_bytes_by_peer() {
  local pids
  start_job --size 1000000
  # shellcheck disable=SC2016
  wait_until info_json_satisfies "${pids[2]}" '(.counters | from_entries.tcp_bytes_sent) as $tcp |
    $tcp > 30000000 and .peers[0].bytes_sent > 0.9 * $tcp'
}

names_a_polling_straggler() { names_a_straggler --poll; }

# The first query comes 3 s after the start of the handshake.
shows_the_age_of_a_handshake() {
  in_remote_netns nft 'add table inet wall; add chain inet wall input { type filter hook input priority 0; }
    add rule inet wall input meta l4proto { udp, tcp } drop'
  DAPPLE_LOG=info "$STREAMER" --host "$REMOTE_ADDRESS" >sender 2>&1 &
  wait_until grep -qs 'open on' sender
  sleep 3
  assert_json '.connections[0] | .waits_for == "handshake" and .stalled_ms > 2000' "$INFO" --pid $!
}

# Debian's package would start a server, so promtool is unpacked from it, once.
find_promtool() {
  command -v promtool && return
  if [[ ! -x $BUILD/promtool ]]; then
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download prometheus >&2 &&
      dpkg-deb -x prometheus_*.deb unpacked && mv unpacked/usr/bin/promtool "$BUILD" || return
  fi
  echo "$BUILD/promtool"
}

checks_metrics() {
  PROMTOOL=$(find_promtool) || fail "cannot download Debian's prometheus package; run apt-get update"
  PROMTOOL=$PROMTOOL in_job_namespaces prints_metrics
}

prints_metrics() {
  local pids
  "$DAPPLE_TOP" --prometheus >dapple.prom
  "$PROMTOOL" check metrics <dapple.prom
  assert_matches '^dapple_processes 0$' dapple.prom
  SLURM_JOB_ID=$'a"b\\c\n\xff' start_job
  kill -STOP "${pids[3]}"
  "$DAPPLE_TOP" --prometheus >dapple.prom
  "$PROMTOOL" check metrics <dapple.prom
  assert_matches '^dapple_findings\{kind="stopped"\} 1$' dapple.prom
  assert_matches '^dapple_process_state\{.*rank="3".*state="stopped"\} 1$' dapple.prom
  assert_matches '^dapple_shm_bytes_sent_total\{.*rank="1".*job_id="a\\"b.*\} [1-9]' dapple.prom
}

names_a_lossy_link() {
  local pids
  start_job
  with_loss 5 wait_until top_output_matches "! the link from rank [23] .* to rank 0 .* loses packets"
}

names_a_dropped_route() {
  local pids
  start_job
  in_remote_netns ip route del "${REMOTE_ADDRESS%.*}.0/24"
  wait_until top_output_matches "! rank [23] .* cannot send to $LOCAL_ADDRESS UDP port [0-9]+: .* no route"
  in_remote_netns ip route add "${REMOTE_ADDRESS%.*}.0/24" dev veth0
  wait_until top_json_satisfies '.findings == []'
}

# Packets go one way only, and no host reports an error.
names_a_black_hole() {
  local pids
  start_job
  nft 'add table inet hole; add chain inet hole input { type filter hook input priority 0; }
    add rule inet hole input meta l4proto { udp, tcp } drop'
  wait_until top_output_matches "! rank 0 .* cannot be reached: it runs.* the route.*: rank 2 .* and rank 3"
}

warns_of_a_stall() {
  local pids rank
  start_job --no-receives
  for rank in 1 2 3; do
    until grep -q 'no progress' "rank$rank"; do sleep 1; done
  done
  sleep 5
  for rank in 1 2 3; do
    assert_matches "warning: requests to rank 0 .* no progress for [3-9][0-9] s: the peer has posted no receive" \
      "rank$rank"
    assert_line_count 2 "rank$rank"
  done
}

rejects_other_processes() {
  expect_output 'no process has a Dapple IA open' "$DAPPLE_TOP"
  expect_error 'there is no process 99999$' "$INFO" --pid 99999
  expect_error "process $$ has no Dapple IA open" "$INFO" --pid $$
  expect_error 'takes a number' "$INFO" --pid self
  expect_error 'takes a number' "$DAPPLE_TOP" --interval 0

  local as_other_user=(setpriv --reuid 4242 --regid 4242 --clear-groups)
  "${as_other_user[@]}" true || skip_check "only root can become another user"
  "$STREAMER" >listener 2>&1 &
  wait_until grep -qs listening listener
  # The other user may have no access to the build directory, but can run an open file.
  expect_error "another user's" "${as_other_user[@]}" /proc/self/fd/9 --pid $! 9<"$INFO"
  expect_output 'no process has' "${as_other_user[@]}" /proc/self/fd/9 9<"$DAPPLE_TOP"
}

shows_names_as_text() {
  local name=$'a\e[2J) T\n'
  ln -s "$STREAMER" "$name"
  DAPPLE_LOG_FILE=$'log\e[2J\tx' "./$name" >listener 2>&1 &
  wait_until grep -qs listening listener
  { "$DAPPLE_TOP" && "$INFO" --pid $!; } >out
  assert_matches 'idle .* a\\x1b\[2J\) T\\x0a$' out
  assert_matches 'log_file +log\\x1b\[2J\\x09x' out
  if grep -q $'\e' out; then fail "a control character is in the output"; fi
}

counts_shared_memory_at_exit() {
  "$STREAMER" >listener 2>&1 &
  wait_until grep -qs listening listener
  DAPPLE_COUNTERS=close expect_output 'counters: .* shm_requests=16 shm_bytes_sent=131072 ' \
    "$STREAMER" --host "$LOCAL_ADDRESS" --messages 16
  wait_until info_json_satisfies $! '[.counters[] | select(.name | test("^shm_.*rece")) | .value] == [16, 131072]'
}

draws_on_a_terminal() {
  local pids
  start_job
  kill -STOP "${pids[3]}"
  tmux -S tmux -f /dev/null new-session -d -x 100 -y 30 "$DAPPLE_TOP; echo status \$?; sleep 60"
  wait_until screen_matches "^! rank 3 .* is stopped"
  tmux -S tmux send-keys Down
  wait_until screen_matches "^Peers of pid"
  tmux -S tmux send-keys q
  wait_until screen_matches "^status 0"
}

screen_matches() { tmux -S tmux capture-pane -p >screen && grep -Eq -- "$1" screen; }
