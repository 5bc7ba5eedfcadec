# shellcheck shell=bash
# The suite that scripts/stress runs: the groups in STRESS_GROUPS, one after another.
# shellcheck source=test/lib/device-model.sh
source "$TOP/test/lib/device-model.sh"
export packages="nftables"
export targets="libdapple.la test/stress/dapple-stress test/stress/fail-nth.la
  test/stress/small-buffers.la test/vm/verbs-shim.la test/sim/simulation $DEVICE_MODEL_TARGETS
  tools/perf/dapple-perf tools/dapple-info"

# shellcheck source=test/stress/groups.sh
source "$TOP/test/stress/groups.sh"
# shellcheck source=test/networks/rails.sh
source "$TOP/test/networks/rails.sh"

# The rails suite has the small size in CI.
group_rails() {
  local subnets
  for subnets in one two; do
    TIMEOUT=1500 spawn check "each of two links goes down and up in a transfer: $subnets subnet(s)" \
      in_two_netns 1500 with_two_links "$subnets" check_failover "$(select_size 100 2)" \
      "$(select_size 2000 20000)"
  done
}

host() {
  local group
  for group in $STRESS_GROUPS; do
    case $group in
      verbs) continue ;;
      garbage) TIMEOUT=1200 check "asan: builds" build_sanitized asan ;;
      races) TIMEOUT=1200 check "tsan: builds" build_sanitized tsan ;;
    esac
    "group_$group"
    if is_full_size; then wait; fi
  done
}

if [[ " $STRESS_GROUPS " == *' verbs '* ]]; then
  guest() { group_verbs; }
fi
