# shellcheck shell=bash
# dapple-run's command line and environment.
export targets=test/stage/dapple-run packages=environment-modules
# shellcheck source=test/lib/own-libdat2.sh
source "$TOP/test/lib/own-libdat2.sh"

host() {
  local name
  for name in has_the_commands_status_and_signals passes_arguments_as_text sets_options \
    keeps_what_the_user_set changes_nothing_when_nested \
    prints_the_same_environment module_file_keeps_what_the_user_set exports_the_path_as_typed \
    makes_paths_absolute checks_the_key_before_the_launch passes_settings_to_open_mpi_daemons \
    rejects_bad_input; do
    check "${name//_/ }" "$name"
  done
  check "--help" expect_output '^Usage' "$RUN" --help
  check "--version" expect_output '^dapple-run .*[0-9]' "$RUN" --version
}

# shellcheck disable=SC2016
has_the_commands_status_and_signals() {
  [[ $(get_status "$RUN" sh -c 'exit 42') == 42 ]]
  [[ $(get_status "$RUN" sh -c 'kill -USR1 $$') == $((128 + $(kill -l USR1))) ]]
  "$RUN" sh -c 'echo $$' >pid &
  wait $!
  [[ $(<pid) == "$!" ]]
}

# shellcheck disable=SC2016
passes_arguments_as_text() {
  local words=('a b' '' '$(exit 1)' "'\"" '*' shm=off --help $'two\nlines')
  diff <(printf '[%s]' "${words[@]}") <("$RUN" printf '[%s]' "${words[@]}")
  ln -s "$(type -P true)" a=b
  "$RUN" ./a=b
  PATH=$PWD "$RUN" -- a=b
}

sets_options() {
  DAPPLE_SHM=on "$RUN" SHM=off Connect-Time=5 DAPPLE_LOG=info MV2_X='a b' env >output
  [[ $(grep -cxE 'DAPPLE_(SHM=off|CONNECT_TIME=5|LOG=info)|MV2_X=a b' output) == 4 ]]
}

keeps_what_the_user_set() {
  local assignments=(DAT_OVERRIDE=/mine MV2_DAPL_PROVIDER=mine I_MPI_FABRICS= OMPI_MCA_orte_launch_agent=mine)
  env "${assignments[@]}" LD_LIBRARY_PATH=/old LD_PRELOAD=libm.so.6 "$RUN" env >output
  [[ $(grep -cxFf <(printf '%s\n' "${assignments[@]}") output) == 4 ]]
  assert_matches '^LD_LIBRARY_PATH=/.*/dat1:/old$' output
  assert_matches '^LD_PRELOAD=libm.so.6:/' output
  print_registry_line site "lo 0" >dat.conf
  DAT_OVERRIDE=dat.conf expect_output '^site$' "$RUN" printenv MV2_DAPL_PROVIDER
}

changes_nothing_when_nested() { diff <("$RUN" shm=off env) <("$RUN" shm=off "$RUN" env); }

# shellcheck disable=SC2016
prints_the_same_environment() {
  local settings=("log_file=/tmp/it's \$(touch ran) [x]" MV2_X=1)
  (eval "$("$RUN" "${settings[@]}" --print-env)" && env) | grep -v '^\(_\|SHLVL\)=' | sort >printed
  "$RUN" "${settings[@]}" env | grep -v '^\(_\|SHLVL\)=' | sort | diff - printed
  [[ ! -e ran ]]
  "$RUN" "${settings[@]}" --print-env=module >module
  assert_matches '^prepend-path LD_LIBRARY_PATH "/' module
  grep -Fx "  setenv DAPPLE_LOG_FILE \"/tmp/it's \\\$(touch ran) \\[x]\"" module
}

# Open MPI passes the agent to the shell of another host, which has none of dapple-run's variables.
passes_settings_to_open_mpi_daemons() {
  local agent
  agent=$(DAT_OVERRIDE='/a b;c' "$RUN" shm=off printenv OMPI_MCA_orte_launch_agent)
  env -i sh -c "${agent% orted} env" >output
  [[ $(grep -cxE 'DAPPLE_SHM=off|DAT_OVERRIDE=/a b;c|LD_PRELOAD=.*preload-dat2.*' output) == 3 ]]
}

# shellcheck disable=SC2016
module_file_keeps_what_the_user_set() {
  "$RUN" --print-env=module | sed '1i #%Module' >dapple
  set +u
  local before
  export MV2_ON_DEMAND_THRESHOLD=1024 I_MPI_DEVICE=sock
  before=$(env | grep -v '^_=' | sort)
  eval "$(modulecmd bash load ./dapple)"
  [[ $MV2_ON_DEMAND_THRESHOLD == 1024 && $MV2_DEFAULT_MAX_SEND_WQE == 256 && ! -v I_MPI_FALLBACK ]]
  [[ $(type -P dapple-run) -ef $RUN && $MANPATH == /*/man:* ]]
  [[ $(grep -c libdapple-preload-dat2 /proc/self/maps) != 0 ]]
  eval "$(modulecmd bash unload ./dapple)"
  diff <(echo "$before") <(env | grep -v '^_=\|^_\?_\?MODULES' | sort)
}

# A link may be the only path that exists on every host.
exports_the_path_as_typed() {
  local staged
  staged=$(realpath "$RUN")
  mkdir -p export/bin
  ln -s "$BUILD/test/stage" export/stage
  ln -s export home
  staged=home/stage/${staged#"$(realpath "$BUILD/test/stage")"/}
  expect_output "^$PWD/home/stage/" "$PWD/$staged" printenv LD_PRELOAD
  (cd home && expect_output "^$PWD/stage/" "./${staged#home/}" printenv LD_PRELOAD)
  ln -s "$PWD/$staged" export/bin/dapple-run
  expect_output "^$PWD/home/stage/" export/bin/dapple-run printenv OMPI_MCA_orte_launch_agent
}

# shellcheck disable=SC2016,SC2088
makes_paths_absolute() {
  local path
  export HOME=$PWD
  "$RUN" --new-key='~/job.key'
  for path in job.key ./job.key '~/job.key' '$HOME/job.key' '"${HOME}/job.key"' $'job.key\r'; do
    "$RUN" "key_file=$path" "DAT_OVERRIDE=$path" printenv DAPPLE_KEY_FILE DAT_OVERRIDE >output
    [[ $(uniq output | sed 's|/\./|/|') == "$PWD/job.key" ]] || fail "$path became $(<output)"
  done
}

checks_the_key_before_the_launch() {
  expect_error 'cannot open the key file' "$RUN" key_file=job.key touch ran
  "$RUN" --new-key job.key
  chmod 644 job.key
  DAPPLE_KEY_FILE=job.key expect_error 'chmod 600' "$RUN" touch ran
  [[ ! -e ran ]]
}

rejects_bad_input() {
  expect_error 'give a command' "$RUN"
  expect_error 'give a command' "$RUN" shm=off
  expect_error 'did you mean shm' "$RUN" shmm=off true
  expect_error 'shm takes: on, off' "$RUN" shm=perhaps true
  expect_error 'no-break space \(U\+00A0\)' "$RUN" $'shm=off\xc2\xa0true'
  expect_error 'not an option' "$RUN" =1 true
  expect_error 'DAPPLE_LOG=loud' env DAPPLE_LOG=loud "$RUN" true
  expect_error 'unknown flag' "$RUN" --bogus true
  expect_error 'takes no command' "$RUN" --print-env true
  expect_error 'sh or module' "$RUN" --print-env=fish
  expect_error hexadecimal "$RUN" --settings=xyz true
  [[ $(get_status "$RUN" $'no\nsuch' 2>output) == 127 ]]
  assert_line_count 1 output
  [[ $(get_status "$RUN" /dev/null) == 126 ]]
  mkdir -m 0 private
  PATH=$PWD/private:$PATH:$PWD
  [[ $(get_status "$RUN" absent) == 127 && $(get_status "$RUN" output) == 126 ]]
}
