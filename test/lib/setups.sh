# shellcheck shell=bash
# What the startup and info suites share: simulated host configurations, and assertions on output.

export INFO=$BUILD/tools/dapple-info
export OPEN=$BUILD/test/system/open-entries
export NO_DEVICE_ERROR='DAT_INSUFFICIENT_RESOURCES DAT_RESOURCE_DEVICE'

# assert_matches REGEX FILE
assert_matches() { grep -Eq -- "$1" "$2" || { cat "$2" && fail "no line of $2 matches: $1"; }; }

# assert_line_count COUNT FILE
assert_line_count() { (($(wc -l <"$2") == $1)) || { cat "$2" && fail "$2 should have $1 lines"; }; }

# assert_json JQ_FILTER COMMAND...: the filter is true of the command's --json output.
assert_json() {
  "${@:2}" --json >json || true
  jq -e "$1" json >/dev/null || { cat json && fail "the JSON output does not satisfy: $1"; }
}

add_interface() {
  ip link add "$1" type veth peer name "peer-$1"
  ip address add "$2" dev "$1"
  ip link set "peer-$1" up
  ip link set "$1" up
}

# with_host_identity NAME FILE TEXT COMMAND...: runs it with this host name, and TEXT in place of FILE.
with_host_identity() {
  printf '%s\n' "$3" >"${2##*/}"
  unshare -mu "$CALL" set_host_identity "$@"
}

set_host_identity() {
  hostname "$1"
  mount --bind "${2##*/}" "$2"
  "${@:4}"
}

# Sets the caller's address.
# shellcheck disable=SC2034
start_remote_listener() {
  in_remote_netns "$INFO" --listen 4000 >listener 2>&1 &
  wait_until grep -Eqs 'qualifier|^dapple-info:' listener
  assert_matches '^  address' listener
  address=$(awk '$1 == "address" { print $2 }' listener)
}
