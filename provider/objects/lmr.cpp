#include "objects/lmr.h"

#include <cerrno>
#include <format>

#include "base/scope_exit.h"
#include "objects/page_access.h"

namespace dapple {

uint8_t to_access_flags(uint32_t privileges) {
  // Programs send from regions that lack local read, and use atomics where they may write.
  uint8_t access_flags = privileges | access_flag::local_read;
  if ((access_flags & access_flag::remote_write) != 0) access_flags |= access_flag::atomic;
  if ((access_flags & access_flag::atomic) != 0) access_flags |= access_flag::local_write;
  return access_flags;
}

unsigned to_verbs_remote_access(uint8_t access_flags, const Port& port) {
  const bool atomic =
      (access_flags & access_flag::atomic) != 0 && port.limits.atomic_cap != IBV_ATOMIC_NONE;
  return ((access_flags & access_flag::remote_read) != 0 ? IBV_ACCESS_REMOTE_READ : 0) |
         ((access_flags & access_flag::remote_write) != 0 ? IBV_ACCESS_REMOTE_WRITE : 0) |
         (atomic ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

Result<void> Lmr::create(Ia& ia, LockGuard& guard, DAT_MEM_TYPE memory_type,
                         DAT_REGION_DESCRIPTION description, DAT_VLEN length, DAT_PZ_HANDLE pz,
                         DAT_MEM_PRIV_FLAGS privileges, DAT_VA_TYPE va_type, DAT_LMR_HANDLE* out,
                         DAT_LMR_CONTEXT* local_key, DAT_RMR_CONTEXT* remote_key,
                         DAT_VLEN* registered_length, DAT_VADDR* registered_address) {
  Pz* zone = ia.find<Pz>(pz);
  if (zone == nullptr) return fail(DAT_INVALID_HANDLE, Pz::invalid);
  if (bits_of(memory_type) > DAT_MEM_TYPE_SHARED_VIRTUAL) return make_argument_error(2);
  if ((bits_of(privileges) & ~known_privileges) != 0) return make_argument_error(6);
  if (bits_of(va_type) > DAT_VA_TYPE_ZB) return make_argument_error(7);
  if (va_type == DAT_VA_TYPE_ZB) return fail(DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE);
  if (out == nullptr) return make_argument_error(8);

  auto address = reinterpret_cast<uint64_t>(description.for_va);
  if (memory_type == DAT_MEM_TYPE_LMR) {
    const Lmr* other = ia.find<Lmr>(description.for_lmr_handle);
    if (other == nullptr) return fail(DAT_INVALID_HANDLE, invalid);
    address = other->parameters_.registered_address;
    length = other->parameters_.length;
  }
  if (length == 0 || address + length < address) return fail(DAT_LENGTH_ERROR, DAT_INVALID_ARG4);
  // An RDMA device rejects pages that lack the permissions. Software would crash when a peer used
  // them.
  const uint8_t access_flags = to_access_flags(bits_of(privileges));
  const bool writing = (access_flags & access_flag::local_write) != 0;
  if (const PageFault fault = check_pages(address, length, writing); fault != PageFault::none) {
    return fail(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, "cannot register {} bytes at {:#x}: {}",
                length, address, describe(fault));
  }

  Result<Registration> registration;
  if (TransportStack& stack = ia.stack(); stack.registers_memory()) {
    const UseCountRef in_use{zone};
    registration = stack.run_unlocked(guard, [&] {
      return register_with_device(stack.port(), *zone, address, length, access_flags);
    });
    if (!registration) return forward_error(registration);
  }

  Lmr& lmr = ia.make<Lmr>(*zone, DAT_LMR_PARAM{nullptr, memory_type, description, length, pz,
                                               privileges, va_type, 0, 0, length, address});
  Result<void> add_result = fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
  const ScopeExit undo{[&] {
    if (!add_result) ia.destroy(lmr);
  }};
  lmr.registration_ = std::move(*registration);
  add_result = lmr.add_keys();
  if (!add_result) return Result<void>{add_result};
  *out = lmr.handle();
  if (local_key != nullptr) *local_key = lmr.parameters_.lmr_context;
  if (remote_key != nullptr) *remote_key = lmr.parameters_.rmr_context;
  if (registered_length != nullptr) *registered_length = length;
  if (registered_address != nullptr) *registered_address = address;
  ia.count(DCNT_IA_LMR_CREATE);
  return {};
}

Result<Lmr::Registration> Lmr::register_with_device(const Port& port, const Zone& zone,
                                                    uint64_t address, uint64_t length,
                                                    uint8_t access_flags) {
  // Without rc, no peer reaches memory through the device.
  const unsigned access =
      (port.capabilities.rc ? to_verbs_remote_access(access_flags, port) : 0) |
      ((access_flags & access_flag::local_write) != 0 ? IBV_ACCESS_LOCAL_WRITE : 0);
  const auto attempt = [&](bool windows) {
    const auto flags = static_cast<int>(access | (windows ? IBV_ACCESS_MW_BIND : 0));
    return Registration{
        MemoryRegion{register_program_memory(zone.domain, memory_at(address), length, flags)},
        windows};
  };
  Registration made = attempt(port.capabilities.windows());
  // The kernel pins pages for writing if windows may be bound to them.
  if (!made.region && made.allows_windows && errno == EFAULT) made = attempt(false);
  if (made.region) return made;
  const int error = errno;
  return make_verbs_error(std::format("cannot register {} bytes", length), error);
}

/// Gets the keys, which are the RDMA device's if there is one, and adds them to the IA's table.
Result<void> Lmr::add_keys() {
  TransportStack& stack = ia().stack();
  Regions& regions = ia().regions();
  Region region{parameters_.registered_address, parameters_.length, pz_.get()};
  const uint8_t access_flags = to_access_flags(bits_of(parameters_.mem_priv));
  uint32_t& local = parameters_.lmr_context;
  uint32_t& remote = parameters_.rmr_context;
  if (const ibv_mr* memory_region = get_memory_region()) {
    local = memory_region->lkey;
    remote = stack.supports_rc() && memory_region->rkey != 0 ? memory_region->rkey : local;
  } else {
    local = remote = stack.random().draw_unused_id(regions);
  }

  region.local_key = local;
  for (const uint32_t key : {local, remote}) {
    region.key = key;
    region.access_flags = access_flags & ((key == local ? ~access_flag::remote : 0) |
                                          (key == remote ? access_flag::remote : 0));
    if (!regions.add(region)) return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY_REGION);
    if (++added_key_count_ == 1 && local == remote) break;
  }
  return {};
}

Lmr::~Lmr() {
  if (added_key_count_ > 0) ia().regions().remove(parameters_.lmr_context);
  if (added_key_count_ > 1) ia().regions().remove(parameters_.rmr_context);
}

Result<void> Lmr::sync(Ia& ia, const DAT_LMR_TRIPLET* segments, DAT_VLEN count) {
  if (segments == nullptr && count != 0) return make_argument_error(2);
  for (const DAT_LMR_TRIPLET& segment : std::span{segments, count}) {
    const Region* region = ia.regions().find(segment.lmr_context);
    if (region == nullptr ||
        !region->contains_range(segment.virtual_address, segment.segment_length)) {
      return make_argument_error(2);
    }
  }
  return {};
}

Result<void> Lmr::query(DAT_LMR_PARAM_MASK mask, DAT_LMR_PARAM* out) {
  return check_query(bits_of(mask), DAT_LMR_FIELD_ALL, out).transform([&] {
    *out = parameters_;
    out->ia_handle = ia().public_handle();
  });
}

Result<void> Lmr::free(LockGuard& guard) {
  if (users != 0) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_LMR_IN_USE);
  ia().count(DCNT_IA_LMR_FREE);
  TransportStack& stack = ia().stack();
  const UseCountRef in_use{pz_.get()};
  MemoryRegion region = std::move(registration_.region);
  ia().destroy(*this);
  // Unpinning takes as long as pinning.
  if (region) stack.run_unlocked(guard, [&] { region.reset(); });
  return {};
}

}  // namespace dapple
