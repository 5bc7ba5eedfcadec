# shellcheck shell=bash
# The test helpers themselves: each must detect the failure that it checks for.
export packages="nftables"
export targets="test/vm/verbs-shim.la test/vm/lid-fabric.la test/system/sample-tests"
readonly SAMPLE=$BUILD/test/system/sample-tests

host() {
  check "a failed step fails its check" assert_results FAIL check inner eval 'false; true'
  check "a hang fails its check" assert_results FAIL with_timeout 1 check inner sleep 30
  check "a skip is counted as one" assert_results SKIP check inner skip_check "no reason"
  check "each GoogleTest result is counted" assert_results "PASS SKIP FAIL" gtest inner "$SAMPLE" \
    --gtest_filter='*.Passes:*.Skips:*.Fails'
  check "a skipped GoogleTest keeps its reason" check_skip_reason
  check "a GoogleTest crash fails" assert_results FAIL gtest inner "$SAMPLE" --gtest_filter='*.Crashes'
  check "a GoogleTest hang fails" assert_results FAIL \
    with_timeout 1 gtest inner "$SAMPLE" --gtest_filter='*.Hangs'
  check "a GoogleTest that exits early with status 0 fails" assert_results FAIL \
    gtest inner "$SAMPLE" --gtest_filter='*.Exits'
  check "a nonzero status after the last GoogleTest fails" assert_results "PASS FAIL" \
    gtest inner "$SAMPLE" --gtest_filter='*.FailsAtExit'
  check "a GoogleTest run of no tests fails" assert_results FAIL gtest inner "$SAMPLE" --gtest_filter=None
  check "a pair needs its text on both sides" assert_results FAIL \
    check inner run_pair --expect good echo bad -- echo good
  check "a pair may print no error" assert_results FAIL \
    check inner run_pair --reject error echo ERROR -- echo good
  check "loss with nothing dropped fails" in_netns 1500 assert_results FAIL check inner with_loss 2 true
  check "a failure under loss fails" in_netns 1500 assert_results FAIL \
    check inner with_loss 2 eval 'send_datagrams 127.0.0.1; false; true'
  check "packets are dropped between two namespaces" \
    in_two_netns 1500 with_loss 2 in_remote_netns send_datagrams "$LOCAL_ADDRESS"
}

guest() {
  check "the LID shim gives the port a LID" \
    expect_output 'port_lid:\s+1$' with_shim lid-fabric ibv_devinfo -d rxe0
  VERBS_SHIM_UD_ONLY=1 check "the verbs shim hides RC" \
    expect_error "Couldn't create QP" with_shim verbs-shim ibv_rc_pingpong -g 1
}

# assert_results "RESULT..." COMMAND...
assert_results() {
  RESULTS=$PWD/results LOGS=$PWD "${@:2}"
  [[ $(cut -d ' ' -f 1 results | xargs) == "$1" ]]
}

with_timeout() { TIMEOUT=$1 "${@:2}"; }

check_skip_reason() {
  assert_results SKIP gtest inner "$SAMPLE" --gtest_filter='*.Skips'
  grep -F 'Sample.Skips (sample reason)' results
}

send_datagrams() {
  for _ in {1..10}; do echo >"/dev/udp/$1/9"; done
}
