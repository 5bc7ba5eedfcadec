# shellcheck shell=bash
# dapple-info --binary.
export targets="tools/dapple-info"
# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"

host() {
  local name
  for name in finds_linked_dat finds_dat_that_is_loaded_at_run_time finds_open_mpis_transport \
    explains_an_unreachable_program explains_other_files survives_corrupt_files executes_nothing; do
    check "${name//_/ }" "$name"
  done
}

# compile_program OUTPUT STRINGS [FLAG...]: a program or library that contains STRINGS.
compile_program() {
  cc -x c - -x none -o "$1" -Wl,--no-as-needed "${@:3}" \
    <<<"const char* strings = \"$2\"; int main(void) { return 0; }"
}
compile_library() { compile_program "$1" "$2" -shared -fPIC -Wl,-soname,"${1##*/}" "${@:3}"; }

# assert_classification FILE MPI DAT_VERSION REACHABLE REASON_REGEX: the middle three are JSON
# values.
assert_classification() {
  assert_json ".binary | [.mpi, .dat_version, .reachable] == [$2, $3, $4] and (.reason | test(\"$5\"))" \
    "$INFO" --binary "$1"
  local status=0
  "$INFO" --binary "$1" || status=$?
  [[ $4 == true && $status == 0 || $4 != true && $status == 1 ]]
}

# shellcheck disable=SC2016
finds_linked_dat() {
  mkdir lib
  compile_program direct '' -ldat2
  assert_classification direct null '"2.0"' true linked
  compile_library libdat.so.1 ''
  compile_library lib/libsample-mpi.so 'MPI_Init MV2_ON_DEMAND_THRESHOLD' ./libdat.so.1
  compile_program indirect '' lib/libsample-mpi.so -Wl,-rpath-link,.,-rpath,'$ORIGIN/lib'
  assert_classification indirect '"MVAPICH2"' '"1.2"' true linked
  mv lib moved
  assert_classification indirect null null null 'libsample-mpi.so cannot be found'
  LD_LIBRARY_PATH=moved assert_classification indirect '"MVAPICH2"' '"1.2"' true linked
}

finds_dat_that_is_loaded_at_run_time() {
  compile_program intel 'MPI_Init Intel(R) MPI Library libdat.so.1 libdat2.so.2 dat_ia_openv'
  assert_classification intel '"Intel MPI"' '"2.0 or 1.2"' true dlopen
  compile_program platform 'MPI_Init hpmp_comm_world libdat2.so dat_ia_openv'
  assert_classification platform '"HP-MPI, Platform MPI"' '"2.0"' true dlopen
}

finds_open_mpis_transport() {
  mkdir openmpi
  compile_library libmpi.so.1 'MPI_Init ompi_mpi_comm_world'
  compile_program program '' ./libmpi.so.1 -Wl,-rpath,"$PWD"
  assert_classification program '"Open MPI"' null false 'no uDAPL transport'
  compile_library libdat.so.1 ''
  compile_library openmpi/mca_btl_udapl.so '' ./libdat.so.1
  assert_classification program '"Open MPI"' '"1.2"' true linked
}

explains_an_unreachable_program() {
  compile_program static-dat 'DAT_OVERRIDE DAT_PROVIDER_IN_USE dat_ia_openv'
  assert_classification static-dat null '"1.2"' false 'DAT is linked statically'
  compile_program static 'dat_ia_openv libdat2.so' -static
  assert_classification static null '"2.0"' false 'it is linked statically'
  compile_program program '' -ldat2
  chmod u+s program
  assert_classification program null '"2.0"' false set-user-ID
  chmod u-s program
  printf '\1' | dd of=program bs=1 seek=4 conv=notrunc
  assert_classification program null null false 32-bit
  assert_classification true null null false 'use DAT or MPI'
}

explains_other_files() {
  echo '#!/bin/sh' >script
  assert_classification script null null null 'script for /bin/sh'
  : >empty
  assert_classification empty null null null 'not an ELF program'
  mkfifo pipe
  expect_error 'not a regular file' "$INFO" --binary pipe
  expect_error 'not a regular file' "$INFO" --binary .
  expect_error 'cannot read "absent": No such file' "$INFO" --binary absent
}

survives_corrupt_files() {
  compile_program program '' -ldat2
  local size offset status
  for size in 4 63 100 1000; do
    head -c "$size" program >truncated
    expect_error 'truncated or corrupt' "$INFO" --binary truncated
  done
  for ((offset = 16; offset < 800; offset += 8)); do
    cp program corrupt
    printf '\377\377\377\377\377\377\377\177' | dd of=corrupt bs=1 seek="$offset" conv=notrunc status=none
    status=0
    "$INFO" --binary corrupt >/dev/null 2>&1 || status=$?
    ((status <= 1)) || fail "status $status after corrupting offset $offset"
  done
}

# ldd would run the audit library.
executes_nothing() {
  cc -shared -fPIC -x c -o audit.so - <<<'int creat(const char*, int);
    unsigned la_version(unsigned version) { creat("ran", 0600); return version; }'
  compile_program program '' -ldat2 -Wl,--audit,"$PWD/audit.so"
  "$INFO" --binary program
  [[ ! -e ran ]]
}
