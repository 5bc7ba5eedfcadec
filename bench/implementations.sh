# shellcheck shell=bash
# One run of each implementation. Each prints microseconds per message, one way, which avoids the
# ambiguity of MB and MiB. They take PATH TEST OP SIZE, and use the caller's milliseconds, cpus,
# port and work.
# shellcheck disable=SC2154

run_with_timeout() { timeout -v -k 1 $((10 + milliseconds / 50)) "$@"; }

run_dapple() {
  local entry=udp
  [[ $1 != shm ]] || entry=shm
  DAT_OVERRIDE=$work/dat.conf run_with_timeout "$BUILD/tools/perf/dapple-perf" -P "$entry" --json \
    --time "$milliseconds" --test "$2" --op "$3" --size "$4" "${@:5}" | jq '.results[0].mean_us'
}

# run_baseline MECHANISM ...: `untested` is Dapple itself, with a target that polls only every 20 ms.
run_baseline() {
  [[ $1 != untested ]] || { run_dapple "${@:2}" --compute=20000 && return; }
  run_with_timeout "$BUILD/bench/baseline" --mechanism "$1" --size "$5" --time "$milliseconds"
}

# The peers' tools take an iteration count: one that lasts about as long as Dapple's run, at a
# typical speed.
get_iteration_count() {
  local -A nanoseconds=([shm]=300 [udp]=8000 [loss]=100000)
  local -A bytes_per_microsecond=([shm]=10000 [udp]=2000 [loss]=50)
  local message_ns=${nanoseconds[$1]}
  [[ $2 == latency ]] || message_ns=$((message_ns / 4))
  echo $((20 + milliseconds * 1000000 / (message_ns + $4 * 1000 / ${bytes_per_microsecond[$1]})))
}

# run_server_and_client SERVER_PORT_FLAG CLIENT_PORT_FLAG COMMAND...: runs both, and prints the client's output.
run_server_and_client() {
  local server status=0
  timeout -v -k 1 $((15 + milliseconds / 50)) taskset -c "${cpus[1]}" "${@:3}" "$1" "$port" >&2 &
  server=$!
  while [[ -z $(ss -Hltn "sport = $port") ]] && kill -0 "$server"; do sleep 0.01; done
  run_with_timeout taskset -c "${cpus[0]}" "${@:3}" "$2" "$port" 127.0.0.1 || status=$?
  ((status == 0)) || kill "$server"
  wait "$server" || true
  return "$status"
}

# run_ucx PROGRAM ...: for tag_bw, the message rate has more digits than the time per message.
run_ucx() {
  local program=$1 transports=tcp count kind=(-t tag_bw -O 32)
  shift
  [[ $1 != shm ]] || transports=posix,sysv,cma,self
  [[ $2 != latency ]] || kind=(-t tag_lat)
  count=$(get_iteration_count "$@")
  UCX_TLS=$transports run_server_and_client -p -p "$program" "${kind[@]}" -s "$4" -n "$count" \
    -w $((count / 10)) -f -v |
    awk -F, -v test="$2" '$1 + 0 > 0 && $8 > 0 { print test == "latency" ? $4 : 1e6 / $8 }'
}

# run_libfabric LIBRARY PROGRAM PROVIDER ENDPOINT ...: fi_pingpong has one message in flight.
run_libfabric() {
  local count
  count=$(get_iteration_count "$5" latency "$7" "$8")
  run_server_and_client -B -P env LD_PRELOAD="$1" "$2" -p "$3" -e "$4" -S "$8" -I $((count / 2)) |
    awk '$3 ~ /^=/ { print $7 }'
}
