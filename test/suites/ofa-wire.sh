# shellcheck shell=bash
# Dapple on one side and Debian's OFA UCM provider on the other, on a port made to look like
# InfiniBand.
export packages="dapl2-utils"
export targets="libdapple.la test/vm/lid-fabric.la"

guest() {
  local roles
  for roles in ofa_to_dapple dapple_to_ofa; do
    check "$roles: dtest" "$roles" run_ofa_dtest -b 9001 -B 20
    check "$roles: dtestcm" "$roles" run_ofa_dtestcm -c 20 -b 10 -w
    check "$roles: dtestcm -u" without_ofa_log "$roles" run_ofa_dtestcm -u -c 20 -b 10 -w
    check "$roles: dtestx" "$roles" run_ofa_dtestx
    check "$roles: dtestx -u" "$roles" run_ofa_dtestx -u
    check "$roles: dtestx -U 7 -m" "$roles" run_ofa_dtestx -U 7 -m
  done
}

# OFA's ucm_accept_rtu posts ESTABLISHED for a UD endpoint, and then reads the endpoint again for a
# line of its log. dtestcm frees the endpoint on that event, so OFA's server can crash whoever its
# client is. With the log wholly off, OFA does not evaluate that line.
without_ofa_log() { DAPL_DBG_TYPE=0 DAPL_DBG_LEVEL=0 "$@"; }

ofa_to_dapple() { with_wrappers dapple ofa "$@"; }
dapple_to_ofa() { with_wrappers ofa dapple "$@"; }

dapple() { LID_FABRIC_LID=7 with_shim lid-fabric on_path rc "$@"; }
ofa() { LID_FABRIC_LID=9 LIBRARY=libdaploucm.so.2 with_shim lid-fabric with_entry "rxe0 1" "$@"; }
