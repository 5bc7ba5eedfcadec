# shellcheck shell=bash
# The suite behind scripts/check-cross.
export targets='' DAPPLE_TEST_SMALL=1

host() {
  local path
  export TIMEOUT=1200
  gtest unit-tests in_netns 65536 "$DAPPLE_TEST_EMULATOR" "$BUILD/test/unit/unit-tests"
  for path in shm udp; do
    DAPPLE_TEST_PATH=$path gtest "conformance, $path" "$path" "$DAPPLE_TEST_EMULATOR" \
      "$BUILD/test/conformance/conformance-tests"
  done
}
