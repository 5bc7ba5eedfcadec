#include "device/verbs_objects.h"

#include <cerrno>

#include "device/rdma_device.h"

namespace dapple {

Result<ProtectionDomain> make_domain(ibv_context& device) {
  if (ibv_pd* domain = ibv_alloc_pd(&device)) return ProtectionDomain{domain};
  return make_verbs_error("cannot allocate a protection domain", errno);
}

std::unexpected<Error> make_verbs_error(std::string_view operation, int error) {
  const auto make_error = [&](DAT_RETURN_TYPE type, DAT_RETURN_SUBTYPE subtype,
                              std::string_view advice) {
    return fail(type, subtype, "{}: {}; {}", operation, get_errno_text(error), advice);
  };
  // Pinning past the limit gives ENOMEM, or EPERM if the limit is 0, or EAGAIN as from mlock.
  const auto limit = get_locked_memory_limit();
  if (limit && (error == ENOMEM || error == EAGAIN || (error == EPERM && *limit == 0))) {
    return make_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY,
                      format_locked_memory_advice(*limit) +
                          (error == EAGAIN ? "; also check the cgroup's rdma.max" : ""));
  }
  switch (error) {
    case ENOMEM:
    case EAGAIN:
    case ENOSPC:
      return make_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY,
                        "the host or the RDMA device is out of memory, or the cgroup's rdma.max is "
                        "reached; use fewer or smaller objects");
    case EMFILE:
    case ENFILE:
      return make_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE, "raise `ulimit -n`");
    case EPERM:
      return make_error(
          DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
          "the job's or container's cgroup must allow the devices in /dev/infiniband");
    case EACCES:
      return make_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
                        "this user needs read and write access to /dev/infiniband/uverbs*");
    case EFAULT:
      return make_error(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE,
                        "the memory must be mapped, with the requested access");
    case EINVAL:
      return make_error(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE,
                        "compare the requested sizes with the limits in `ibv_devinfo -v`");
    case EOPNOTSUPP:
    case ENOSYS:
      return make_error(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE,
                        "the RDMA device lacks this feature");
    default:
      return make_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
                        "the kernel log may say more");
  }
}

}  // namespace dapple
