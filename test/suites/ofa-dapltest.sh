# shellcheck shell=bash
# Debian's dapltest and dtestsrq, unmodified, on every data path.
export packages="dapl2-utils"
export targets=libdapple.la

host() {
  check_data_path shm 500
  check_data_path udp 200
  check "shm: dapltest -T L, largest region" shm check_limits limit_size_lmr
}

guest() {
  check_data_path rc 5
  # The emulated guest is slow, and rud has the engine that the host runs on UDP.
  check_validated_transaction rud 5
  check "rud: dtestsrq" rud run_ofa_dtestsrq by_host -S 1 -c 10 -B 5
}

# check_validated_transaction PATH ITERATIONS
check_validated_transaction() {
  check "$1: dapltest -T T, validated" "$1" run_ofa_dapltest '----- Stats ----' -T T -i "$2" -V \
    client SR 256 server RW 8192 2 client RR 9001 1 server SR 256
}

# check_data_path PATH ITERATIONS
check_data_path() {
  local transaction=(run_ofa_dapltest '----- Stats ----' -T T -i "$2") operation addressing srq
  local exchange=(client SR 4096 2 server SR 1001 1)
  check_validated_transaction "$@"
  check "$1: dapltest -T T, threads and endpoints" "$1" "${transaction[@]}" -V -t 2 -w 3 \
    "${exchange[@]}"
  check "$1: dapltest -T T, reserved service points" "$1" "${transaction[@]}" -V -r -w 2 \
    "${exchange[@]}"
  for operation in RW RR; do
    check "$1: dapltest -T P $operation" "$1" run_ofa_dapltest Statistics -T P -i "$2" -p 8 -m b \
      "$operation" 4096 2
  done
  check "$1: dapltest -T L" "$1" check_limits limit_{ia,pz,cno,evd,ep,rsp,psp,lmr,rpost}
  check "$1: dapltest -T F" "$1" check_functions

  for addressing in by_host by_qpn; do
    for srq in 1 0; do
      check "$1: dtestsrq $addressing -S $srq" "$1" run_ofa_dtestsrq "$addressing" -S "$srq" -c 10 -B 5
    done
  done
}

# check_limits CASE...: 20 of each object must fit; only an endpoint's receive queue may run out first.
check_limits() {
  expect_output 'Limitation Test' dapltest -T L -D dapple -m 20 "$@" | tee log
  (($(grep -c 'Limitation Test' log) == $#)) || fail "not every case ran"
  ! grep -v 'dat_ep_post_recv fails: DAT_INSUFFICIENT_RESOURCES' log |
    grep -Ei 'error|fails|unimplemented|bogus|(created|opened): 1?[0-9]$'
}

# No provider can pass three queryinfo cases: 5 always says UNSUPP, and 13 and 15 crash in libdat2.
check_functions() {
  run_function_cases hwconn case{0..3}
  run_function_cases endpoint case{0..2}
  run_function_cases pz case{0..2}
  run_function_cases mem case{0..4}
  run_function_cases connmgt case{0..1}
  run_function_cases queryinfo case{{0..4},{6..12},14,16,17}
}

# run_function_cases GROUP CASE...
run_function_cases() {
  expect_output Result stdbuf -oL dapltest -T F -D dapple -f "$@" | tee log
  (($(grep -c 'Result: PASS' log) == $# - 1)) || fail "not every case of $1 passed"
}
