# shellcheck shell=bash
# Dapple's own libdat2: the conformance suite and Debian's tools through it, and how it reads names.
export packages="dapl2-utils"
export targets="test/stage/dapple-run tools/dapple-info test/system/open-entries
  test/conformance/conformance-tests test/mpi/dat1-binary test/mpi/boundary-arguments"
# shellcheck source=test/lib/own-libdat2.sh
source "$TOP/test/lib/own-libdat2.sh"

host() {
  local name
  check "has the exports and versions of the system's" assert_same_exports
  check "names each code as the system's does" assert_same_code_names
  check "handles boundary arguments" shm handles_boundary_arguments
  for name in any_name_finds_its_device honours_each_spelling names_a_malformed_entry \
    rejects_an_unusable_registry never_bypasses_a_job_key \
    lists_adapters_for_each_stack spreads_ranks_without_a_local_rank \
    checks_without_a_registry; do
    check "${name//_/ }" in_netns 1500 without_system_dat on_own_libdat2 "$name"
  done
  for name in transfers rejection shared-receives queries registry errors windows; do
    check "DAT 1.2: $name" shm on_own_libdat2 "$BUILD/test/mpi/dat1-binary" dapple "$name"
  done
  spawn check "dtestx" run_with_dapple_only shm=off run_ofa_dtestx
  spawn check "dtestx -q" run_with_dapple_only shm=on expect_output 'Open_Query: ofa-v2-ib0' \
    dtestx -q -P ofa-v2-ib0
  check "dtest, shared memory" run_with_dapple_only shm=on run_ofa_dtest -b 65536 -B 20
  check "dtest, UDP" run_with_dapple_only shm=off run_ofa_dtest -b 65536 -B 20
  check "dtestcm" run_with_dapple_only shm=on run_ofa_dtestcm -c 40 -b 20
  check "dapltest" run_with_dapple_only shm=on run_ofa_dapltest 'Stats|successfully' -T T -i 200 -t 2 -V \
    client SR 4096 1 server SR 4096 1
  DAPPLE_TEST_PATH=shm TIMEOUT=400 gtest conformance shm "$RUN" \
    "$BUILD/test/conformance/conformance-tests"
}

# run_with_dapple_only SETTING COMMAND...: under dapple-run, on a host that has nothing else for DAT.
run_with_dapple_only() { in_netns 1500 without_system_dat "$RUN" "$1" "$CALL" "${@:2}"; }

find_own_library() { find "$BUILD/test/stage" -name libdat2.so.2; }
list_exports() { nm -D --defined-only "$1" | cut -d ' ' -f 2- | sort; }
assert_same_exports() {
  diff <(list_exports "$(cc -print-file-name=libdat2.so.2)") <(list_exports "$(find_own_library)")
}

assert_same_code_names() {
  cc -x c -o names - -ldat2 <<'C'
#include <dat2/udat.h>
#include <stdio.h>
int main(void) {
  const char *type, *subtype;
  for (unsigned i = 0; i < 128; ++i) {
    if (!dat_strerror(i << 16, &type, &subtype)) printf("type %u %s\n", i, type);
    if (!dat_strerror(i, &type, &subtype)) printf("subtype %u %s\n", i, subtype);
  }
}
C
  ./names | sed 's/_RCV$/_RECV/' | sort >system
  "$RUN" ./names | sort >own
  grep -q DAT_INVALID_HANDLE_EP system
  # The system's library lacks a few names, and misspells one.
  ! comm -23 system own | grep .
}

# assert_opens_on NAME ADDRESS
assert_opens_on() { expect_output "opens on UDP \($2 " "$INFO" --check -P "$1"; }

any_name_finds_its_device() {
  add_interface ib0 10.98.0.1/24
  add_interface ib1 10.98.1.1/24
  add_interface eth3 10.98.3.1/24
  echo 'site u1.2 threadsafe default libdaplcma.so.1 dapl.1.2 "eth3 0" ""
    gone u2.0 nonthreadsafe default libdaploucm.so.2 dapl.2.0 "mlx4_0 2" ""' >dat.conf
  export DAT_OVERRIDE=dat.conf DAPPLE_DEVICES=lo
  assert_opens_on ofa-v2-ib0 10.98.0.1
  assert_opens_on ofa-v2-ib1 10.98.1.1
  assert_opens_on OpenIB-cma-1 10.98.1.1
  assert_opens_on ofa-v2-cma-roe-eth3 10.98.3.1
  assert_opens_on ib1 10.98.1.1
  assert_opens_on site 10.98.3.1
  local name
  for name in gone ofa-v2-mlx5_1-2u ofa-v2-ib7 nonsense 'two words' shm=bad ofa-v2-; do
    assert_opens_on "$name" 127.0.0.1
    expect_output ': DAT_SUCCESS' "$OPEN" "$name"
  done
}

honours_each_spelling() {
  add_interface ib0 10.98.0.1/24
  local change
  export DAT_OVERRIDE=dat.conf DAPPLE_DEVICES=lo
  for change in '' s/u2.0/u1.2/ s/nonthread/thread/ 's/$/\r/' 's/^/\xef\xbb\xbf/' 's/ /\t\t/g' \
    's/.*/\U&/' 's/ /\xc2\xa0/g' 's/"ib0 0"/\xe2\x80\x9cib0 0\xe2\x80\x9d/' 's/ ""$//' \
    's/^/# A comment.\r/; s/$/\r/' 's/$/ # why/' 's/./&\x00/g'; do
    print_registry_line mine "ib0 0" /gone/libdapple.so.2 | sed "$change" >dat.conf
    assert_opens_on mine 10.98.0.1
    DAPPLE_LOG=info expect_output '10\.98\.0\.1' "$OPEN" mine
  done
}

names_a_malformed_entry() {
  export DAT_OVERRIDE=dat.conf
  echo 'mine u2.0 nonthreadsafe default libdapple.so.2 dapple.1.0 "lo 0 ""' >dat.conf
  "$OPEN" mine dapple >output 2>&1
  assert_matches 'line 1 is not an entry: a quote is not closed' output
  assert_matches '^mine: DAT_PROVIDER_NOT_FOUND' output
  assert_matches '^dapple: DAT_SUCCESS' output
  print_registry_line mine $'lo 0 ports=5000\xe2\x80\x935100' >dat.conf
  expect_output 'typographic dash \(U\+2013\)' "$OPEN" mine
  print_registry_line mine $'l\xd0\xbe' >dat.conf
  expect_output 'outside ASCII \(U\+043E\)' "$OPEN" mine
  # Only a name that nobody wrote an entry for may fall back to auto.
  print_registry_line mine "ib7 0" >dat.conf
  expect_output "^mine: $NO_DEVICE_ERROR" "$OPEN" mine
}

rejects_an_unusable_registry() {
  local registry
  local -A causes=([absent]='No such file' [.]='Is a directory' [empty]='is empty' [comments]='is empty')
  : >empty
  echo '# A comment.' >comments
  for registry in "${!causes[@]}"; do
    DAT_OVERRIDE=$registry "$OPEN" dapple >output 2>&1
    assert_matches "error: cannot open dapple: .*\"$registry\".*${causes[$registry]}" output
    assert_matches '^dapple: DAT_PROVIDER_NOT_FOUND' output
  done
  DAT_OVERRIDE='' "$OPEN" dapple >output 2>&1
  assert_matches '^dapple: DAT_SUCCESS' output
  assert_line_count 1 output
}

# The entry's key file is missing, so an open succeeds only if it has bypassed the entry.
# shellcheck disable=SC2088
never_bypasses_a_job_key() {
  local name change
  export HOME=$PWD DAT_OVERRIDE='~/dat.conf'
  print_registry_line site "lo 0 key_file=/absent" | tee original >dat.conf
  for name in site $'site\r' 'site ' $'\xef\xbb\xbfSITE' $'site\xc2\xa0' '"site"' dapple-default; do
    expect_output 'cannot open the key file' "$OPEN" "$name"
  done
  for name in sitee sit ''; do expect_output 'did you mean site' "$OPEN" "$name"; done
  expect_output 'warning: .* without the key_file of the entry site' "$OPEN" ofa-v2-ib0
  for change in s/libdapple/libdaple/ 's/ \(key_file=.absent\)" ""/" "\1"/' 's/" ""$//' 's/ default//'; do
    sed "$change" original >dat.conf
    for name in site dapple-default; do expect_output 'correct .* line 1' "$OPEN" "$name"; done
  done
}

lists_adapters_for_each_stack() {
  build_loader
  [[ $(./loader --list) == 'dapple-inet inet' ]]
  [[ $(DAT_OVERRIDE=$TOP/etc/dat.conf ./loader --list | head -n 2) == $'dapple inet6\ndapple-lo inet6' ]]
  { echo 'ofa u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "ib0 0" ""' &&
    print_registry_line site "lo 0"; } >dat.conf
  DAT_OVERRIDE=dat.conf I_MPI_DAPL_PROVIDER_LIST=a,b I_MPI_DAPL_UD_PROVIDER=c I_MPI_DEVICE=rdssm:d \
    ./loader --list >output
  [[ $(cut -d ' ' -f 1 output | xargs) == 'a b c d site ofa' ]]
  build_loader -DAS_OPEN_MPI -rdynamic
  [[ $(DAT_OVERRIDE=$TOP/etc/dat.conf ./loader --list) == 'dapple inet' ]]
  [[ $(OMPI_MCA_btl_udapl_if_include=a,b ./loader --list) == $'a inet\nb inet' ]]
}

# MVAPICH2's mpiexec sets PMI_RANK alone, and under Slurm passes on the numbers of its own daemon.
spreads_ranks_without_a_local_rank() {
  export DAPPLE_DEVICES=127.0.0.2:127.0.0.3 DAPPLE_LOG=info PMI_RANK=3
  "$INFO" --listen 4000 >first 2>&1 &
  wait_until grep -qs 'at 127.0.0.2 ' first
  expect_output 'at 127.0.0.3 ' "$OPEN" dapple
  SLURM_PROCID=1 SLURM_LOCALID=0 expect_output 'at 127.0.0.3 ' "$OPEN" dapple
  SLURM_PROCID=3 SLURM_LOCALID=2 expect_output 'at 127.0.0.2 ' "$OPEN" dapple
  kill "$!"
}

checks_without_a_registry() { expect_output 'dapple +opens on UDP' "$INFO" --check; }

# Where OFA's library does not crash, Dapple's must agree with it on whether a call succeeds.
handles_boundary_arguments() {
  local program=$BUILD/test/mpi/boundary-arguments functions
  mapfile -t functions < <(list_exports "$(find_own_library)" | grep -o 'dat_[a-z_]*')
  DAPPLE_LOG=off "$program" libdat2.so.2 2 0 "${functions[@]}" >system
  "$RUN" log=off "$program" libdat2.so.2 2 0 "${functions[@]}" >dat2
  mapfile -t functions < <(printf '%s\n' "${functions[@]}" | grep -v '_provider$\|_extension_')
  "$RUN" log=off "$program" libdat.so.1 1 2 "${functions[@]}" >dat1
  if grep crash dat1 dat2; then fail "these calls crashed"; fi
  assert_matches '^dat_ia_openv.*: 0x' dat1
  awk -F ': ' 'NR == FNR { ofa[$1] = $2; next }
    $1 in ofa && ofa[$1] != "crash" && ++count && (ofa[$1] == "0") != ($2 == "0") { print; differs = 1 }
    END { exit differs || count < 100 }' system dat2
}
