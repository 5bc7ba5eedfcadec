# shellcheck shell=bash
# Debian's dtest, dtestcm and dtestx, unmodified, on every data path.
export packages="dapl2-utils nftables"
export targets="libdapple.la test/vm/verbs-shim.la"

host() {
  export JOBS=8
  local setting
  for setting in shm udp lossy_udp two_hosts; do
    spawn check "$setting: dtestx" "$setting" run_ofa_dtestx
  done
  check_raw_ud udp spawn
  wait
  for setting in shm udp lossy_udp two_hosts; do
    check_transfers "$setting" 65536 100003
  done
  check "shm: dtest, 1 MiB" shm run_ofa_dtest -b 1048576 -B 20
  check "udp: dtest, 1 MiB" udp run_ofa_dtest -b 1048576 -B 20
}

# The emulator is slow, so sizes are small.
guest() {
  local setting mode
  for setting in rc lossy_rud; do
    check "$setting: dtest" "$setting" run_ofa_dtest -b 9001 -B 20
    check "$setting: dtestcm" "$setting" run_ofa_dtestcm -c 20 -b 10 -w
    check "$setting: dtestx" "$setting" run_ofa_dtestx
  done
  for setting in rc_to_rud rud_to_rc; do
    check "$setting: dtest" "$setting" run_ofa_dtest -b 9001 -B 20
  done
  for mode in -p -c -w -W -D; do
    check "rc: dtest $mode" rc run_ofa_dtest "$mode" -b 1023 -B 20
  done
  check "rud: dtest -W" rud run_ofa_dtest -W -b 1024 -B 20
  check_raw_ud rc
  check "rud: dtestx -u" rud run_ofa_dtestx -u
  check "rud: 1,000 connections use as many queue pairs as one" check_constant_qp_count
  check "rc: a connection has a queue pair of its own" check_qp_per_connection
}

# count_queue_pairs PATH CONNECTIONS: leaves each side's peak in the file CONNECTIONS.
count_queue_pairs() {
  VERBS_SHIM_REPORT=$PWD/report.$2 with_shim verbs-shim "$1" run_ofa_dtestcm -c "$2" -w
  sed 's/.*peak_qps=//' "report.$2" | sort | tee "$2"
}

check_constant_qp_count() {
  count_queue_pairs rud 1
  count_queue_pairs rud 1000
  cmp 1 1000
}

check_qp_per_connection() {
  count_queue_pairs rc 20
  (($(head -n 1 20) > 20))
}

# check_transfers SETTING SIZE ODD_SIZE
check_transfers() {
  local mode
  for mode in '' -p -c -w -W -D; do
    check "$1: dtest${mode:+ $mode}" "$1" run_ofa_dtest ${mode:+"$mode"} -b "$2" -B 20
  done
  check "$1: dtest, $3 bytes" "$1" run_ofa_dtest -b "$3" -B 20
  check "$1: dtest -D, $3 bytes" "$1" run_ofa_dtest -D -b "$3" -B 20
  check "$1: dtest -D, 1 byte" "$1" run_ofa_dtest -D -b 1 -B 20
  check "$1: dtestcm" "$1" run_ofa_dtestcm -c 40 -b 20
  check "$1: dtestcm -w -m" "$1" run_ofa_dtestcm -c 40 -b 20 -w -m
}

# check_raw_ud SETTING [spawn]
check_raw_ud() {
  "${@:2}" check "$1: dtestx -u" "$1" run_ofa_dtestx -u
  "${@:2}" check "$1: dtestx -U 7 -m" "$1" run_ofa_dtestx -U 7 -m
  "${@:2}" check "$1: dtestcm -u" "$1" run_ofa_dtestcm -u -c 40 -b 20 -w
}

lossy_udp() { in_netns 1500 with_loss 2 on_path udp "$@"; }
two_hosts() {
  SERVER_HOST=$LOCAL_ADDRESS in_two_netns 1500 with_entry "veth0 0" with_wrappers '' in_remote_netns "$@"
}
lossy_rud() { with_ud_loss 2 on_path rud "$@"; }
rc_to_rud() { with_wrappers "on_path rud" "on_path rc" "$@"; }
rud_to_rc() { with_wrappers "on_path rc" "on_path rud" "$@"; }
