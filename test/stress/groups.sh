# shellcheck shell=bash
# The checks of scripts/stress and of the stress, resources and sanitizers suites. Each function
# group_NAME runs one group. STRESS_SIZE is full or small; SEED is a number.
export STRESS_SIZE=${STRESS_SIZE:-full} SEED=${SEED:-1}

is_full_size() { [[ $STRESS_SIZE == full ]]; }

# select_size FULL SMALL
select_size() { if is_full_size; then echo "$1"; else echo "$2"; fi; }

# At full size, the CPU-bound checks run one at a time. Checks that mostly sleep always overlap.
check_busy() { if is_full_size; then TIMEOUT=300 check "$@"; else TIMEOUT=300 spawn check "$@"; fi; }
check_idle() { JOBS=$(select_size 12 10) TIMEOUT=300 spawn check "$@"; }

# The small size shares its machine, so it leaves the exact timeouts to the simulation.
STRESS=("$BUILD/test/stress/dapple-stress" --seed "$SEED" --slack "$(select_size 0 20)" --run)

# run_scenario SCENARIO OPTION...
run_scenario() { "${STRESS[@]}" "$@"; }

# run_on_path shm|udp LOSS_PERCENT SCENARIO OPTION...
run_on_path() {
  local loss=()
  (($2 == 0)) || loss=(with_loss "$2")
  "$1" "${loss[@]}" run_scenario "${@:3}" --path "$1"
}

# run_unprivileged shm|udp SCENARIO OPTION...
run_unprivileged() { as_ordinary_user "$1" "${STRESS[@]}" "${@:2}"; }

# run_across_netns INSTANCE_DATA SCENARIO OPTION...: inside in_two_netns, with one end in each.
run_across_netns() {
  with_entry "$1" run_scenario "${@:2}" --path udp --netns "/proc/$REMOTE_NETNS_PID/ns/net"
}

# with_keepalive SECONDS COMMAND...
with_keepalive() { DAPPLE_KEEPALIVE=$1 "${@:2}"; }

# with_preload NAME COMMAND...: preloads test/stress/NAME.c.
with_preload() { LD_PRELOAD=$BUILD/test/stress/.libs/$1.so "${@:2}"; }

with_log_file() { DAPPLE_LOG_FILE=$SCRATCH/log "$@"; }

# with_ulimit OPTION VALUE COMMAND...
with_ulimit() { (ulimit "$1" "$2" && "${@:3}"); }

# run_simulation FILTER
run_simulation() {
  SIM_SEED=$SEED SIM_SEEDS=$(select_size 2000 100) \
    expect_output 'PASSED.* [1-9]' "$BUILD/test/sim/simulation" --gtest_filter="$1"
}

# build_sanitized asan|tsan [TARGET...]
build_sanitized() {
  # C callers may put any value in an enum, and the compiler allows for that unless told otherwise.
  # The pointer checks and inline ASan checks would add half to the build; the fuzzers have them.
  local -A flags=([tsan]=thread
    [asan]="address,undefined -fno-sanitize=enum,null,vptr,alignment,pointer-overflow \
      -fno-sanitize-recover=all --param=asan-instrumentation-with-call-threshold=0")
  # shellcheck source=scripts/common.sh
  source "$TOP/scripts/common.sh"
  rm -f "$BUILD/$1/complete"
  renice -n 19 $$ >/dev/null
  # Libtool links no sanitizer runtime into a library; with_runtime preloads it.
  configure_in "$BUILD/$1" --enable-invariants CXXFLAGS="-O0 -g1 -fsanitize=${flags[$1]}" \
    LDFLAGS=-Wl,-z,undefs
  make_in "$BUILD/$1" WARNINGS= libdapple.la "${@:2}"
  touch "$BUILD/$1/complete"
}

# with_runtime asan|tsan PROGRAM...: the sanitizers do not support the maximum address
# randomisation.
with_runtime() {
  local -A runtime=([asan]="libasan.so libubsan.so" [tsan]=libtsan.so)
  local name preload=''
  for name in ${runtime[$1]}; do preload+="$(gcc "-print-file-name=$name") "; done
  UBSAN_OPTIONS=print_stacktrace=1 \
    TSAN_OPTIONS="intercept_memcmp=0:suppressions='$TOP/test/stress/tsan.supp'" \
    ASAN_OPTIONS="${ASAN_OPTIONS-}:suppressions='$TOP/test/stress/asan.supp'" \
    setarch -R env "LD_PRELOAD=$preload libstdc++.so.6" "${@:2}"
}

# run_sanitized asan|tsan shm|udp PROGRAM...: on that build of the provider.
run_sanitized() { LIBRARY=$BUILD/$1/.libs/libdapple.so.2 "$2" with_runtime "$1" "${@:3}"; }

run_sanitized_scenario() { run_sanitized "$1" "$2" "${STRESS[@]}" "${@:3}"; }

# on_both_paths check_busy|check_idle NAME LOSS_PERCENT SCENARIO OPTION...
on_both_paths() {
  local path note=''
  (($3 == 0)) || note=", $3% loss"
  for path in shm udp; do "$1" "$2, $path$note" run_on_path "$path" "${@:3}"; done
}

group_many-to-one() {
  local loss
  for loss in 0 5; do
    on_both_paths check_busy "many to one" "$loss" many-to-one -p "$(select_size 64 8)" -n 64
  done
}

group_all-to-all() {
  on_both_paths check_busy "all to all" 2 all-to-all -p "$(select_size 32 8)" -n "$(select_size 20 3)"
}

group_handshakes() { check_busy "handshake matrix, simulated" run_simulation 'Handshake.*'; }

group_churn() {
  on_both_paths check_busy "client churn" 0 churn -p "$(select_size 5000 100)" -n "$(select_size 70000 1000)"
  check_busy "one UD endpoint resolves 1,000 peers" udp run_scenario exchanges -n 1000
}

group_traffic-churn() {
  local path name="checked traffic with connection churn" count
  count=$(select_size 3000 100)
  check_busy "$name, shm, one client" run_on_path shm 0 traffic-churn -p 1 -n "$(select_size 3000 300)"
  on_both_paths check_busy "$name" 0 traffic-churn -p 3 -n "$count"
  check_busy "$name, udp, 2% loss" run_on_path udp 2 traffic-churn -p 1 -n "$((count / 4))"
  for path in rc rud; do
    check_busy "$name, $path on the device model" with_device_model mlx5-roce \
      with_entry "auto shm=off mode=$path" run_scenario traffic-churn -p 1 -n "$(select_size 200 8)" --path "$path"
  done
}

group_bad-network() {
  local loss megabytes
  megabytes=$(select_size 64 8)
  for loss in 1 20; do
    check_busy "bad network, $loss% loss" run_on_path udp "$loss" transfer -n "$megabytes"
  done
  check_busy "bad network, 5% loss: under twice the packets" test_retransmission_ratio "$megabytes"
  check_busy "the same traffic over shm" run_on_path shm 0 transfer -n "$megabytes"
  is_full_size || return 0
  check_busy "bad network with duplication, reordering and wrap, simulated" \
    run_simulation 'BadNetwork.*:Seeds.*'
}

test_retransmission_ratio() {
  local loss packets=()
  for loss in 0 5; do
    run_on_path udp "$loss" transfer -n "$1" | tee output
    packets[loss]=$(sed -n 's/ data packets$//p' output)
  done
  ((packets[0] > 0 && packets[5] < 2 * packets[0])) ||
    fail "${packets[5]} data packets at 5% loss, against ${packets[0]} without loss"
}

group_outage() {
  check_idle "link outage shorter than keepalive" run_on_path udp 0 outage -s "$(select_size 30 2)"
  check_idle "link outage longer than keepalive" with_keepalive "$(select_size 20 10)" \
    run_on_path udp 0 outage -s "$(select_size 30 10)" --breaks
}

group_restart() { on_both_paths check_busy "kill and restart" 0 restart -n "$(select_size 200 10)"; }

group_fork() { on_both_paths check_busy "open, fork, close" 0 fork -n "$(select_size 2000 100)"; }

group_garbage() { check_busy "invalid datagrams under load, with ASan" test_garbage; }

test_garbage() {
  # ASan's quarantine of freed memory would count as growth.
  ASAN_OPTIONS=quarantine_size_mb=2 run_sanitized_scenario asan udp garbage -n "$(select_size 1000 20)" 2>&1 |
    tee output
  (($(wc -l <output) < 100)) || fail "the log has 100 lines or more"
}

group_races() {
  local path
  for path in shm udp; do
    check_busy "teardown races, $path, with TSan" \
      run_sanitized_scenario tsan "$path" races -n "$(select_size 50000 8000)"
  done
}

group_death() {
  # With a shorter keepalive, a stall of the machine would break connections.
  local keepalive=10
  on_both_paths check_idle "a killed peer is reported within 1 s" 0 killed -s 1
  check_idle "a closed port on another host is reported within 5 s" \
    in_two_netns 1500 run_across_netns veth0 killed -s 5
  check_idle "an unresponsive peer is reported after keepalive=$keepalive" \
    with_keepalive "$keepalive" run_on_path udp 0 unresponsive -s "$keepalive"
  check_idle "a stopped peer over shm outlasts keepalive=$keepalive" \
    with_keepalive "$keepalive" run_on_path shm 0 stopped -s $((keepalive + 3))
  check_idle "keepalive=0 keeps a stopped peer" \
    with_keepalive 0 run_on_path udp 0 stopped -s "$(select_size 70 4)"
  check_idle "a job resumes after more than keepalive=$keepalive" \
    with_keepalive "$keepalive" run_on_path udp 0 suspended -p 3 -s $((keepalive + 3))
  is_full_size || return 0
  check_idle "an unresponsive peer is reported after the default 60 s" run_on_path udp 0 unresponsive -s 60
  on_both_paths check_idle "a peer that stops for 20 s is kept" 0 stopped -s 20
  on_both_paths check_idle "a job resumes after 70 s" 0 suspended -p 7 -s 70
}

# The kernel counts descriptors in flight per user, so these two must not overlap.
check_fds_in_flight() {
  run_unprivileged shm fds-in-flight -s 1 --path shm
  expect_fallback 'Too many references' run_unprivileged shm fds-in-flight -s 8 --path udp
}

# These run as an ordinary user, because root is exempt from the limit on descriptors in flight.
group_scale() {
  local rank_count
  rank_count=$(select_size 128 16)
  check_busy "idle UDP connections take 2 KiB each" \
    run_unprivileged udp idle -n "$(select_size 100000 10000)" --path udp
  check_busy "rings take 16 MiB a process" run_unprivileged shm rings -p "$(select_size 64 8)" --path shm
  check_busy "$rank_count ranks all use shared memory" \
    run_unprivileged shm all-to-all -p "$rank_count" --path shm
  check_idle "shared memory waits for descriptors in flight, and the link is used if they stay" \
    check_fds_in_flight
  check_idle "shared memory waits for a full listen backlog" \
    run_unprivileged shm full-backlog -s 1 --path shm
  on_both_paths check_busy "a stopped peer does not block another" 0 one-stopped
}

# expect_fallback REGEX COMMAND...: the command succeeds, and logs this cause for not sharing memory.
expect_fallback() { expect_output "instead of shared memory: .*$1" "${@:2}"; }

group_limits() {
  local path connect_time
  connect_time=$(select_size 60 5)
  for path in shm udp; do
    check_limit "queue depth, segments, reads, private data and raw UD, $path" "$path" post-limits
    check_idle "disconnect and close time out, $path" run_on_path "$path" 0 close-timeouts
  done
  check_limit "data without credit" udp uncredited
  check_limit "1,048,576 protection zones" udp pz-limit
  check_limit "descriptors" shm fd-limits
  DAPPLE_CONNECT_TIME=$connect_time check_idle "128 requests to one peer, for connect_time" \
    udp run_scenario request-limit -s "$connect_time"
  is_full_size || return 0
  check_limit "1,048,576 objects of each other kind" udp object-limits
  check_limit "262,144 peers" udp peer-limit
  for path in shm udp; do
    check_limit "131,072 pending requests, $path" "$path" pending-limit
    check_limit "2 GiB messages, $path" "$path" size-limit
  done
}

# check_limit NAME shm|udp SCENARIO: with at most 8 GiB of address space.
check_limit() { check_busy "$1" with_ulimit -v $((8 << 20)) run_on_path "$2" 0 "$3"; }

group_confinement() {
  local confinement
  check_busy "another user connects, over UDP" \
    require_root shm run_scenario mtu-boundaries --confine user --path udp
  check_busy "another user gets no shared memory" require_root shm run_scenario other-user --confine user
  USER_ID=65534 check_busy "the real user 65534 gets shared memory" \
    require_root run_unprivileged shm mtu-boundaries --path shm
  check_busy "an unmapped user shares memory with nobody" \
    require_root shm run_scenario other-user --confine unmapped
  check_busy "an unmapped user connects, over UDP" expect_fallback 'user 65534' \
    shm run_scenario mtu-boundaries --confine unmapped --path udp
  for confinement in namespaces no-membarrier; do
    check_busy "shared memory works with $confinement" run_on_path shm 0 mtu-boundaries --confine "$confinement"
  done
  check_busy "1 MiB arrives with no-memfd" expect_fallback 'Operation not permitted' \
    shm run_scenario mtu-boundaries --confine no-memfd
  check_busy "1 MiB arrives with a low file size limit" expect_fallback 'ulimit -f' \
    shm with_ulimit -f 512 run_scenario transfer --path udp
}

require_root() {
  ((EUID == 0)) || skip_check "only root can become another user"
  "$@"
}

group_networks() {
  check_busy "ports=LOW-HIGH keeps all traffic in the range" udp test_port_range
  check_busy "IPv6 between namespaces" in_two_netns 1500 test_ipv6
  check_busy "MTU 1500 against 9000" in_two_netns 9000 test_unequal_mtus
  check_busy "default socket buffers: transfer" run_with_default_buffers transfer -n "$(select_size 64 8)"
  check_busy "default socket buffers: many to one" \
    run_with_default_buffers many-to-one -p "$(select_size 64 8)" -n 64
}

# The restart scenario connects to a plain IP address, so this covers lookups too.
test_port_range() {
  nft -f - <<RULES
table inet port_range {
  counter outside {}
  chain input {
    type filter hook input priority 0
    udp sport 7000-7063 udp dport 7000-7063 accept
    meta l4proto udp counter name outside drop
  }
}
RULES
  DAPPLE_PORTS=7000-7063 run_scenario restart -n 15 --path udp
  expect_output 'packets 0 ' nft list counter inet port_range outside
}

test_ipv6() {
  ip address add fd00:99::1/64 dev veth0 nodad
  in_remote_netns ip address add fd00:99::2/64 dev veth0 nodad
  run_across_netns fd00:99::/64 mtu-boundaries
  expect_output '^Udp6InDatagrams\s+[1-9]' cat /proc/self/net/snmp6
}

test_unequal_mtus() {
  in_remote_netns ip link set veth0 mtu 1500
  run_across_netns veth0 mtu-boundaries
  assert_no_ip_fragments
  in_remote_netns assert_no_ip_fragments
}

assert_no_ip_fragments() { expect_output '^IpFragCreates +0 ' nstat -asz IpFragCreates; }

run_with_default_buffers() {
  expect_output 'capped a socket buffer' udp with_preload small-buffers run_scenario "$@"
}

group_resources() {
  local path
  for path in shm udp; do
    check_busy "fails each allocation and descriptor, one at a time, $path" \
      "$path" with_preload fail-nth with_log_file run_scenario resources
  done
}

# In the Soft-RoCE guest: a tenth of the size, and no check of any timeout.
group_verbs() {
  local path
  for path in rc rud; do
    check_in_guest "$path" "a killed peer is reported" killed -s 20
    is_full_size || continue
    check_in_guest "$path" "many to one" many-to-one -p 20 -n 20
    check_in_guest "$path" "all to all" all-to-all -p 10 -n 2
    check_in_guest "$path" "client churn" churn -p 500 -n 7000
    check_in_guest "$path" "checked traffic" transfer -n 6
    check_in_guest "$path" "checked traffic with connection churn" traffic-churn -p 1 -n 12
    check_in_guest "$path" "kill and restart" restart -n 20
    check_in_guest "$path" "open, fork, close" fork -n 200
  done
  is_full_size || return 0
  TIMEOUT=300 check "5% loss, rud" with_ud_loss 5 rud run_scenario transfer -n 6
}

# check_in_guest rc|rud NAME SCENARIO OPTION...
check_in_guest() { TIMEOUT=300 check "$2, $1" "$1" run_scenario "${@:3}" --path "$1"; }
