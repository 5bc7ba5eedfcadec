# shellcheck shell=bash
# The small size of scripts/stress. The sanitizers and resources suites and the simulation's have the
# groups that are missing here.
# shellcheck source=test/lib/device-model.sh
source "$TOP/test/lib/device-model.sh"
export packages="nftables"
export targets="libdapple.la test/stress/dapple-stress test/stress/small-buffers.la
  $DEVICE_MODEL_TARGETS" STRESS_SIZE=small

# shellcheck source=test/stress/groups.sh
source "$TOP/test/stress/groups.sh"

host() {
  local group
  for group in death outage many-to-one all-to-all churn traffic-churn bad-network restart \
    fork scale limits confinement networks; do
    "group_$group"
  done
}

guest() { group_verbs; }
