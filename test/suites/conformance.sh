# shellcheck shell=bash
# The DAT 2.0 conformance suite, on each data path.
export targets="libdapple.la test/conformance/conformance-tests"
PROGRAM=$BUILD/test/conformance/conformance-tests

host() {
  local path
  export TIMEOUT=400
  for path in shm udp; do
    DAPPLE_TEST_PATH=$path spawn gtest "$path" "$path" "$PROGRAM"
    # The excluded test reads the source tree, which may be private to root.
    DAPPLE_TEST_PATH=$path spawn gtest "$path, as an ordinary user" \
      as_ordinary_user "$path" "$PROGRAM" --gtest_filter='-Registry.Shipped*'
  done
}

# The emulator is slow, and the device-model suite runs every test on the host. The guest runs the
# tests that depend on the kernel's behaviour.
guest() {
  export DAPPLE_TEST_SMALL=1
  local any_path='InterfaceAdapter.*:*Handles.*:EventQueue.*:EventLoop.*:Notification.*:Registry.*'
  run_on_device rc rc "-$any_path:*ServicePoint.*:Counters.*:Inspection.*" rc
  run_on_device rud rud 'Transfer.*:*AnySize.*:Datagram.*:OtherProcess.*' rud
  # Here atomics and binds reach the device through the loopback queue pair.
  run_on_device "shm beside rc" shm 'Atomics.*:Window.*' with_entry "rxe0 1"
}

# run_on_device NAME PATH FILTER WRAPPER...
run_on_device() {
  DAPPLE_TEST_PATH=$2 TIMEOUT=400 gtest "$1" "${@:4}" "$PROGRAM" --gtest_filter="$3"
}
