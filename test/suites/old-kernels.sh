# shellcheck shell=bash
# Debian's tools, with every feature denied that the kernels of RHEL 7 and 8 lack.
export packages="dapl2-utils"
export targets="libdapple.la test/system/old-kernel tools/dapple-info"

host() {
  local version path
  for version in 3.10 4.18; do
    for path in shm udp; do
      spawn check "$version, $path: dtestx" "$path" on_linux "$version" run_ofa_dtestx
      check "$version, $path: dtest" "$path" on_linux "$version" check_path_used "$path"
      check "$version, $path: dtestcm" "$path" on_linux "$version" run_ofa_dtestcm -c 20 -b 10
      check "$version, $path: dapltest" "$path" on_linux "$version" run_ofa_dapltest \
        'Stats|successfully' -T T -i 200 -t 2 -V client SR 4096 1 server SR 4096 1
    done
    check "$version: dapple-info --check" shm on_linux "$version" \
      expect_output 'ok +- +shared memory' "$BUILD/tools/dapple-info" --check
  done
  check "the filter denies a newer call" check_denies_newer_call
}

# on_linux VERSION COMMAND...
on_linux() { "$BUILD/test/system/old-kernel" "$1" "$CALL" "${@:2}"; }

count_udp_datagrams() { awk '$1 == "Udp:" && $2 ~ /^[0-9]/ { print $2 }' /proc/net/snmp; }

# A missing call must not cause a silent fallback from shared memory to UDP. The data would fill 900
# datagrams.
check_path_used() {
  run_ofa_dtest -b 65536 -B 20
  [[ $1 == udp ]] || (($(count_udp_datagrams) < 100)) || fail "the data went over UDP"
}

check_denies_newer_call() {
  echo 'int main(void) { return memfd_create("new", 0) < 0; }' |
    cc -D_GNU_SOURCE -include sys/mman.h -x c - -o program
  on_linux 4.18 ./program
  ! on_linux 3.10 ./program
}
