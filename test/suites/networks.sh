# shellcheck shell=bash
# The UDP link on difficult networks: simulated ones in virtual time, then the kernel's own.
export packages="nftables dapl2-utils"
export targets="libdapple.la test/networks/networks-tests tools/perf/dapple-perf tools/dapple-info
  test/conformance/conformance-tests"
INFO=$BUILD/tools/dapple-info
PERF=$BUILD/tools/perf/dapple-perf
# dapple-perf's own control connection.
PERF_PORT=15829

host() {
  TIMEOUT=240 gtest model in_two_netns 1500 "$BUILD/test/networks/networks-tests"
  check "a route with a smaller MTU than its interface causes no IP fragment" \
    in_two_netns 1500 check_route_mtu
  check "a transfer passes a black hole for large packets" in_two_netns 1500 check_mtu_black_hole
  check "mtu limits the packets of both ends" in_two_netns 1500 check_mtu_option
  check "auto takes a routed host's address from lo" in_two_netns 1500 check_routed_host
  check "auto skips a tentative address" in_netns 65536 check_tentative_address
  check "traffic_class sets the DSCP of UDP and TCP" in_two_netns 1500 check_traffic_class
  check "traffic leaves by the named one of two NICs in a subnet" \
    in_two_netns 1500 check_shared_subnet

  check "TCP is used where UDP is dropped" in_two_netns 1500 check_udp_blocked drop
  check "TCP is used where UDP is rejected, with ports and a job key" \
    in_two_netns 1500 check_udp_rejected_with_key
  check "TCP is used where UDP is prohibited, and the log names the firewall" \
    in_two_netns 1500 check_udp_prohibited
  check "a transfer continues when UDP becomes blocked and TCP is reset" \
    in_two_netns 1500 check_udp_blocked_in_transfer
  check "link=tcp: dtest" in_netns 1500 with_tcp_link run_ofa_dtest -b 100003 -B 20
  DAPPLE_TEST_PATH=udp DAPPLE_TEST_SMALL=1 TIMEOUT=200 gtest link=tcp in_netns 1500 with_tcp_link \
    "$BUILD/test/conformance/conformance-tests" \
    --gtest_filter='Transfer.*:*AnySize.*:Datagram.*:OtherProcess.*'
}

# run_transfer LOCAL_ENTRY REMOTE_ENTRY [SIZE COUNT]: sends messages to the remote namespace, and
# verifies them. The default is 8 of 1 MiB.
run_transfer() {
  run_pair --server '^|' in_remote_netns with_entry "$2" "$PERF" -s -P dapple -- \
    with_entry "$1" "$PERF" -h "$REMOTE_ADDRESS" -P dapple -t bandwidth -o send --check \
    -b "${3:-1M}" -n "${4:-8}"
  expect_output '^IpFragCreates +0 ' nstat -asz IpFragCreates
}

# add_input_rules RULE...: filters what this namespace receives. Rules may use the counter "matched".
add_input_rules() {
  nft -f - <<RULES
table ip firewall {
  counter matched {}
  chain input {
    type filter hook input priority 0
    $(printf '%s\n' "$@")
  }
}
RULES
}

# assert_matched_count REGEX
assert_matched_count() { expect_output "packets $1" nft list counter ip firewall matched; }

# drop_udp_longer_than BYTES: in the remote namespace. TCP is dropped too, so that all data uses UDP.
drop_udp_longer_than() {
  in_remote_netns add_input_rules "tcp dport != $PERF_PORT drop" \
    "meta l4proto udp meta length > $1 counter name matched drop"
}

check_route_mtu() {
  ip route add "$REMOTE_ADDRESS/32" dev veth0 mtu 1400
  drop_udp_longer_than 1400
  run_transfer veth0 veth0
  in_remote_netns assert_matched_count '0 '
}

check_mtu_black_hole() {
  drop_udp_longer_than 1300
  run_transfer veth0 veth0
  in_remote_netns assert_matched_count '[1-9]'
}

check_mtu_option() {
  drop_udp_longer_than 1000
  run_transfer veth0 "veth0 mtu=1000"
  # The local end may probe for a larger size, which the remote end never confirms.
  in_remote_netns assert_matched_count '[0-9]{1,2} '
}

check_routed_host() {
  ip address del "$LOCAL_ADDRESS/24" dev veth0
  ip address add 10.77.0.1/32 dev lo
  ip address add "$LOCAL_ADDRESS/32" dev lo
  ip route add "$REMOTE_ADDRESS/32" dev veth0 src "$LOCAL_ADDRESS"
  run_transfer auto veth0
}

check_tentative_address() {
  ip link add eth0 type veth peer name other
  sysctl -q net.ipv6.conf.eth0.dad_transmits=200
  ip link set other up
  ip link set eth0 up
  ip address add fd00:99::1/64 dev eth0
  expect_output 'opens on.*127\.0\.0\.1' with_entry auto "$INFO" --check -P dapple
}

check_traffic_class() {
  local link rules=("tcp sport $PERF_PORT accept" "tcp dport $PERF_PORT accept"
    'meta l4proto { tcp, udp } meta length > 60 ip dscp != 26 counter name matched')
  add_input_rules "${rules[@]}"
  in_remote_netns add_input_rules "${rules[@]}"
  for link in udp tcp; do
    run_transfer "veth0 link=$link traffic_class=104" "veth0 link=$link traffic_class=104"
  done
  assert_matched_count '0 '
  in_remote_netns assert_matched_count '0 '
}

# Each namespace has two NICs in one subnet, on one bridge, with a strict rp_filter. The kernel's
# routes use veth0 here and eth0 there. The rails suite covers link-local IPv6 addresses.
check_shared_subnet() {
  sysctl -q net.ipv6.conf.all.disable_ipv6=1
  ip link add veth1 type veth peer name veth1 netns "$REMOTE_NETNS_PID"
  in_remote_netns add_bridged_nics
  bring_up_interface veth1 1500
  ip address add 10.99.0.101/24 dev veth1
  sysctl -q net.ipv4.conf.all.rp_filter=1

  assert_transfer_leaves_by veth0 eth0
  grep -q 'leaves by another interface than veth1' client.log || fail "client.log has no warning"
  assert_transfer_leaves_by veth1 eth1

  # Source-based routing, as in docs/deploy.md.
  ip route add 10.99.0.0/24 dev veth1 table 101
  ip rule add from 10.99.0.101 table 101
  sysctl -q net.ipv4.conf.all.arp_filter=1
  in_remote_netns ip neighbour flush all
  assert_transfer_leaves_by veth1 eth0
}

add_bridged_nics() {
  ip address flush dev veth0
  ip link add bridge0 up arp off type bridge
  local index
  for index in 0 1; do
    ip link set "veth$index" master bridge0 up
    ip link add "port$index" master bridge0 up type veth peer name "eth$index"
    ip link set "eth$index" up
  done
  ip address add "$REMOTE_ADDRESS/24" dev eth0
  ip address add 10.99.0.102/24 dev eth1
  sysctl -q net.ipv4.conf.all.rp_filter=1
}

# assert_transfer_leaves_by INTERFACE REMOTE_ENTRY: the local entry names veth1.
assert_transfer_leaves_by() {
  local initial_count
  initial_count=$(get_sent_bytes "$1")
  run_transfer veth1 "$2"
  (($(get_sent_bytes "$1") - initial_count > 8 << 20)) || fail "the data did not leave by $1"
  ! grep 'still trying' client.log || fail "the connection was delayed"
}

# check_udp_blocked ACTION [OPTION...]: both namespaces apply ACTION to all UDP.
check_udp_blocked() {
  add_input_rules "meta l4proto udp $1"
  in_remote_netns add_input_rules "meta l4proto udp $1"
  run_transfer "veth0 counters=close ${*:2}" "veth0 ${*:2}"
  grep -Eq 'udp_blocked_peers=[1-9]' client.log || fail "udp_blocked_peers is 0"

  # A lookup by IP address, and a ping.
  in_remote_netns with_entry "veth0 ${*:2}" "$INFO" -P dapple --listen 4000 >listener 2>&1 &
  wait_until grep -qs qualifier listener
  with_entry "veth0 ${*:2}" "$INFO" -P dapple --ping "$REMOTE_ADDRESS:4000"
}

check_udp_rejected_with_key() {
  (umask 077 && head -c 32 /dev/urandom >job.key)
  check_udp_blocked reject ports=50000-50003 "key_file=$PWD/job.key"
}

check_udp_prohibited() {
  check_udp_blocked 'reject with icmp type admin-prohibited'
  grep -q 'a firewall rejects UDP' client.log || fail "client.log does not name the firewall"
}

# The remote namespace passes 500 UDP packets. Messages are short, so they all use the tunnel, and
# every 200th of its segments gets a reset.
check_udp_blocked_in_transfer() {
  in_remote_netns add_input_rules 'meta l4proto udp numgen inc mod 1000000000 > 500 drop' \
    'meta l4proto tcp meta length > 500 numgen inc mod 200 == 199 counter name matched reject with tcp reset'
  run_transfer veth0 veth0 1000 3000
  in_remote_netns assert_matched_count '[1-9]'
}

# with_tcp_link COMMAND...: runs it with link=tcp, where no UDP passes.
with_tcp_link() {
  add_input_rules 'meta l4proto udp drop'
  with_entry "lo 0 shm=off link=tcp" "$@"
}
