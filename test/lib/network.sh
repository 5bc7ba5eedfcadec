# shellcheck shell=bash
# Private networks and packet loss.

# Without offloads, a filter sees each packet as a wire would carry it.
bring_up_interface() {
  ip link set "$1" mtu "$2" up
  ethtool -K "$1" gso off gro off tso off tx-udp-segmentation off >/dev/null
}

# in_netns MTU COMMAND...: runs it in a new network namespace that has only lo.
in_netns() {
  local flags=-n
  ((EUID == 0)) || flags=-rn
  unshare "$flags" true || skip_check "this user may not create a network namespace"
  PRIVATE_NETWORK=1 unshare "$flags" "$CALL" with_loopback "$@"
}

with_loopback() {
  bring_up_interface lo "$1"
  "${@:2}"
}

# in_two_netns MTU COMMAND...: runs it in a new namespace whose veth0 is $LOCAL_ADDRESS.
# There, `in_remote_netns COMMAND...` runs in a second one, whose veth0 is $REMOTE_ADDRESS.
export LOCAL_ADDRESS=10.99.0.1 REMOTE_ADDRESS=10.99.0.2
in_two_netns() { in_netns 65536 with_remote_netns "$@"; }

in_remote_netns() { nsenter --target "$REMOTE_NETNS_PID" --net "$CALL" "$@"; }

with_remote_netns() {
  unshare -n sleep infinity &
  export REMOTE_NETNS_PID=$!
  disown
  wait_until test ! "/proc/$REMOTE_NETNS_PID/ns/net" -ef /proc/self/ns/net
  ip link add veth0 type veth peer name veth0 netns "$REMOTE_NETNS_PID"
  bring_up_veth "$LOCAL_ADDRESS" "$1"
  in_remote_netns with_loopback 65536 bring_up_veth "$REMOTE_ADDRESS" "$1"
  wait_until is_veth_running
  wait_until in_remote_netns is_veth_running
  "${@:2}"
}

bring_up_veth() {
  ip address add "$1/24" dev veth0
  bring_up_interface veth0 "$2"
}

# is_veth_running [INTERFACE]
is_veth_running() { [[ $(ip link show "${1:-veth0}") == *'state UP'* ]]; }

get_sent_bytes() { ip -json -stats link show "$1" | jq '.[0].stats64.tx.bytes'; }

# with_loss PERCENT COMMAND...: inside in_netns, drops that percentage of arriving UDP packets, and
# fails if none was dropped. The third packet is always dropped, so that a short run loses one too.
with_loss() {
  [[ ${PRIVATE_NETWORK:-} ]] || fail "with_loss must run inside in_netns"
  nft -f - <<RULES
table inet loss {
  counter dropped {}
  chain input {
    type filter hook input priority 0
    meta l4proto udp numgen inc mod 1000000000 == 2 counter name dropped drop
    meta l4proto udp numgen random mod 100 < $1 counter name dropped drop
  }
}
RULES
  "${@:2}"
  expect_output 'packets [1-9]' nft list counter inet loss dropped
}

# with_shim NAME COMMAND...: preloads test/vm/NAME.c, which `targets` names as test/vm/NAME.la.
with_shim() {
  local shim=$BUILD/test/vm/.libs/$1.so
  [[ -f $shim ]] || fail "$shim is not built"
  LD_PRELOAD=${LD_PRELOAD:+$LD_PRELOAD:}$shim "${@:2}"
}

# with_ud_loss PERCENT COMMAND...: in the guest, what with_loss is on the host.
with_ud_loss() {
  local report=$SCRATCH/verbs-shim.report
  VERBS_SHIM_DROP=$1 VERBS_SHIM_REPORT=$report with_shim verbs-shim "${@:2}"
  expect_output 'dropped=[1-9]' cat "$report"
}

# is_tcp_listening PORT: in this network namespace.
is_tcp_listening() {
  grep -Eqs ":$(printf %04X "$1") 0+:0000 0A" /proc/self/net/tcp{,6}
}
