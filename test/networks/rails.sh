# shellcheck shell=bash
# Two hosts with two NICs each, for the rails suite and for scripts/stress.
INFO=$BUILD/tools/dapple-info
PERF=$BUILD/tools/perf/dapple-perf

# on_both_hosts COMMAND...
on_both_hosts() {
  "$@"
  in_remote_netns "$@"
}

# with_two_links one|two COMMAND...: inside in_two_netns, adds veth1 beside veth0, in the same subnet
# or in a second one.
with_two_links() {
  local prefix=10.98.0.
  [[ $1 == two ]] || prefix=10.99.0.10
  ip link add veth1 type veth peer name veth1 netns "$REMOTE_NETNS_PID"
  ip address add "${prefix}1/24" dev veth1
  in_remote_netns ip address add "${prefix}2/24" dev veth1
  on_both_hosts ip link set veth1 up
  wait_until is_veth_running veth1
  wait_until in_remote_netns is_veth_running veth1
  "${@:2}"
}

# limit_links RATE: the links, and not the CPU, then decide how a transfer is spread.
limit_links() {
  local interface
  for interface in veth0 veth1; do
    tc qdisc replace dev "$interface" root tbf rate "$1" burst 16k limit 128k
  done
}

# start_transfer COUNT: starts a checked stream of COUNT messages of 256 KiB, with default settings.
start_transfer() {
  # The control connection of dapple-perf must not fail. Its link-local addresses make it no rail.
  ip link add vethcontrol type veth peer name vethcontrol netns "$REMOTE_NETNS_PID"
  ip address add 169.254.0.1/24 dev vethcontrol
  in_remote_netns ip address add 169.254.0.2/24 dev vethcontrol
  on_both_hosts ip link set vethcontrol up
  print_registry_line dapple auto >dat.conf
  export DAT_OVERRIDE=$PWD/dat.conf
  nsenter --target "$REMOTE_NETNS_PID" --net "$PERF" -s >server.log 2>&1 &
  server_pid=$!
  wait_until in_remote_netns is_tcp_listening 15829
  "$PERF" -h 169.254.0.2 -t bandwidth -o send --check --wait evd -w 8 -b 256K -n "$1" \
    >client.log 2>&1 &
  client_pid=$!
  wait_until is_sending_on veth1 0
}

# is_sending_on INTERFACE INITIAL_BYTE_COUNT
is_sending_on() {
  assert_transfer_is_running
  (($(get_sent_bytes "$1") > $2 + 500000))
}

assert_transfer_is_running() {
  kill -0 "$client_pid" 2>/dev/null || { print_pair_logs && fail "the transfer has ended early"; }
}

finish_transfer() {
  tc qdisc delete dev veth0 root
  tc qdisc delete dev veth1 root
  wait "$client_pid" || { print_pair_logs && fail "the client has failed"; }
  wait "$server_pid" || { print_pair_logs && fail "the server has failed"; }
}

get_receive_count() {
  "$INFO" --pid "$server_pid" --json | jq '[.counters[] | select(.name == "udp_receives").value] | add'
}

# has_receive_count COUNT: if not, sets the caller's `stalled_time` to the start of the query.
has_receive_count() {
  local query_time=${EPOCHREALTIME/[.,]/}
  assert_transfer_is_running
  (($(get_receive_count) < $1)) || return 0
  stalled_time=$query_time
  return 1
}

# count_log_lines INTERFACE down|up
count_log_lines() { grep -c "rail $1 to .* is $2" client.log || true; }

# has_log_lines INTERFACE down|up COUNT
has_log_lines() {
  assert_transfer_is_running
  (($(count_log_lines "$1" "$2") >= $3))
}

# set_link INTERFACE down|up CAUSE: cause 0 is the local NIC, 1 the remote NIC, and 2 a switch that
# drops all packets and keeps the carrier.
set_link() {
  case $3-$2 in
    0-*) ip link set "$1" "$2" ;;
    1-*) in_remote_netns ip link set "$1" "$2" ;;
    2-down) on_both_hosts nft "add table netdev outage
      add chain netdev outage arrivals { type filter hook ingress device $1 priority 0; policy drop; }" ;;
    2-up) on_both_hosts nft delete table netdev outage ;;
  esac
}

# check_failover ROUND_COUNT [MAX_PAUSE_MS]: each link goes down and up in each round. A pause lasts
# from a failure until the last query that finds under three more messages, so a slow query does
# not count.
check_failover() {
  local round interface cause start_time stalled_time pause max_pause=0
  limit_links 40mbit
  start_transfer $((400 + 160 * $1))
  for ((round = 1; round <= $1; ++round)); do
    for interface in veth0 veth1; do
      cause=$(((round + ${interface#veth}) % 3))
      start_time=${EPOCHREALTIME/[.,]/} stalled_time=$start_time
      set_link "$interface" down "$cause"
      wait_until has_receive_count $(($(get_receive_count) + 3))
      pause=$(((stalled_time - start_time) / 1000))
      echo "round $round, $interface, cause $cause: a pause of $pause ms"
      max_pause=$((pause > max_pause ? pause : max_pause))
      wait_until has_log_lines "$interface" down "$round"
      set_link "$interface" up "$cause"
      wait_until has_log_lines "$interface" up "$round"
      wait_until is_sending_on "$interface" "$(get_sent_bytes "$interface")"
    done
  done
  finish_transfer
  echo "$((2 * $1)) failures, and a maximum pause of $max_pause ms"
  grep -v 'warning: rail \|measuring' client.log
  (($(grep -c 'warning: rail ' client.log) == 4 * $1)) ||
    { print_pair_logs && fail "client.log does not have one warning for each change"; }
  ((max_pause <= ${2:-max_pause})) || fail "a pause has exceeded $2 ms"
}
