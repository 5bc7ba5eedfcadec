# shellcheck shell=bash
# Running programs on the device model of test/device-model. A suite's `targets` must have these.
export DEVICE_MODEL_TARGETS="test/device-model/device-model test/device-model/new/libibverbs.la test/device-model/old/libibverbs.la"

# [VERBS_LIBRARY=old] with_device_model PROFILE COMMAND...: runs it in namespaces of its own, where
# hosts 1 to 3 have the interfaces nic1 to nic3 and an RDMA device of that profile.
with_device_model() { in_netns 65536 unshare -m "$CALL" start_device_model "$@"; }

start_device_model() {
  local host device=${1%%-*}
  if [[ $device == @(irdma|bnxt_re|qedr) ]]; then device+=0; else device+=_0; fi
  for host in 1 2 3; do
    printf '%s\n' "link add nic$host address 02:00:00:00:00:0$host type veth peer name switch$host" \
      "address add 10.77.0.$host/24 dev nic$host" "link set nic$host up" "link set switch$host up"
  done | ip -batch -
  mount -t tmpfs none /sys/class
  mount -t tmpfs none /sys/kernel
  # An old libibverbs leaves it to its caller to read these.
  local attributes=/sys/class/infiniband/$device/ports/1/gid_attrs
  mkdir -p "$attributes"/{types,ndevs}
  echo "RoCE v2" >"$attributes/types/0"
  echo nic1 >"$attributes/ndevs/0"
  DEVICE_MODEL_PROFILE=$1 \
    LD_LIBRARY_PATH=$BUILD/test/device-model/${VERBS_LIBRARY:-new}/.libs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    "$BUILD/test/device-model/device-model" "$CALL" "${@:2}"
}
