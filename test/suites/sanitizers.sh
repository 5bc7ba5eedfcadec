# shellcheck shell=bash
# The provider and the unit tests, built with sanitizers. The conformance and stress programs know
# only the API, so their ordinary builds are used, with the sanitizer's runtime preloaded.
# shellcheck source=test/lib/device-model.sh
source "$TOP/test/lib/device-model.sh"
export packages="nftables"
export targets="test/conformance/conformance-tests test/stress/dapple-stress test/device-model/driver-tests
  $DEVICE_MODEL_TARGETS"

# shellcheck source=test/stress/groups.sh
source "$TOP/test/stress/groups.sh"

background() {
  export STRESS_SIZE=small
  check_sanitizer asan unit-tests
  # TSan slows the provider tenfold, and races need no large counts.
  DAPPLE_TEST_SMALL=1 GTEST_FILTER='-Waiting.*Cancelled*' check_sanitizer tsan thread-tests
  skip "tsan: cancelled waits" "TSan sees no lock that a thread takes once it is cancelled asleep"
}

# check_sanitizer asan|tsan UNIT_TEST_PROGRAM
check_sanitizer() {
  local path
  TIMEOUT=1200 check "$1: builds" build_sanitized "$1" "test/unit/$2"
  [[ -e $BUILD/$1/complete ]] || return 0
  export TIMEOUT=400
  spawn gtest "$1 unit" in_netns 65536 with_runtime "$1" "$BUILD/$1/test/unit/$2"
  for path in shm udp; do
    DAPPLE_TEST_PATH=$path spawn gtest "$1 $path" \
      run_sanitized "$1" "$path" "$BUILD/test/conformance/conformance-tests"
  done
  # RoCE has the most threads, and these tests the most objects that outlive their owners.
  spawn gtest "$1 device model" run_sanitized "$1" with_roce_model "$BUILD/test/device-model/driver-tests" \
    --gtest_filter='Roce.*:RcDevice.*:Mellanox.*:LocalPeers.*'
  DAPPLE_TEST_SMALL=1 DAPPLE_TEST_PATH=rc spawn gtest "$1 rc" run_sanitized "$1" with_roce_model \
    "$BUILD/test/conformance/conformance-tests" --gtest_filter='SharedQueue.*:Window.*:Teardown.*:Datagram.*'
  if [[ $1 == asan ]]; then group_garbage; else group_races; fi
}

with_roce_model() { with_device_model mlx5-roce with_entry "auto shm=off" "$@"; }
