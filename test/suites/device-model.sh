# shellcheck shell=bash
# Real RDMA devices, as far as the model of their drivers in test/device-model shows them.
# shellcheck source=test/lib/device-model.sh
source "$TOP/test/lib/device-model.sh"
# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"
export targets="libdapple.la tools/dapple-info test/conformance/conformance-tests test/device-model/driver-tests
  test/device-model/old-glibc.la $DEVICE_MODEL_TARGETS"

host() {
  export DAPPLE_TEST_SMALL=1 DAPPLE_TEST_IP=10.77.0.1 TIMEOUT=400 JOBS=6
  # These use no RDMA device, and the conformance suite runs them.
  local filter='-EventQueue.*:Notification.*:Registry.*' profile
  for profile in mlx4 mlx5 mlx5-sriov mlx5-roce; do run_conformance_tests "$profile" rc shm=off "$filter"; done
  DAPPLE_TEST_LACKS="pz-windows ep-windows" run_conformance_tests hfi1 rc shm=off "$filter"
  DAPPLE_TEST_LACKS="srq atomics ep-windows long-sge-lists" run_conformance_tests irdma rc shm=off "$filter"
  DAPPLE_TEST_LACKS="pz-windows ep-windows long-sge-lists" run_conformance_tests bnxt_re rc shm=off "$filter"
  run_conformance_tests qedr udp shm=off "$filter"
  run_conformance_tests efa rud shm=off "$filter"
  run_conformance_tests mlx5-roce rud "shm=off mode=rud" "$filter"
  # Here atomics and binds reach the device through the loopback queue pair.
  run_conformance_tests mlx5 shm "" 'Atomics.*:Window.*:*Fault.*:OtherProcess.Serves*'

  run_driver_tests mlx4 'AnyDevice.*:Mellanox.*:Partition.*'
  run_driver_tests mlx5 'AnyDevice.*:BringUp.*:RcDevice.*:Mellanox.*:LocalPeers.*'
  run_driver_tests mlx5-sriov 'AnyDevice.*:VirtualFunction.*'
  run_driver_tests mlx5-roce 'AnyDevice.*:Roce.*:RoceQos.*'
  run_driver_tests hfi1 'AnyDevice.*'
  run_driver_tests irdma 'AnyDevice.*:Irdma.*'
  run_driver_tests efa 'AnyDevice.*'

  run_fork_tests "old kernel" 'Fork.*:Fork/*'
  VERBS_LIBRARY=old run_fork_tests "RHEL 7" 'Fork.*:Fork/*' \
    env LD_PRELOAD="$BUILD/test/device-model/.libs/old-glibc.so"
  run_fork_tests "fork_safe=off" 'ForkSetup.Loses*'
  run_fork_tests "late ibv_fork_init" 'ForkSetup.Warns*'

  for profile in mlx4 mlx5-roce; do
    VERBS_LIBRARY=old spawn check "$profile: self-test on an old libibverbs" with_profile "$profile" passes_self_test 18
  done
  spawn check "irdma: self-test skips what it lacks" with_profile irdma passes_self_test 14
  spawn check "efa: self-test" with_profile efa passes_self_test 18
  spawn check "self-test between two hosts" with_profile mlx5-sriov passes_self_test_in_pairs
  spawn check "self-test reports a port that never sends" with_profile mlx5 fails_self_test
  spawn check "qedr: logs why it is not used" with_profile qedr falls_back 'qedr0 has no UD'
  spawn check "2 MiB of locked memory: UDP" with_profile mlx5 falls_back 'needs at least 2600 KiB' with_low_memlock
  spawn check "no libibverbs: UDP" with_profile mlx5 falls_back 'libibverbs cannot be loaded' without_libibverbs
}

# run_conformance_tests PROFILE PATH SETTINGS FILTER
run_conformance_tests() {
  DAPPLE_TEST_PATH=$2 spawn gtest "$1, $2" with_device_model "$1" with_entry "auto $3" \
    "$BUILD/test/conformance/conformance-tests" --gtest_filter="$4"
}

run_driver_tests() { spawn gtest "$1" with_profile "$1" "$BUILD/test/device-model/driver-tests" --gtest_filter="$2"; }

# run_fork_tests NAME FILTER [WRAPPER...]
run_fork_tests() {
  DEVICE_MODEL_OLD_KERNEL=1 spawn gtest "$1" with_profile mlx5 "${@:3}" \
    "$BUILD/test/device-model/driver-tests" --gtest_filter="$2"
}

with_profile() { with_device_model "$1" with_entry "auto shm=off" "${@:2}"; }

# passes_self_test COUNT: that many of the 18 checks pass, and the others are skipped.
passes_self_test() {
  "$INFO" --self-test --timeout 60 --json | tee report
  jq -e --argjson ok "$1" '.checks | length == 18 and (map(select(.result == "ok")) | length) == $ok' report
}

passes_self_test_in_pairs() {
  run_pair --port 4001 --expect 'rc +SRQ +ok +over rc' --reject 'failed|not run' \
    env DEVICE_MODEL_HOST=3 "$INFO" --self-test --timeout 60 --serve 4001 -- \
    "$INFO" --self-test --timeout 60 --against 127.0.0.1:4001
}

# Host 99 is dead, so nothing reaches it, not even from itself.
fails_self_test() {
  if DEVICE_MODEL_HOST=99 "$INFO" --self-test --timeout 1 >report; then fail "it passed"; fi
  assert_matches 'rc +sends +FAILED' report
  assert_matches 'rc +RDMA +not run' report
}

# falls_back REASON [WRAPPER]: two IAs connect over UDP, and the process gives the reason once.
falls_back() {
  DAPPLE_TEST_PATH=udp "${@:2}" "$BUILD/test/conformance/conformance-tests" \
    --gtest_filter=Addressing.ReachesAPeerByLidAndQpnAlone 2>output
  assert_matches "using UDP .*$1" output
  assert_line_count 1 output
}

# In a user namespace, the limit applies to root too.
with_low_memlock() { (ulimit -l 2048 && unshare -r "$@"); }

without_libibverbs() {
  : >libibverbs.so.1
  LD_LIBRARY_PATH=$PWD:$LD_LIBRARY_PATH "$@"
}
