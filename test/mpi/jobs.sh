# shellcheck shell=bash
# Starts MPI jobs for the scripts in this directory. They set MPI (an installation's directory), ENTRY,
# RANKS and SECONDS_ALLOWED, and may set NAMESPACES and LAUNCHER_OPTIONS.

# Sources the test harness, with this file as the suite that its wrappers read again.
start_script() {
  # shellcheck source=test/lib/harness.sh
  source "$TOP/test/lib/harness.sh"
  SCRATCH=$(mktemp -d)
  trap 'rm -rf "$SCRATCH"' EXIT
  export SCRATCH SUITE_FILE=$TOP/test/mpi/jobs.sh
}

# require_number OPTION VALUE LOWEST HIGHEST
require_number() {
  [[ $2 =~ ^(0|[1-9][0-9]{0,9})$ ]] && (($2 >= $3 && $2 <= $4)) && return
  die "$1 takes a number from $3 to $4, not ${2@Q}"
}

require_mpi() {
  [[ -x $1/bin/mpicc && -x $1/bin/mpiexec ]] || die "${1@Q} has no bin/mpicc and bin/mpiexec"
}

require_programs() {
  local program
  for program; do [[ -f $program && -x $program ]] || die "${program@Q} is not a program"; done
}

# run_isolated MTU COMMAND...: in a private network, under the host name that resolves to its lo.
run_isolated() { in_netns "$1" unshare --uts "$CALL" as_localhost "${@:2}"; }

as_localhost() {
  hostname localhost
  "$@"
}

with_offloads() {
  ethtool -K lo gso on gro on tso on tx-udp-segmentation on >/dev/null
  "$@"
}

# Becomes one rank, on the core that has its number.
on_own_core() { exec taskset -c "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" "$@"; }

# on_dapple|on_open_mpi MPI_DIRECTORY shm|udp RANKS PROGRAM...: the two sides of a comparison. Each rank
# has a core of its own if there are enough. Otherwise Open MPI is told to yield, as it would by itself.
on_dapple() {
  local -A settings=([shm]=shm=on [udp]=shm=off)
  local pinning=()
  (($3 > $(nproc))) || pinning=("$CALL" on_own_core)
  MV2_USE_SHARED_MEM=0 MV2_ENABLE_AFFINITY=0 run_isolated 1500 with_offloads timeout 100 \
    "$BUILD/test/stage/dapple-run" "${settings[$2]}" "$1/bin/mpiexec" -launcher fork -n "$3" \
    "${pinning[@]}" "${@:4}"
}
on_open_mpi() {
  local -A transport=([shm]=vader [udp]=tcp)
  local pinning=()
  (($3 > $(nproc))) || pinning=("$CALL" on_own_core)
  run_isolated 1500 with_offloads timeout 100 "$1/bin/mpiexec" --allow-run-as-root --oversubscribe \
    --bind-to none --mca mpi_yield_when_idle $((${#pinning[@]} == 0)) --mca pml ob1 \
    --mca btl "${transport[$2]},self" --mca btl_tcp_if_include lo -n "$3" "${pinning[@]}" "${@:4}"
}

# on_transport OPEN_MPI_DIRECTORY Dapple|TCP RANKS PROGRAM...: one binary of Open MPI 1.6, with all
# its traffic on UDP under dapple-run, or on its own TCP transport.
on_transport() {
  local launcher=("$1/bin/mpiexec" --mca btl 'tcp,self' --mca btl_tcp_if_include lo) pinning=()
  [[ $2 == TCP ]] ||
    launcher=("$BUILD/test/stage/dapple-run" shm=off "$1/bin/mpiexec" --mca btl 'udapl,self')
  (($3 > $(nproc))) || pinning=("$CALL" on_own_core)
  run_isolated 1500 with_offloads with_cubic timeout 100 "${launcher[@]}" \
    --mca mpi_yield_when_idle $((${#pinning[@]} == 0)) -n "$3" "${pinning[@]}" "${@:4}"
}

# CUBIC is the congestion control of the users' distributions, whatever this host's is.
with_cubic() {
  ip route replace local 127.0.0.1 dev lo table local congctl cubic
  "$@"
}

# with_bridge COMMAND...: adds $NAMESPACES namespaces, whose veth0 share one Ethernet.
with_bridge() {
  local index namespace_pids=()
  ip link add bridge0 type bridge
  ip address add 10.99.0.254/24 dev bridge0
  ip link set bridge0 up
  for ((index = 0; index < NAMESPACES; ++index)); do
    # It keeps the namespace alive until this shell ends.
    unshare --net tail --pid $$ -f /dev/null >/dev/null 2>&1 &
    namespace_pids+=($!)
    wait_until test ! "/proc/$!/ns/net" -ef /proc/self/ns/net
    ip link add "port$index" master bridge0 up type veth peer name veth0 netns $!
    REMOTE_NETNS_PID=$! in_remote_netns with_loopback 65536 bring_up_veth "10.99.0.$((index + 1))" 1500
    REMOTE_NETNS_PID=$! wait_until in_remote_netns is_veth_running
  done
  NAMESPACE_PIDS=${namespace_pids[*]} "$@"
}

# Becomes one rank, in a namespace chosen round-robin.
exec_rank_in_namespace() {
  local namespace_pids rank=${PMI_RANK:-$OMPI_COMM_WORLD_RANK}
  read -ra namespace_pids <<<"$NAMESPACE_PIDS"
  exec nsenter --target "${namespace_pids[rank % ${#namespace_pids[@]}]}" --net "$@"
}

# launch PROGRAM [ARGUMENT...]: with all traffic on $ENTRY, unless the environment says otherwise.
launch() {
  local options wrapper=() start=$SECONDS
  read -ra options <<<"${LAUNCHER_OPTIONS:-}"
  if [[ -x $MPI/bin/orterun ]]; then
    export OMPI_MCA_btl=${OMPI_MCA_btl:-udapl,self} OMPI_MCA_btl_udapl_if_include=$ENTRY
  else
    export MV2_DAPL_PROVIDER=$ENTRY MV2_USE_SHARED_MEM=${MV2_USE_SHARED_MEM:-0}
    export MV2_ENABLE_AFFINITY=${MV2_ENABLE_AFFINITY:-0}
    options+=(-launcher fork)
  fi
  [[ -z ${NAMESPACE_PIDS:-} ]] || wrapper=("$CALL" exec_rank_in_namespace)
  timeout -k 5 "$SECONDS_ALLOWED" "$MPI/bin/mpiexec" "${options[@]}" -n "$RANKS" \
    "${wrapper[@]}" "$@" </dev/null && return
  # A job that timeout had to kill ends with the same status as one whose rank was killed.
  return $((SECONDS - start >= SECONDS_ALLOWED ? 124 : $?))
}

launch_each() {
  local program failed=0
  for program; do
    if launch "$program"; then
      echo "PASS ${program##*/}"
    else
      echo "FAIL ${program##*/} (status $?)"
      failed=1
    fi
  done
  return "$failed"
}

# launch_check MAX_SIZE
launch_check() { expect_output "$RANKS ranks verified" launch "$SCRATCH/mpi-check" "$1" live; }

# Hydra's automatic cleanup is disabled, so only Dapple's errors can end the other ranks.
launch_and_kill() {
  local ended=0
  [[ -x $MPI/bin/orterun ]] || LAUNCHER_OPTIONS=-disable-auto-cleanup
  launch "$SCRATCH/mpi-check" "$1" kill 2>&1 | tee "$SCRATCH/kill.log" || ended=$?
  grep -q 'kills itself' "$SCRATCH/kill.log" || fail "the job ended before a rank was killed"
  ((ended != 124)) || fail "the job hung after a rank was killed"
  echo "the job ended after a rank was killed"
}
