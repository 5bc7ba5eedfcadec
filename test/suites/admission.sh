# shellcheck shell=bash
# Access control: job keys, several users on a host, firewalls, and the log of a connect.
export packages="dapl2-utils nftables"
export targets="libdapple.la tools/dapple-info test/system/open-entries test/stage/dapple-run"

# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"

readonly INVALID_SETTING_ERROR='DAT_INVALID_PARAMETER DAT_INVALID_ARG1'
# The listener of dapple-info rejects each request, so a connect that reaches it ends as PEER_REJECTED.
readonly PEER_REJECTED=0x4002 NON_PEER_REJECTED=0x4003 TIMED_OUT=0x4007

host() {
  local test
  for test in warns_early_of_a_wrong_network keys_must_match_between_hosts \
    users_reach_their_own_listeners ranks_fill_a_range_of_ports; do
    spawn check "${test//_/ }" in_two_netns 1500 with_entry "veth0 0" "$test"
  done
  for test in never_replaces_a_key bad_key_files_fail_the_open accepts_a_read_only_group_secret \
    expands_the_home_directory keys_must_match_on_one_host \
    debug_log_shows_each_state check_finds_dropped_udp one_host_needs_no_packet; do
    spawn check "${test//_/ }" shm "$test"
  done
}

# start_listener LOG [WRAPPER...]: starts a listener on qualifier 4000, which logs each request.
start_listener() {
  DAPPLE_LOG=debug "${@:2}" "$INFO" --listen 4000 >"$1" 2>&1 &
  wait_until grep -Eqs '^  qualifier|^dapple-info:' "$1"
  assert_matches '^  address' "$1"
}

# assert_connect_event EVENT IP [WRAPPER...]: connects to qualifier 4000, and leaves the log in "err".
assert_connect_event() {
  CONNECT_IP=$2 "${@:3}" "$OPEN" dapple >out 2>err
  [[ $(grep ^event out) == "event $1" ]] || { cat out err && fail "expected the event $1"; }
}

# assert_request_count COUNT LOG
assert_request_count() {
  (($(grep -c 'created -> deciding' "$2") == $1)) || { cat "$2" && fail "expected $1 requests"; }
}

create_key() { "$BUILD/test/stage/dapple-run" --new-key "$1"; }

never_replaces_a_key() {
  create_key key
  [[ $(stat -c %a key) == 600 ]] || fail "others may read it"
  assert_matches '^[0-9a-f]{64}$' key
  cp key before
  expect_error 'cannot create the key file "key": File exists' create_key key
  cmp key before
  expect_error 'takes one path' create_key ''
}

bad_key_files_fail_the_open() {
  local file
  local -A expected=([absent]='No such file.*--new-key' [short]='too short.*--new-key'
    [long]='too long' [open]='mode 640.*chmod 600' [fifo]='not a regular file' [.]='not a regular')
  for file in short long open; do create_key "$file"; done
  truncate -s 31 short
  truncate -s 4097 long
  chmod 640 open
  mkfifo -m 600 fifo
  for file in "${!expected[@]}"; do
    DAPPLE_KEY_FILE=$file "$OPEN" dapple >out 2>err
    assert_matches "^dapple: $INVALID_SETTING_ERROR" out
    assert_matches "error: .*key file \"$file\".*${expected[$file]}" err
    assert_line_count 1 err
  done
}

accepts_a_read_only_group_secret() {
  create_key key
  export DAPPLE_KEY_FILE=key
  chmod 440 key
  expect_output '^dapple: DAT_SUCCESS' "$OPEN" dapple
  chmod 444 key
  expect_output 'accessible to other users \(mode 444' "$OPEN" dapple
  chmod 440 key
  chgrp 2001 key || skip_check "this user cannot give a file to another group"
  expect_output 'accessible to other users \(mode 440, group 2001' "$OPEN" dapple
  expect_output '^dapple: DAT_SUCCESS' setpriv --groups 2001 "$OPEN" dapple
  expect_output 'defaultMode and fsGroup' as_user 2002 "$OPEN" dapple
}

expands_the_home_directory() {
  create_key key
  HOME=$PWD with_entry 'lo 0 key_file=~/key' expect_output '^dapple: DAT_SUCCESS' "$OPEN" dapple
}

# keys_must_match IP CLIENT_WRAPPER
keys_must_match() {
  create_key listener.key
  create_key other.key
  start_listener listener env DAPPLE_KEY_FILE=listener.key
  DAPPLE_KEY_FILE=other.key assert_connect_event "$NON_PEER_REJECTED" "$@"
  assert_matches 'cannot connect .* another job key' err
  assert_matches 'rejecting a lookup .* another job key' listener
  assert_connect_event "$NON_PEER_REJECTED" "$@"
  assert_matches 'cannot connect .* the peer has a job key and this IA has none' err
  assert_matches 'rejecting a lookup .* this IA has a job key and the peer has none' listener

  local address
  address=$(awk '$1 == "address" { print $2 }' listener)
  [[ $address =~ qpn=([^,]+),lid=([^,]+) ]]
  CONNECT_QPN=${BASH_REMATCH[1]} CONNECT_LID=${BASH_REMATCH[2]} DAPPLE_KEY_FILE=other.key \
    "$2" "$OPEN" dapple >out 2>err
  assert_matches 'cannot connect .* another job key' err
  wait_until grep -q 'rejecting a connection .* another job key' listener
  if "$2" "$INFO" --ping "$address" 2>err; then fail "a ping with no key got a response"; fi
  assert_matches 'rejected by .* the peer has a job key' err
  assert_request_count 0 listener

  DAPPLE_KEY_FILE=listener.key "$2" "$INFO" --ping "$1:4000"
  DAPPLE_KEY_FILE=listener.key DAPPLE_LOG=debug assert_connect_event "$PEER_REJECTED" "$@"
  assert_request_count 1 listener
  DAPPLE_KEY_FILE=listener.key "$INFO" --options >options
  ! grep -F "$(<listener.key)" err listener options || fail "the secret was printed"
}

keys_must_match_on_one_host() { keys_must_match 127.0.0.1 env; }
keys_must_match_between_hosts() { keys_must_match "$LOCAL_ADDRESS" in_remote_netns; }

# as_user ID COMMAND...: the capability lets it read a build in a private directory.
as_user() {
  setpriv --reuid="$1" --inh-caps=+dac_override --ambient-caps=+dac_override "${@:2}"
}

users_reach_their_own_listeners() {
  as_user 2001 true || skip_check "this user cannot become another"
  start_listener first as_user 2001
  start_listener second as_user 2002
  assert_connect_event "$PEER_REJECTED" "$LOCAL_ADDRESS" as_user 2002
  assert_line_count 0 err
  assert_connect_event "$PEER_REJECTED" "$LOCAL_ADDRESS" in_remote_netns as_user 2002
  assert_line_count 0 err
  assert_request_count 0 first
  assert_request_count 2 second
  assert_connect_event "$PEER_REJECTED" "$LOCAL_ADDRESS" in_remote_netns as_user 2001
  assert_request_count 1 first
  assert_connect_event "$PEER_REJECTED" "$LOCAL_ADDRESS" as_user 2003
  assert_matches "warning: qualifier 4000 at $LOCAL_ADDRESS belongs to another user" err
}

ranks_fill_a_range_of_ports() {
  local rank
  export DAPPLE_PORTS=7001-7004
  for rank in 1 2 3; do
    "$INFO" --listen "$rank" >"rank$rank" 2>&1 &
    wait_until grep -Eqs '^  qualifier|^dapple-info:' "rank$rank"
  done
  start_listener listener
  in_remote_netns "$INFO" --ping "$LOCAL_ADDRESS:2"
  assert_connect_event "$PEER_REJECTED" "$LOCAL_ADDRESS" in_remote_netns
  assert_request_count 1 listener
  [[ $(ss -Hlun | grep -o "$LOCAL_ADDRESS:[0-9]*" | sort -u | xargs) == "$(echo "$LOCAL_ADDRESS":700{1..4})" ]] ||
    { ss -lun && fail "expected one port for each IA"; }
}

warns_early_of_a_wrong_network() {
  add_interface eth1 10.2.0.1/24
  CONNECT_SECONDS=9 assert_connect_event "$TIMED_OUT" 10.2.0.2
  assert_matches "warning: no response from 10.2.0.2, .* still trying: this IA is on veth0 \($LOCAL_ADDRESS " err
  assert_matches 'cannot connect .* the network 10.2.0.0/24, which is eth1 here; name eth1' err
  assert_line_count 2 err
  ! grep firewall err || fail "the log names a firewall"
}

# drop_udp [ACTION]: only for use in a private network namespace.
drop_udp() {
  nft "table inet udp_filter {}; delete table inet udp_filter; table inet udp_filter {
    chain input { type filter hook input priority 0; meta l4proto udp ${1:-drop}; }; }"
}

one_host_needs_no_packet() {
  local action
  start_listener listener
  for action in drop reject; do
    drop_udp "$action"
    assert_connect_event "$PEER_REJECTED" 127.0.0.1
    run_ofa_dtest
    run_ofa_dtestx -u
  done
}

check_finds_dropped_udp() {
  "$INFO" --check
  drop_udp
  "$INFO" --check >out
  assert_matches 'warning .* a firewall drops UDP' out
}

debug_log_shows_each_state() {
  start_listener listener
  DAPPLE_LOG=debug assert_connect_event "$PEER_REJECTED" 127.0.0.1
  grep -o '[a-z]* -> .*' err | diff - <(printf '%s\n' \
    'created -> resolving: the consumer connects to an IP address' \
    'resolving -> queued: the lookup has found the listener' \
    'queued -> requesting: the request is sent' \
    "requesting -> ended: the peer's consumer has rejected")
  wait_until grep -q 'rejected -> ended: the rejection is acknowledged' listener
}
