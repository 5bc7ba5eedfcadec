#pragma once

#include "objects/pz.h"

namespace dapple {

/// Converts DAT privileges to the bits of namespace `access_flag`.
uint8_t to_access_flags(uint32_t privileges);
/// The verbs access flags for the remote bits of `access_flags`.
unsigned to_verbs_remote_access(uint8_t access_flags, const Port& port);

inline constexpr uint32_t known_privileges = DAT_MEM_PRIV_ALL_FLAG | uint32_t{access_flag::atomic};

/// A local memory region. It owns its keys in the IA's table and, on an RDMA device, its
/// registration. Freeing it revokes the keys at once, also for requests that are already posted.
class Lmr final : public Object {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_LMR;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_LMR;

  static Result<void> create(Ia& ia, LockGuard& guard, DAT_MEM_TYPE memory_type,
                             DAT_REGION_DESCRIPTION description, DAT_VLEN length, DAT_PZ_HANDLE pz,
                             DAT_MEM_PRIV_FLAGS privileges, DAT_VA_TYPE va_type,
                             DAT_LMR_HANDLE* out, DAT_LMR_CONTEXT* local_key,
                             DAT_RMR_CONTEXT* remote_key, DAT_VLEN* registered_length,
                             DAT_VADDR* registered_address);
  /// Memory is coherent, so this only checks the segments.
  static Result<void> sync(Ia& ia, const DAT_LMR_TRIPLET* segments, DAT_VLEN count);

  Lmr(Identity identity, Pz& pz, const DAT_LMR_PARAM& parameters)
      : Object{identity}, pz_{&pz}, parameters_{parameters} {}
  ~Lmr() override;

  Result<void> query(DAT_LMR_PARAM_MASK mask, DAT_LMR_PARAM* out);
  Result<void> free(LockGuard& guard);

  [[nodiscard]] const Region& region() const {
    return *ia().regions().find(parameters_.lmr_context);
  }
  /// The registration with the RDMA device. Null on UDP and EFA.
  [[nodiscard]] ibv_mr* get_memory_region() const { return registration_.region.get(); }

  /// Whether the device lets memory windows be bound to this region.
  [[nodiscard]] bool allows_windows() const { return registration_.allows_windows; }

  uint32_t users = 0;  ///< RMRs that are bound to it.

 private:
  struct Registration {
    MemoryRegion region;
    bool allows_windows = false;
  };
  /// Pins the pages, which takes a second for some gigabytes. It needs no lock.
  static Result<Registration> register_with_device(const Port& port, const Zone& zone,
                                                   uint64_t address, uint64_t length,
                                                   uint8_t access_flags);
  Result<void> add_keys();

  UseCountRef<Pz> pz_;
  DAT_LMR_PARAM parameters_;
  Registration registration_;
  uint8_t added_key_count_ = 0;
};

}  // namespace dapple
