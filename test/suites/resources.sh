# shellcheck shell=bash
# Each allocation, descriptor and verbs call of the provider fails, one at a time.
export packages="nftables"
export targets="libdapple.la test/stress/dapple-stress test/stress/fail-nth.la" STRESS_SIZE=small

# shellcheck source=test/stress/groups.sh
source "$TOP/test/stress/groups.sh"

host() { group_resources; }

guest() {
  local path
  for path in rc rud; do
    check "fails each verbs call, one at a time, $path" "$path" with_preload fail-nth with_log_file run_scenario verbs
  done
}
