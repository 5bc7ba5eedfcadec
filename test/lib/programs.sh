# shellcheck shell=bash
# Running DAT programs on the built library.

# print_registry_line NAME INSTANCE_DATA [LIBRARY]: prints one registry entry.
print_registry_line() {
  printf '%s u2.0 nonthreadsafe default "%s" dapple.1.0 "%s" ""\n' "$1" "${3:-$LIBRARY}" "$2"
}

# with_entry INSTANCE_DATA COMMAND...: runs it with a private registry whose one entry is "dapple".
with_entry() {
  local registry=$SCRATCH/dat.$BASHPID.$RANDOM.conf
  print_registry_line dapple "$1" >"$registry"
  DAT_OVERRIDE=$registry DAPPLE_TEST_ENTRY=dapple "${@:2}"
}

# on_path shm|udp|rc|rud COMMAND...: with_entry for a data path; rc and rud need the guest.
on_path() {
  local -A instance_data=([shm]="lo 0" [udp]="lo 0 shm=off"
    [rc]="rxe0 1 shm=off" [rud]="rxe0 1 shm=off mode=rud")
  with_entry "${instance_data[$1]}" "${@:2}"
}

# run_pair [OPTION VALUE]... SERVER... -- CLIENT...: runs both until they exit, and checks their
# statuses and their output, which stays in server.log and client.log.
#   --port N         start the client once the server listens on this TCP port
#   --ready REGEX    start the client once the server has printed this (see stdbuf -oL)
#   --expect REGEX   both must print this; --server and --client apply to one side
#   --reject REGEX   neither may print this, in either case
#   --allow REGEX    lines that --reject ignores
run_pair() {
  local port='' ready='' reject='' allow='^$' server=() server_pid side
  local -A expected=([server]=. [client]=.) status=([server]=0 [client]=0)
  while [[ $1 == --?* ]]; do
    case $1 in
      --port) port=$2 ;;
      --ready) ready=$2 ;;
      --expect) expected=([server]=$2 [client]=$2) ;;
      --server | --client) expected[${1#--}]=$2 ;;
      --reject) reject=$2 ;;
      --allow) allow=$2 ;;
      *) fail "run_pair: unknown option $1" ;;
    esac
    shift 2
  done
  while [[ $1 != -- ]]; do server+=("$1") && shift; done
  shift

  : >server.log
  : >client.log
  trap 'print_pair_logs; exit 1' TERM
  "${server[@]}" >server.log 2>&1 &
  server_pid=$!
  wait_until is_server_ready_or_exited
  "$@" >client.log 2>&1 &
  wait $! || status[client]=$?
  ((status[client] == 0)) || kill "$server_pid" 2>/dev/null || true
  wait "$server_pid" || status[server]=$?
  trap - TERM

  print_pair_logs
  for side in client server; do
    ((status[$side] == 0)) || fail "the $side exited with status ${status[$side]}"
    grep -Eq -- "${expected[$side]}" "$side.log" || fail "no line of $side.log matches: ${expected[$side]}"
    if [[ $reject ]] && grep -Ei -- "$reject" "$side.log" | grep -Ev -- "$allow"; then
      fail "the $side printed the lines above"
    fi
  done
}

is_server_ready_or_exited() {
  kill -0 "$server_pid" 2>/dev/null || return 0
  [[ -z $port ]] || is_tcp_listening "$port" || return
  [[ -z $ready ]] || grep -Eq -- "$ready" server.log
}

print_pair_logs() { tail -n 25 server.log client.log; }

# shm|udp|rc|rud COMMAND...: on_path, on the host in a network of its own.
shm() { in_netns 65536 on_path shm "$@"; }
udp() { in_netns 1500 on_path udp "$@"; }
rc() { on_path rc "$@"; }
rud() { on_path rud "$@"; }

# as_ordinary_user shm|udp PROGRAM ARGUMENT...: without root's exemptions, and with the common
# default limits. It runs copies of the program and the library, because the build may be private to
# root.
as_ordinary_user() {
  local command=(prlimit --nofile=1024:4096 --memlock=65536 --nproc=4096)
  ((EUID != 0)) || command+=(setpriv "--reuid=${USER_ID:-4243}" --regid=4243 --clear-groups)
  chmod 777 "$SCRATCH"
  install -m 755 "$LIBRARY" "$2" "$SCRATCH"
  umask 022
  LIBRARY=$SCRATCH/${LIBRARY##*/} "$1" "${command[@]}" "$SCRATCH/${2##*/}" "${@:3}"
}
