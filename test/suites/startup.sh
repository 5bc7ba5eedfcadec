# shellcheck shell=bash
# Start-up and configuration: what an open returns and logs.
export packages="nftables"
export targets="libdapple.la tools/dapple-info test/dtest/dapple-dtest test/vm/lid-fabric.la
  test/system/open-entries"

# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"

readonly DTEST=$BUILD/test/dtest/dapple-dtest
readonly INVALID_SETTING_ERROR='DAT_INVALID_PARAMETER DAT_INVALID_ARG1'
readonly DOWN='DAT_INVALID_ADDRESS DAT_INVALID_ADDRESS_UNREACHABLE'
readonly NO_MEMORY='DAT_INSUFFICIENT_RESOURCES DAT_RESOURCE_MEMORY'

host() {
  local test
  for test in loads_privately skips_sixty_absent_entries classifies_each_word handles_extra_and_missing_words \
    opens_without_an_rdma_device works_with_little_locked_memory own_name_is_not_loopback clamps_or_rejects \
    writes_a_log_file_per_process; do
    spawn check "${test//_/ }" in_netns 65536 "$test"
  done
  for test in connects_different_mtus times_out_on_an_unresponsive_peer; do
    spawn check "${test//_/ }" in_two_netns 9000 with_entry "veth0 0 shm=off" "$test"
  done
  spawn check "names the limit on threads" in_netns 65536 unshare --mount "$CALL" names_thread_limit
  spawn check "1 MiB across user namespaces" shm moves_a_mebibyte env "unshare -r"
  spawn check "1 MiB across PID namespaces" shm moves_a_mebibyte "unshare -pf" "unshare -pf"
  spawn check "1 MiB across mount namespaces" shm moves_a_mebibyte env "unshare -m"
}

guest() {
  local test
  for test in selects_the_routable_gid rejects_what_the_device_lacks verbs_needs_locked_memory \
    unusable_device_is_explained_once looks_like_infiniband; do
    check "${test//_/ }" "$test"
  done
  check "different RoCE MTUs" connects_different_roce_mtus
}

# [WRAPPER=COMMAND] try_open INSTANCE_DATA: leaves the code in "out" and the log in "err".
# shellcheck disable=SC2086
try_open() { with_entry "$1" ${WRAPPER:-} "$OPEN" dapple >out 2>err; }

# assert_opens INSTANCE_DATA: and logs nothing.
assert_opens() {
  try_open "$1"
  assert_line_count 0 err
  assert_matches '^dapple: DAT_SUCCESS' out
}

# assert_open_fails INSTANCE_DATA CODE MESSAGE: with just that line.
assert_open_fails() {
  try_open "$1"
  assert_matches "^dapple: $2\$" out
  assert_matches "^dapple\[[^]]+\] error: .*$3" err
  assert_line_count 1 err
}

# assert_selects INSTANCE_DATA PORT: it opens, on the port so described.
assert_selects() {
  assert_opens "$1"
  with_entry "$1" "$INFO" --check >out
  assert_matches "opens on $2" out
}

# Without the capability, the limit applies to root too.
with_64k_locked() {
  prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock "$@"
}

# moves_a_mebibyte SERVER_WRAPPER CLIENT_WRAPPER
moves_a_mebibyte() { with_wrappers "$1" "$2" run_checked_transfer 127.0.0.1 -b 1M -B 8; }

# run_checked_transfer HOST OPTION...
run_checked_transfer() {
  run_pair --port "$EXCHANGE_PORT" --expect PASSED --reject 'error|fail' \
    as_server "$DTEST" -s "${@:2}" -- as_client "$DTEST" -h "$@"
}

loads_privately() {
  [[ $(readelf -d "$OPEN") != *libdat* ]] || fail "the program is linked with libdat2"
  assert_opens "lo 0"
}

skips_sixty_absent_entries() { with_host_identity node1 /etc/resolv.conf "nameserver 127.0.0.1" opens_only_the_last; }

opens_only_the_last() {
  local i names=() selectors=(mlx4_0 ib7 node2.example.invalid 10.1.2.3 10.1.0.0/16 mic0:ib)
  for i in {1..60}; do
    names+=("absent$i")
    print_registry_line "absent$i" "${selectors[i % 6]} 1"
  done >dat.conf
  print_registry_line good "lo 0" >>dat.conf
  nft 'table inet names { counter queries {}
    chain input { type filter hook input priority 0; th dport 53 counter name queries drop; }; }'
  DAT_OVERRIDE=dat.conf "$OPEN" "${names[@]}" good >out 2>err
  (($(grep -c ": $NO_DEVICE_ERROR\$" out) == 60)) || fail "not all sixty gave $NO_DEVICE_ERROR"
  assert_matches '^good: DAT_SUCCESS' out
  assert_line_count 60 err
  expect_output 'packets 0 ' nft list counter inet names queries
  # A real lookup would have been counted.
  timeout 1 getent hosts node2.example.invalid || true
  expect_output 'packets [1-9]' nft list counter inet names queries
}

classifies_each_word() {
  add_interface eth2 10.2.0.1/24
  add_interface mlx5_ib0 10.3.0.1/24
  add_interface mic0 10.4.0.1/24
  ip address add 10.4.0.2/24 dev mic0 label mic0:ib
  assert_selects "eth2 0" 'UDP \(10.2.0.1 on eth2'
  assert_selects "mlx5_ib0 0" 'UDP \(10.3.0.1 on mlx5_ib0'
  assert_selects "mic0:ib 1" 'UDP \(10.4.0.2 on mic0'
  assert_selects "10.3.0.1 0" 'UDP \(10.3.0.1 on'
  assert_selects "10.3.0.0/16" 'UDP \(10.3.0.1 on'
  MPI_LOCALRANKID=3 DAPPLE_DEVICES=eth2:mic0 assert_selects auto 'UDP \(10.4.0.1 on'
  assert_open_fails "bond0 0" "$NO_DEVICE_ERROR" '"bond0" is not an RDMA device, interface or name'
  ip link set eth2 down
  assert_open_fails "eth2 0" "$DOWN" 'eth2 is down; .*ip link set eth2 up'
}

handles_extra_and_missing_words() {
  local data
  for data in "lo 0 " lo " " "" $'\tLO\t0\tSHM = Off'; do assert_opens "$data"; done
  assert_open_fails "lo one" "$INVALID_SETTING_ERROR" '"one" in dat.conf is not a port number'
  assert_open_fails "lo 0 shmm=off" "$INVALID_SETTING_ERROR" '"shmm" .* did you mean shm'
  assert_open_fails $'lo 0 mode=\e[2J' "$INVALID_SETTING_ERROR" 'mode=\\x1b\[2J'
  {
    print_registry_line blank lo | sed 's/""$/" "/'
    print_registry_line unknown lo | sed 's/""$/"colour=red"/'
  } >dat.conf
  "$INFO" --check --registry dat.conf >out
  assert_matches 'ok +1 +blank +opens' out
  assert_matches 'ok +2 +unknown +opens' out
  assert_matches 'warning +2 .*discards the last field, "colour=red"' out
}

opens_without_an_rdma_device() {
  if compgen -G '/sys/class/infiniband/*'; then skip_check "this machine has an RDMA device"; fi
  assert_open_fails "mlx4_0 1" "$NO_DEVICE_ERROR" 'an RDMA device \(here: none\)'
  assert_open_fails "auto 0 link=verbs" "$NO_DEVICE_ERROR" 'this host has no RDMA device'
  assert_opens auto
  assert_opens "lo 0 shm=off"
}

works_with_little_locked_memory() {
  on_path shm moves_a_mebibyte "$CALL with_64k_locked" "$CALL with_64k_locked"
  on_path udp moves_a_mebibyte "$CALL with_64k_locked" "$CALL with_64k_locked"
}

# RLIMIT_NPROC does not apply to root. The cgroup files are a mock, and that limit causes the
# failure.
names_thread_limit() {
  local limited=(prlimit --nproc=1) directory
  if setpriv --reuid=2001 true; then
    limited=(setpriv --reuid=2001 {--inh-caps,--ambient-caps}"=+dac_override" "${limited[@]}")
  fi
  mount -t tmpfs none /sys/fs/cgroup
  WRAPPER=${limited[*]} assert_open_fails lo "$NO_DEVICE_ERROR" 'ulimit -u., which allows this user 1 '
  for directory in /sys/fs/cgroup{,/pids}; do
    mkdir -p "$directory"
    echo 8 | tee "$directory"/pids.{max,current}
  done
  WRAPPER=${limited[*]} assert_open_fails lo "$NO_DEVICE_ERROR" 'cgroup /sys/fs/cgroup.* its pids.max'
  WRAPPER='prlimit --data=6000000' assert_open_fails lo "$NO_DEVICE_ERROR" 'stack cannot be mapped'
}

own_name_is_not_loopback() {
  add_interface eth0 10.2.0.1/24
  with_host_identity node1 /etc/hosts "127.0.1.1 node1" assert_selects "node1 0 link=udp" 'UDP \(10.2.0.1 on eth0'
}

clamps_or_rejects() {
  DAPL_ACK_RETRY=10 DAPPLE_SHMM=off with_entry lo "$OPEN" dapple dapple >out 2>err
  assert_matches '^dapple: DAT_SUCCESS' out
  assert_matches 'warning: DAPL_ACK_RETRY=10 is out of range \(0 to 7\); using 7' err
  assert_matches 'warning: DAPPLE_SHMM .* did you mean DAPPLE_SHM' err
  assert_line_count 2 err
  DAPPLE_ACK_RETRY=10 assert_open_fails lo "$INVALID_SETTING_ERROR" 'ack_retry takes: 0 to 7'
}

writes_a_log_file_per_process() {
  PMI_RANK=5 try_open "gone0 0 log_file=$PWD/log"
  assert_line_count 0 err
  assert_matches "^dapple\[$(uname -n):[0-9]+ rank 5\] error: .*gone0" log."$(uname -n)".*
  try_open "gone0 0 log=off"
  assert_line_count 0 err
}

# The veth pair drops a frame that is too large for its receiver.
connects_different_mtus() {
  local mtus
  for mtus in 1500/9000 9000/1500; do
    ip link set veth0 mtu "${mtus%/*}"
    in_remote_netns ip link set veth0 mtu "${mtus#*/}"
    with_wrappers env in_remote_netns run_checked_transfer "$LOCAL_ADDRESS" -D -b 1600 -i 1 -B 2
    with_wrappers env in_remote_netns run_checked_transfer "$LOCAL_ADDRESS" -b 9001 -B 8
  done
}

times_out_on_an_unresponsive_peer() {
  local address
  start_remote_listener
  in_remote_netns nft 'table inet udp_filter {
    chain input { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }'
  [[ $address =~ qpn=([^,]+),lid=([^,]+) ]]
  CONNECT_QPN=${BASH_REMATCH[1]} CONNECT_LID=${BASH_REMATCH[2]} assert_times_out 'request'
  CONNECT_IP=$REMOTE_ADDRESS assert_times_out 'lookup'
}

# assert_times_out STEP
assert_times_out() {
  "$OPEN" dapple >out 2>err
  [[ $(grep ^event out) == 'event 0x4007' ]] || { cat out err && fail "expected one TIMED_OUT event"; }
  assert_matches "cannot connect to $REMOTE_ADDRESS.*no response to the .*$1" err
  assert_line_count 1 err
}

selects_the_routable_gid() {
  local data
  for data in "rxe0 1" "roce0 0" auto; do assert_selects "$data" 'rxe0 port 1 \(RoCE, GID 1, 10.77.0.1 on'; done
  assert_selects "rxe0 1 gid=0" 'rxe0 port 1 \(RoCE, GID 0, fe80:'
  assert_json '(.ports[0] | .device == "rxe0" and .mtu == 4096) and .gids[1].interface == "roce0"' "$INFO"
}

rejects_what_the_device_lacks() {
  assert_open_fails "rxe0 2" "$INVALID_SETTING_ERROR" 'rxe0 has no port 2'
  assert_open_fails "rxe0 1 gid=9" "$INVALID_SETTING_ERROR" 'no GID at index 9; .*0, 1'
  assert_open_fails "mlx4_0 1" "$NO_DEVICE_ERROR" 'an RDMA device \(here: rxe0'
  DAPL_IB_PKEY=0x8003 assert_open_fails "rxe0 1" "$INVALID_SETTING_ERROR" 'not in partition 0x8003; .*0xffff'
  DAPL_IB_PKEY=0xffff assert_opens "rxe0 1"
}

verbs_needs_locked_memory() {
  export WRAPPER=with_64k_locked
  assert_open_fails "rxe0 1" "$NO_MEMORY" 'locked-memory limit is 64 KiB; .*ulimit -l'
  assert_opens "lo 0"
  try_open auto
  assert_matches '^dapple: DAT_SUCCESS' out
  assert_matches 'warning: using UDP on roce0 and not RDMA: .*64 KiB' err
  with_entry lo with_64k_locked "$INFO" --check >out
  assert_matches 'warning .*locked memory .*64 KiB' out
}

# add_device NAME ADDRESS MTU: an interface with that name, and the device rxe-NAME on it.
add_device() {
  ip address add "$2/24" dev "$1"
  ip link set "$1" mtu "$3" up
  rdma link add "rxe-$1" type rxe netdev "$1"
}

unusable_device_is_explained_once() {
  ip link add down0 type dummy
  trap 'rdma link delete rxe-down0; ip link delete down0' EXIT
  add_device down0 10.78.0.1 1500
  ip link set down0 down
  assert_open_fails "rxe-down0 1" "$DOWN" 'rxe-down0 port 1 is down'
  with_entry lo "$INFO" --check >out
  assert_matches 'warning .*rxe-down0 port 1 is down' out

  # Another namespace sees rxe0, but none of its addresses.
  in_netns 65536 with_entry auto "$OPEN" dapple dapple >out 2>err
  assert_matches '^dapple: DAT_SUCCESS' out
  (($(grep -c 'using UDP on lo and not RDMA: rxe0 .*this network namespace' err) == 1)) ||
    { cat err && fail "expected one explanation"; }
}

looks_like_infiniband() {
  LID_FABRIC_LID=7 with_shim lid-fabric assert_selects "rxe0 1" \
    'rxe0 port 1 \(InfiniBand, LID 7, 10.77.0.1 on roce0'
}

connects_different_roce_mtus() {
  local mode
  ip link add small type veth peer name large
  trap 'rdma link delete rxe-small; rdma link delete rxe-large; ip link delete small' EXIT
  sysctl -qw net.ipv4.conf.{small,large}.{accept_local=1,rp_filter=0}
  add_device small 10.79.0.1 1500
  add_device large 10.79.0.2 9000
  wait_until eval "[[ \$(rdma link show | grep -c 'rxe-.*ACTIVE') == 2 ]]"
  for mode in rc rud; do
    DAPPLE_MODE=$mode DAPPLE_SHM=off with_wrappers "with_entry small" "with_entry large" \
      run_checked_transfer 127.0.0.1 -D -a -b 2048 -B 2
    DAPPLE_MODE=$mode DAPPLE_SHM=off with_wrappers "with_entry large" "with_entry small" \
      run_checked_transfer 127.0.0.1 -D -a -b 2048 -B 2
  done
}
