# shellcheck shell=bash
# What dapple-run and Dapple's libdat2 do for each MPI stack. The programs here are MODELS of the
# stacks, from test/mpi/models. test/mpi/run tests a real one.
export targets="test/stage/dapple-run test/mpi/print-stacks test/mpi/intel-mpi-model
  test/mpi/open-mpi-model test/mpi/platform-mpi-model test/mpi/ending-rank test/system/open-entries"
# shellcheck source=test/lib/own-libdat2.sh
source "$TOP/test/lib/own-libdat2.sh"

readonly INTEL_MODEL=$BUILD/test/mpi/intel-mpi-model OPEN_MPI_MODEL=$BUILD/test/mpi/open-mpi-model
readonly PLATFORM_MODEL=$BUILD/test/mpi/platform-mpi-model

host() {
  local name
  for name in manual_has_the_table_of_stacks mvapich2_settings_follow_the_job_size \
    mvapich2_eager_threshold_needs_proof_of_no_one_sided_calls \
    require_overrides_only_a_fallback intel_mpi_keeps_the_users_fabric \
    platform_mpi_keeps_the_users_options; do
    check "${name//_/ }" "$name"
  done
  for name in open_mpi_model_fails_without_dapple open_mpi_model_ends_after_a_failed_connect \
    intel_mpi_model_fails_without_dapple only_mvapich2_gets_a_blocking_connect; do
    check "${name//_/ }" in_netns 1500 without_system_dat "$name"
  done
  for name in intel_mpi_model_runs platform_mpi_model_runs; do
    check "${name//_/ } on two hosts" in_two_netns 1500 without_system_dat "$name"
  done
  for name in shm=on shm=off; do
    check "warns only of a failed rank, $name" in_netns 1500 warns_only_of_a_failed_rank "$name" env
  done
  for name in link=udp link=tcp; do
    spawn check "warns only of a failed rank, $name" in_two_netns 1500 \
      warns_only_of_a_failed_rank "$name" in_remote_netns
  done
}

manual_has_the_table_of_stacks() {
  "$BUILD/test/mpi/print-stacks" >expected
  assert_matches MV2_ expected
  sed -n '/^| Stack | DAT version |/,/^$/p' "$TOP/docs/mpi.md" | sed '1,2d; /^$/d' | diff expected -
}

mvapich2_settings_follow_the_job_size() {
  cc -x c -o rank - -Wl,--no-as-needed -ldat2 <<<'#include <stdio.h>
    extern char** environ;
    int main(void) { for (char** item = environ; *item; ++item) puts(*item); }'
  PMI_SIZE=64 "$RUN" ./rank >small
  assert_matches '^MV2_ON_DEMAND_THRESHOLD=1048576$' small
  PMI_SIZE=1024 "$RUN" env >without_dat
  if grep PREPOST small without_dat; then fail "only a DAT program in a large job is tuned"; fi
  PMI_SIZE=65 "$RUN" MV2_USE_RDMA_ONE_SIDED=1 ./rank >large
  [[ $(grep -cxE 'MV2_(USE_RDMA_(FAST_PATH=0|ONE_SIDED=1)|PREPOST_DEPTH=8|.*CQ_SIZE=9120)' large) == 4 ]]
  MPIRUN_NPROCS=65 "$RUN" MV2_INITIAL_PREPOST_DEPTH=10 ./rank >large
  assert_matches FAST_PATH=0 large
  ! grep MV2_PREPOST_DEPTH large
}

# print_eager_threshold CC_OPTION...: as seen by a rank that has MVAPICH2's symbols.
print_eager_threshold() {
  cc -x c -o rank - "$@" -Wl,--no-as-needed -ldat2 <<<'#include <stdio.h>
    #include <stdlib.h>
    int rdma_iba_eager_threshold, PMPI_Init, EXTRA_SYMBOL;
    int main(void) { puts(getenv("MV2_IBA_EAGER_THRESHOLD") ?: "unset"); }'
  PMI_SIZE=2 "$RUN" ./rank
}

mvapich2_eager_threshold_needs_proof_of_no_one_sided_calls() {
  local raised=12288
  [[ ! -e /dev/infiniband ]] || raised='unset'
  [[ $(print_eager_threshold) == "$raised" ]]
  [[ $(print_eager_threshold -DEXTRA_SYMBOL=PMPI_Win_create) == unset ]]
  [[ $(print_eager_threshold -s) == unset ]]
  [[ $(print_eager_threshold -Drdma_iba_eager_threshold=other_stack) == unset ]]
  [[ $(MV2_IBA_EAGER_THRESHOLD=5000 print_eager_threshold) == 5000 ]]
}

require_overrides_only_a_fallback() {
  [[ $(OMPI_MCA_btl=tcp,self "$RUN" printenv OMPI_MCA_btl) == tcp,self ]]
  [[ $(OMPI_MCA_btl=udapl,tcp,self "$RUN" --require printenv OMPI_MCA_btl) == udapl,sm,self ]]
  [[ $(OMPI_MCA_btl=udapl,self "$RUN" --require printenv OMPI_MCA_btl) == udapl,self ]]
  [[ $(I_MPI_FALLBACK=1 "$RUN" --require "$RUN" printenv I_MPI_FALLBACK) == 0 ]]
  expect_error 'UDAPL is not available' "$RUN" --require env -u MPI_HASIC_UDAPL "$PLATFORM_MODEL"
}

intel_mpi_keeps_the_users_fabric() {
  expect_output 'using tcp' "$RUN" I_MPI_DEVICE=sock "$INTEL_MODEL"
  [[ $("$RUN" I_MPI_DEVICE=sock env | grep ^I_MPI_) == I_MPI_DEVICE=sock ]]
}

platform_mpi_keeps_the_users_options() {
  MPIRUN_OPTIONS='-prot -e A=b' expect_output '^-e DAPPLE_RUN=.* -prot -e A=b$' \
    "$RUN" "$RUN" printenv MPIRUN_OPTIONS
  [[ $(MPIRUN_OPTIONS='--bind-to core' "$RUN" printenv MPIRUN_OPTIONS) == '--bind-to core' ]]
}

open_mpi_model_fails_without_dapple() {
  expect_output 'using udapl' "$RUN" "$OPEN_MPI_MODEL"
  print_registry_line site "lo 0 key_file=/absent" >dat.conf
  local setting
  for setting in DAPPLE_LINK=verbs DAT_OVERRIDE=dat.conf DAT_OVERRIDE=absent MODEL_IF_INCLUDE=other \
    MODEL_LISTEN_FAILS=1; do
    expect_error 'component was not found' env "$setting" "$RUN" log=off "$OPEN_MPI_MODEL"
  done
}

open_mpi_model_ends_after_a_failed_connect() {
  OMPI_COMM_WORLD_RANK=0 expect_error MPI_ERRORS_ARE_FATAL "$RUN" log=off "$OPEN_MPI_MODEL" connect
}

intel_mpi_model_fails_without_dapple() {
  expect_error 'fallback fabric is not enabled' "$RUN" log=off link=verbs "$INTEL_MODEL"
}

only_mvapich2_gets_a_blocking_connect() {
  MPI_RANKID=0 CONNECT_IP=127.0.0.1 expect_output '^event 0x4003' "$RUN" "$OPEN" dapple
  expect_output '^event 0x4003' env CONNECT_IP=127.0.0.1 "$RUN" "$OPEN" dapple
  PMI_RANK=0 CONNECT_IP=127.0.0.1 "$RUN" "$OPEN" dapple >output || true
  assert_matches '^dapple: DAT_I' output
  # Hydra passes a socket in PMI_FD, and kills a rank that shuts it down.
  cc -x c -o proxy - <<<'#include <signal.h>
    #include <sys/socket.h>
    #include <sys/wait.h>
    #include <unistd.h>
    int main(int, char** argv) {
      int ends[2], status;
      socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
      const pid_t rank = fork();
      if (rank == 0) return dup2(ends[1], 100) < 0 || execv(argv[1], argv + 1);
      return read(ends[0], &status, 1) || kill(rank, SIGKILL) || wait(&status) < 0 || status != SIGKILL;
    }'
  PMI_RANK=0 PMI_FD=100 CONNECT_IP=127.0.0.1 ./proxy "$RUN" "$OPEN" dapple
}

# warns_only_of_a_failed_rank SETTING WRAPPER: rank 1, under WRAPPER, ends in each way.
warns_only_of_a_failed_rank() {
  local exit_mode pid pids=() rank=("$RUN" "$1" log=info "$BUILD/test/mpi/ending-rank")
  # The four survivors would otherwise share one ICMP error a second.
  "$2" sh -c 'echo 0 >/proc/sys/net/ipv4/icmp_ratelimit'
  for exit_mode in exit close fail kill; do
    mkdir "$exit_mode"
    PMI_RANK=0 env -C "$exit_mode" "${rank[@]}" 2>"$exit_mode.log" &
    pids+=($!)
    PMI_RANK=1 "$2" env -C "$exit_mode" "${rank[@]}" "$exit_mode" &
  done
  for pid in "${pids[@]}"; do wait "$pid" || { cat ./*.log && fail "a rank 0 has failed"; }; done
  local broke='connection to .* \(rank 1, pid [0-9]+ on .*\) broke: the peer has'
  for exit_mode in exit close; do assert_matches "info: $broke finished" "$exit_mode.log"; done
  for exit_mode in fail kill; do assert_matches "warning: $broke ended" "$exit_mode.log"; done
  ! grep warning: exit.log close.log
}

# run_two_ranks RANK_VARIABLE COMMAND...: rank 1 runs on the second host.
run_two_ranks() {
  run_pair --expect 'verified the transfer' env "$1=0" "${@:2}" -- in_remote_netns env "$1=1" "${@:2}"
}

intel_mpi_model_runs() {
  ulimit -l 64
  expect_output 'RLIMIT_MEMLOCK too small' "$INTEL_MODEL"
  "$RUN" "$CALL" run_two_ranks PMI_RANK "$INTEL_MODEL"
  local setting
  for setting in I_MPI_DAPL_PROVIDER_LIST=ofa-v2-mlx4_0-1u,ofa-v2-scif0 I_MPI_DEVICE=rdssm:ofa-v2-ib0 \
    I_MPI_DAT_LIBRARY=/usr/lib64/libdat2.so; do
    run_two_ranks PMI_RANK "$RUN" "$setting" "$INTEL_MODEL"
  done
}

# A MODEL of HP-MPI's mpirun: a rank gets only the variables of the "-e" options.
run_platform_mpirun() {
  local options word variables=()
  read -ra options <<<"${MPIRUN_OPTIONS:-}"
  for word in "${options[@]}"; do [[ $word != *=* ]] || variables+=("$word"); done
  # shellcheck disable=SC2016
  run_two_ranks MPI_RANKID sh -c 'exec env -i MPI_RANKID="$MPI_RANKID" "$@"' sh "${variables[@]}" "$@"
}

platform_mpi_model_runs() {
  expect_output 'using tcp' "$PLATFORM_MODEL"
  run_platform_mpirun "$RUN" "$PLATFORM_MODEL"
  "$RUN" --new-key job.key
  "$RUN" --require key_file=job.key log=info "$CALL" run_platform_mpirun "$PLATFORM_MODEL"
  assert_matches ' rank 1\] info: ' client.log
  assert_matches "-e DAPPLE_KEY_FILE=$PWD/job.key " <("$RUN" key_file=job.key env)
}
