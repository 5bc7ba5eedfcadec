# shellcheck shell=bash
# DAT 1.2 programs, as binaries on libdat.so.1 and as source on <dat/udat.h>; and the OFA names.
export targets="libdapple.la test/mpi/dat1-binary test/mpi/dat1-source"
# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"

host() {
  local form scenario
  for form in binary source; do
    for scenario in transfers rejection shared-receives endpoint-attributes queries registry errors; do
      check "$form: $scenario" in_netns 1500 on_path shm run_consumer "$form" "$scenario"
    done
  done
  check "binary: windows" in_netns 1500 on_path shm run_consumer binary windows
  check "binary: transfers over UDP" in_netns 1500 on_path udp run_consumer binary transfers
  check "both forms see the same limits" in_netns 1500 on_path shm check_same_limits
  check "each form loads its own library" check_own_libraries
  check "libdat.so.1 exports every DAT 1.2 call, and nothing else" check_exports
  check "a u1.2 line opens and closes" in_netns 1500 check_line_opens u1.2 nonthreadsafe
  check "a threadsafe u1.2 line opens and closes" in_netns 1500 check_line_opens u1.2 threadsafe
  check "OFA names find their own interfaces" in_netns 1500 ofa_names_find_interfaces
  check "every OFA name opens" in_two_netns 1500 ofa_names_open
}

run_consumer() { "$BUILD/test/mpi/dat1-$1" "${3:-dapple}" "$2"; }

check_same_limits() {
  run_consumer binary limits >binary.txt
  run_consumer source limits | diff binary.txt -
  grep 'max_rdma_size [1-9]' binary.txt
}

check_own_libraries() {
  expect_output '\(DAT_1\.2\) +dat_ia_openv' objdump -T "$BUILD/test/mpi/dat1-binary"
  expect_output '\(DAT_2\.0\) +dat_ia_openv' objdump -T "$BUILD/test/mpi/dat1-source"
}

list_exports() { nm -D --defined-only "$1" | sed -n 's/.* [^A] \([^@]*\).*/\1/p' | sort; }

# libdat2 exports the DAT 1.2 calls, and four more for providers and extensions.
check_exports() {
  list_exports "$(cc -print-file-name=libdat2.so)" |
    grep -Ev '^dats_|_(add|remove)_provider$|_extension_op$' >expected.txt
  list_exports "$BUILD/dat_compat/dat1/.libs/libdat.so.1" | diff expected.txt -
}

# check_line_opens VERSION THREAD_SAFETY
check_line_opens() {
  print_registry_line dapple "lo 0" | sed "s/u2.0 nonthreadsafe/$1 $2/" >dat.conf
  DAT_OVERRIDE=dat.conf run_consumer binary transfers
}

ofa_names_find_interfaces() {
  local number
  for number in 0 1; do add_interface "ib$number" "10.98.$number.1/24"; done
  for number in 0 1; do
    LD_LIBRARY_PATH=${LIBRARY%/*} DAT_OVERRIDE=$TOP/etc/ofa-names.conf DAPPLE_LOG=info \
      expect_output "at 10.98.$number.1 " run_consumer binary limits "ofa-v2-ib$number"
  done
}

ofa_names_open() {
  local names name
  names=$(awk '/^[^#]/ { print $1 }' "$TOP/etc/ofa-names.conf")
  awk '/^ofa-/ { print $1 }' /etc/dat.conf | sort | comm -23 - <(sort <<<"$names") >missing
  [[ ! -s missing && $names == *ofa-v2-ib0* && -z $(sort <<<"$names" | uniq -d) ]]
  for name in $names; do
    LD_LIBRARY_PATH=${LIBRARY%/*} DAT_OVERRIDE=$TOP/etc/ofa-names.conf \
      run_consumer binary limits "$name" >/dev/null
  done
}
