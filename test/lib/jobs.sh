# shellcheck shell=bash
# What the operate, summary and capture suites share: a job of four ranks on two hosts.

# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"
export STREAMER=$BUILD/test/system/streamer

# in_job_namespaces COMMAND...: runs it with two hosts' networks, and with a /proc that shows the
# processes of no other check.
in_job_namespaces() { in_netns 65536 in_pid_namespace "$@"; }
in_pid_namespace() {
  unshare --pid --fork --kill-child --mount-proc "$CALL" with_remote_netns 1500 \
    with_entry "veth0 0" "$@"
}

# start_job [STREAMER_FLAG]...: rank 0 receives from rank 1 on the local host, and from ranks 2
# and 3 on the remote host. Sets the caller's `pids`.
start_job() {
  local rank prefix=()
  rm -f rank?
  PMI_SIZE=4 PMI_RANK=0 "$STREAMER" --senders 3 "$@" >rank0 2>&1 &
  pids=($!)
  wait_until grep -qs listening rank0
  for rank in 1 2 3; do
    ((rank == 1)) || prefix=(nsenter --target "$REMOTE_NETNS_PID" --net)
    PMI_SIZE=4 PMI_RANK=$rank "${prefix[@]}" "$STREAMER" --host "$LOCAL_ADDRESS" "$@" \
      >"rank$rank" 2>&1 &
    pids+=($!)
    wait_until grep -qs connected "rank$rank"
  done
}

# run_job [STREAMER_FLAG]...: as start_job, and fails unless every rank then exits with status 0.
run_job() {
  local pids pid
  start_job "$@"
  for pid in "${pids[@]}"; do wait "$pid" || { cat rank? && fail "process $pid has failed"; }; done
}
