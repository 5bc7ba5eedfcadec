# shellcheck shell=bash
# Several NICs between two network namespaces: striping, failover, and what the tools show.
export packages="nftables"
export targets="libdapple.la tools/perf/dapple-perf tools/dapple-info tools/dapple-top"

# shellcheck source=test/lib/jobs.sh
source "$TOP/test/lib/jobs.sh"
# shellcheck source=test/networks/rails.sh
source "$TOP/test/networks/rails.sh"

host() {
  local -a two_subnets=(in_two_netns 1500 with_two_links two)
  local -a one_subnet=(in_two_netns 1500 with_two_links one)
  spawn check "a transfer survives the failure of each link, and logs each change once" \
    "${two_subnets[@]}" check_failover 2
  spawn check "the same in one subnet" "${one_subnet[@]}" check_failover 1
  spawn check "dapple-info and dapple-top show the rails" \
    in_job_namespaces with_two_links two check_tools
  spawn check "two subnets: both NICs carry a stream, with a job key and one port" \
    "${two_subnets[@]}" check_with_key_and_port
  spawn check "one subnet without IPv6: both NICs carry a stream" \
    "${one_subnet[@]}" without_ipv6 check_striping auto
  spawn check "one subnet with rp_filter=1: both NICs carry a stream" \
    "${one_subnet[@]}" with_strict_filter with_link_local check_striping auto
  spawn check "link=tcp: both NICs carry a stream" "${two_subnets[@]}" check_striping "auto link=tcp"
  spawn check "ranks on different items of devices connect, with two subnets and rp_filter=1" \
    "${two_subnets[@]}" with_strict_filter check_different_local_ranks
  spawn check "ranks on different items of devices use both NICs" \
    "${two_subnets[@]}" check_different_local_ranks
  spawn check "TCP leaves by the one named NIC of a subnet, bound to it" \
    "${one_subnet[@]}" without_ipv6 check_named_nic ipv4
  spawn check "TCP leaves by the one named NIC of a subnet, from its link-local address" \
    "${one_subnet[@]}" with_link_local check_named_nic ipv6
  wait
}

without_ipv6() {
  on_both_hosts sysctl -q net.ipv6.conf.all.disable_ipv6=1
  "$@"
}

with_strict_filter() {
  on_both_hosts sysctl -q net.ipv4.conf.{all,veth0,veth1}.rp_filter=1
  "$@"
}

with_link_local() {
  on_both_hosts wait_until has_link_local_addresses
  "$@"
}

has_link_local_addresses() { (($(ip -6 -o address show scope link -tentative | wc -l) == 2)); }

# run_transfer ENTRY: sends 16 MiB. The client and the server get local ranks of their own.
run_transfer() {
  limit_links 80mbit
  run_pair --server '^|' --reject warning \
    in_remote_netns with_entry "$1" env MPI_LOCALRANKID="${SERVER_RANK:-0}" "$PERF" -s -- \
    with_entry "$1" env MPI_LOCALRANKID=0 "$PERF" -h "$REMOTE_ADDRESS" -t bandwidth -o send \
    --check --wait evd -w 4 -b 1M -n 16
}

# check_striping ENTRY
check_striping() {
  local interface
  run_transfer "$1"
  for interface in veth0 veth1; do
    (($(get_sent_bytes "$interface") > 2 << 20)) || fail "$interface has sent under 2 MiB"
  done
}

check_with_key_and_port() {
  (umask 077 && head -c 32 /dev/urandom >job.key)
  on_both_hosts nft "add table ip firewall
    add chain ip firewall input { type filter hook input priority 0; }
    add rule ip firewall input udp dport != 50000 drop
    add rule ip firewall input tcp flags syn / syn,ack tcp dport != { 15829, 50000 } drop"
  check_striping "auto ports=50000-50000 key_file=$PWD/job.key"
}

check_different_local_ranks() { SERVER_RANK=1 check_striping "auto devices=veth0:veth1"; }

# check_named_nic ipv4|ipv6
check_named_nic() {
  in_remote_netns nft "add table inet count
    add counter inet count tcp_packets
    add chain inet count input { type filter hook input priority 0; }
    add rule inet count input iifname veth1 meta nfproto $1 meta l4proto tcp counter name tcp_packets"
  run_transfer "auto devices=veth1"
  (($(get_sent_bytes veth0) < 100000)) || fail "veth0 has carried data"
  expect_output 'bytes [0-9]{7}' in_remote_netns nft list counter inet count tcp_packets
}

# has_top_rails TEXT: whether the client's line has it.
has_top_rails() { "$BUILD/tools/dapple-top" --once | grep -E ": +$client_pid " | grep -F " $1 "; }

check_tools() {
  expect_output 'rails +veth0,? veth1' "$INFO"
  limit_links 10mbit
  start_transfer 300
  expect_output 'veth0,veth1' "$INFO" --pid "$client_pid"
  wait_until has_top_rails veth0,veth1
  ip link set veth1 down
  wait_until has_top_rails 'veth0,veth1(down)'
  "$INFO" --pid "$client_pid" --json | jq -e '.peers[0] | .rails_up == "veth0" and .rails_down == "veth1"'
  finish_transfer
}
