# shellcheck shell=bash
# RoCE and InfiniBand ports that differ, change and fail. ofa-dtest.sh counts rud's queue pairs.
export targets="libdapple.la test/fabrics/fabric-tests test/vm/lid-fabric.la test/vm/verbs-shim.la"

guest() {
  check "the devices are made" make_devices
  TIMEOUT=240 gtest roce run_fabric_tests 'Roce*'
  check "the devices are removed" remove_devices
  VERBS_SHIM_UD_ONLY=1 gtest "ud only" with_shim verbs-shim run_fabric_tests 'UdOnly.*'
  LID_FABRIC_LID=7 gtest infiniband with_shim lid-fabric run_fabric_tests 'Infiniband.*'
}

make_devices() {
  # Soft-RoCE works in the first namespace only, so both ends of the pair stay there.
  echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
  ip -batch - <<COMMANDS
link add jumbo0 mtu 9000 up type veth peer name standard0 mtu 1500
link set standard0 up
address add 10.79.0.1/24 dev jumbo0
address add 10.79.0.2/24 dev standard0
$(print_dummy_commands extra0 10.78.0.1/24)
$(print_dummy_commands six0 'fd00:78::1/64 nodad')
$(print_dummy_commands removed0 10.81.0.1/24)
$(print_dummy_commands removed1 10.82.0.1/24)
COMMANDS
  local name
  for name in jumbo0 standard0 extra0 six0 removed0 removed1; do
    echo "link add rxe_$name type rxe netdev $name"
  done | rdma -b -
}

print_dummy_commands() { printf 'link add %s up type dummy\naddress add %s dev %s\n' "$1" "$2" "$1"; }

remove_devices() {
  printf 'link delete %s\n' jumbo0 extra0 six0 | ip -batch -
  wait_until only_rxe0_is_left
}

only_rxe0_is_left() { [[ $(echo /sys/class/infiniband/*) == /sys/class/infiniband/rxe0 ]]; }

# run_fabric_tests FILTER
run_fabric_tests() {
  {
    print_registry_line plain "rxe0 1"
    print_registry_line rud "rxe0 1 mode=rud"
    print_registry_line udp "roce0 0 link=udp"
    print_registry_line routed "rxe0 1 sl=3 pkey=0x8123 global_routing=on hop_limit=9 traffic_class=32"
    print_registry_line ipv6 "fd00:78::1 0 link=verbs"
    print_registry_line jumbo rxe_jumbo0
    print_registry_line standard rxe_standard0
    print_registry_line extra "10.78.0.1 0 link=verbs"
    print_registry_line removed0 rxe_removed0
    print_registry_line removed1 rxe_removed1
  } >dat.conf
  DAT_OVERRIDE=$PWD/dat.conf DAPPLE_TEST_ENTRY=plain DAPPLE_SHM=off \
    "$BUILD/test/fabrics/fabric-tests" --gtest_filter="$1"
}
