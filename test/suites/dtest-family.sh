# shellcheck shell=bash
# dapple-dtest, dapple-dtestcm, dapple-dtestx and dapple-perf: against themselves, against Debian's
# tools, and with corrupted data.
export packages="dapl2-utils"
export targets="libdapple.la tools/perf/dapple-perf test/dtest/corrupt.la
  test/dtest/dapple-dtest test/dtest/dapple-dtestcm test/dtest/dapple-dtestx"
export PATH=$BUILD/test/dtest:$BUILD/tools/perf:$PATH

readonly FAMILY=(dtest dtestcm dtestx)
readonly EVERY_OPERATION=send,write,read,write-imm,fetch-add,cmp-swap,ud
# Each is a tool and its options.
readonly PLAIN_RUNS=("dtest -b 9001 -B 20" "dtestcm -c 20 -b 10 -w" dtestx)
readonly OTHER_RUNS=("dtest -w -b 100003 -B 20" "dtest -D -b 5001 -B 10" "dtestx -U 3 -m")
readonly RARE_RUNS=("dtest -u -c -b 64 -B 20" "dtest -W -a -b 16 -B 3" "dtest -w -u -p -b 999 -B 10"
  "dtestcm -m -c 20 -b 10" "dtestcm -u -c 20 -b 10 -w" "dtestx -u")

# shellcheck disable=SC2086
host() {
  export JOBS=6
  local path run tool
  # These come first, since Debian's tools spend seconds asleep.
  for run in "${PLAIN_RUNS[@]}" "${OTHER_RUNS[@]}" "${RARE_RUNS[@]}"; do
    spawn check "shm: $run, Debian's as the client" shm run_dtest_pair dapple- '' $run
    spawn check "udp: $run, Debian's as the server" udp run_dtest_pair '' dapple- $run
  done
  for path in shm udp; do
    for run in "${PLAIN_RUNS[@]}" "${OTHER_RUNS[@]}"; do
      spawn check "$path: $run" "$path" run_dtest_pair dapple- dapple- $run
    done
  done
  for run in "${RARE_RUNS[@]}"; do spawn check "shm: $run" shm run_dtest_pair dapple- dapple- $run; done
  for run in "${PLAIN_RUNS[@]}" "dtestx -u"; do
    spawn check "udp: $run, by QPN and LID" udp run_pair_by_qpn $run
  done
  DAPPLE_ADDR=inet spawn check "an AF_INET address is printed and connected to" udp run_pair_by_ip
  spawn check "dtestx -q describes the provider" shm \
    expect_output 'DAT_IB_UD = TRUE' dapple-dtestx -P dapple -q

  check_corrupted_data
  for tool in "${FAMILY[@]}" perf; do spawn check "dapple-$tool: usage" check_usage "dapple-$tool"; done
  spawn check "conflicting options are rejected" check_conflicts
  spawn check "a server without a client times out" shm \
    expect_failure 'timed out.* waiting for a client' dapple-dtest -b 64 --timeout 5
  wait

  for path in shm udp; do check "$path: dapple-perf, every mode" "$path" check_perf_modes; done
  check "dapple-perf between two hosts" in_two_netns 1500 with_entry "veth0 0" check_perf_two_hosts
}

# shellcheck disable=SC2086
guest() {
  local path run
  for path in rc rud; do
    check "$path: dapple-perf" "$path" run_perf 7 -t rate -o "$EVERY_OPERATION" -b 1001 --wait evd
  done
  # The emulated guest is slow, and the ofa-dtest suite runs Debian's tools on both paths.
  for run in "${PLAIN_RUNS[@]}" "${OTHER_RUNS[@]}"; do
    check "rc: $run" rc run_dtest_pair dapple- dapple- $run
  done
  for run in "${PLAIN_RUNS[@]}"; do
    check "rud: $run, Debian's as the server" rud run_dtest_pair '' dapple- $run
  done
}

run_pair_by_qpn() {
  run_pair --ready 'Waiting for a client' --expect "$(get_success_text "$1")" \
    "dapple-$1" "${@:2}" -- connect_by_qpn "$@"
  assert_both_logs_match 'Remote address AF_INET6 .* QPN 0x[0-9a-f]+ LID 0x[0-9a-f]+'
}

connect_by_qpn() {
  [[ $(<server.log) =~ QPN\ (0x[0-9a-f]+)\ LID\ (0x[0-9a-f]+) ]]
  "dapple-$1" -q "${BASH_REMATCH[1]}" -l "${BASH_REMATCH[2]}" "${@:2}"
}

run_pair_by_ip() {
  run_dtest_pair dapple- dapple- dtest -b 64 -B 10
  grep 'Remote address AF_INET 127.0.0.1' client.log
}

# expect_failure REGEX COMMAND...: it ends with status 1, prints a matching line, and does not print
# PASSED.
expect_failure() {
  local status=0
  "${@:2}" >failure.log 2>&1 || status=$?
  cat failure.log
  ((status == 1)) || fail "$2 exited with status $status"
  grep -Eq -- "$1" failure.log || fail "no line matches: $1"
  ! grep PASSED failure.log
}

check_corrupted_data() {
  local kind corrupting_side detecting_side run
  # shellcheck disable=SC2086
  while read -r kind corrupting_side detecting_side run; do
    spawn check "$run: the $detecting_side detects a corrupted $kind of the $corrupting_side" \
      shm check_detects_corruption "$kind" "$corrupting_side" "$detecting_side" $run
  done <<'CASES'
write     client server dtest -b 9001 -B 20
write     server client dtest -b 9001 -B 20
immediate client server dtest -w -b 9001 -B 20
write     server client dtest -D -b 9001 -B 20
write     client server dtest -W -b 9001 -B 20
read      client client dtest -b 9001 -B 20
send      server client dtest -b 9001 -B 20
connect   client server dtestcm -c 10 -b 5 -w
accept    server client dtestcm -c 10 -b 5 -w
immediate client server dtestx
atomic    server server dtestx
ud        server client dtestx -u
CASES
  for kind in send:send write:write read:read immediate:write-imm atomic:fetch-add ud:ud; do
    spawn check "dapple-perf detects a corrupted ${kind#*:}" shm expect_failure 'wrong data' \
      with_corruption "${kind%:*}" dapple-perf -P dapple -t rate -o "${kind#*:}" -b 999 -n 5 --check --wait evd
  done
}

with_corruption() { CORRUPT=$1 LD_PRELOAD=$BUILD/test/dtest/.libs/corrupt.so "${@:2}"; }

# check_detects_corruption KIND CORRUPTING_SIDE DETECTING_SIDE TOOL OPTION...: the other side's status is ignored.
check_detects_corruption() {
  local -A kind=([server]=none [client]=none) process=()
  local side address=()
  kind[$2]=$1
  for side in server client; do
    with_corruption "${kind[$side]}" "dapple-$4" "${address[@]}" "${@:5}" >"$side.log" 2>&1 &
    process[$side]=$!
    address=(-h 127.0.0.1)
  done
  expect_failure 'wrong data' wait_and_print_log "${process[$3]}" "$3.log"
}

# wait_and_print_log PROCESS FILE: prints the file once the process has ended, and has its status.
wait_and_print_log() {
  local status=0
  wait "$1" || status=$?
  cat "$2"
  return "$status"
}

check_usage() {
  expect_output "^Usage: $1 " "$1" --help
  expect_output "^$1 \(Dapple\) [0-9]+\.[0-9]+" "$1" --version
  expect_error "unrecognised option '--colour'" "$1" --colour
  expect_error "unexpected argument 'stray'" "$1" stray
  expect_error "takes a number .* not '12x'" "$1" -b 12x
  expect_error "takes a number .* not '99999999999999999999'" "$1" --timeout 99999999999999999999
  expect_error "cannot open provider 'absent'" on_path shm "$1" -P absent
  local flag
  for flag in $("$1" --help | grep -Eo -- '--[a-z-]+' | sort -u); do
    grep -qF -- "${flag//-/\\-}" "$TOP/man/$1.1" || fail "the manual page lacks $flag"
  done
}

check_conflicts() {
  expect_error 'go together' dapple-dtest -q 5
  expect_error 'need -W' dapple-dtest -a
  expect_error 'takes no address' dapple-dtestcm -s -h 127.0.0.1
  expect_error 'needs -h' dapple-dtestx -c
  expect_error "no choice 'sned'" dapple-perf --op sned
  expect_error 'rate and bandwidth' dapple-perf --both
  expect_error 'would exceed 2 GiB' dapple-perf --check -b 1G
}

# run_perf RESULTS OPTION...: a checked run gives that many results.
run_perf() {
  echo "dapple-perf ${*:2}"
  dapple-perf -P dapple --json --check --iterations 20 --window 4 --timeout 20 "${@:2}" >results.json
  jq -e --argjson count "$1" '.results | length == $count and all(.operations >= 20 and
    (.test != "latency" or .p50_us <= .p99_us and .p99_us <= .p999_us and .p50_us > 0))' results.json
}

check_perf_modes() {
  run_perf 14 -t latency,rate -o "$EVERY_OPERATION" -b 1001
  run_perf 6 -t bandwidth -b 0,300001 --wait evd
  run_perf 4 -t latency,rate -o send,write-imm --wait cno --srq
  run_perf 3 -t rate -b 70001 --both --segments 3 --offset 5 --cold 4M --idle 10 --wait evd
  run_perf 6 -t latency,rate -o write,read,fetch-add --passive
  run_perf 4 -t connect,register,open --wait evd
  expect_output '^rate +send +32 ' dapple-perf -P dapple -t rate -o send -b 8:32 --time 5 --wait evd
}

check_perf_two_hosts() {
  run_pair --ready Waiting --client '^latency +read +8 ' dapple-perf --server -- \
    in_remote_netns dapple-perf --host "$LOCAL_ADDRESS" -t latency -n 20 --check --wait evd
}
