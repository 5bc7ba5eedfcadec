// libdat.so.1: the DAT 1.2 entry points. Each converts its arguments and calls the provider.
// The waits can be cancelled, so they are not noexcept and hold no lock.
#include <dlfcn.h>

#include <array>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#include "dat_compat/dat1/convert.h"
#include "dat_compat/forward.h"

// Both libraries use the same names, and symbol versions keep them apart. This begins dat1_NAME,
// which programs see as dat_NAME.
#define DAT1_ENTRY(name)                                 \
  asm(".symver dat1_" #name ", dat_" #name "@@DAT_1.2"); \
  extern "C" [[gnu::visibility("default")]] DAT_RETURN dat1_##name

/// libdat2's function of this name, for the few calls that need its registry.
#define DAT1_REGISTRY_CALL(name) \
  reinterpret_cast<decltype(&dat_##name)>(find_libdat2_function("dat_" #name))

namespace dapple::dat1 {
namespace {

/// libdat2 is loaded as a dependency. A global lookup could find a tracer that wraps this library.
void* find_libdat2_function(const char* name) {
  static void* const libdat2 = dlopen("libdat2.so.2", RTLD_NOW);
  return dlvsym(libdat2, name, "DAT_2.0");
}

constexpr DAT_RETURN make_dat1_error(DAT_RETURN_TYPE type,
                                     DAT_RETURN_SUBTYPE subtype = DAT_NO_SUBTYPE) {
  return to_dat1_status(DAT_CLASS_ERROR | static_cast<DAT_UINT32>(type) | subtype);
}

/// A converted copy of an input, alive to the end of the call. Null stays null.
template <class Dat1Type>
class Input {
 public:
  explicit Input(const Dat1Type* dat1_value) : has_value_{dat1_value != nullptr} {
    if (has_value_) value_ = to_dat2(*dat1_value);
  }
  [[nodiscard]] auto* get() const { return has_value_ ? &value_ : nullptr; }

 private:
  bool has_value_;
  decltype(to_dat2(Dat1Type{})) value_{};
};

/// Lets `call` fill a DAT 2.0 structure, and converts it on success. Null stays null.
template <class Dat2Type, class Dat1Type>
DAT_RETURN convert_output(Dat1Type* dat1_value, auto call) {
  Dat2Type result{};
  const DAT_RETURN status = call(dat1_value != nullptr ? &result : nullptr);
  if (status == DAT_SUCCESS && dat1_value != nullptr) to_dat1(result, *dat1_value);
  return status;
}

/// Like `convert_output`, but a program polls with this, so the event is not cleared first.
DAT_RETURN convert_event(dat1_event* dat1_value, auto call) {
  DAT_EVENT event;
  const DAT_RETURN status = call(dat1_value != nullptr ? &event : nullptr);
  if (status != DAT_SUCCESS || dat1_value == nullptr) return to_dat1_status(status);
  to_dat1(event, *dat1_value);
  return DAT_SUCCESS;
}

/// DAT lets a query return more fields than were requested, so the masks need no conversion.
template <class Mask, class Dat2Type, class Dat1Type>
DAT_RETURN query_all(DAT_RETURN (*query)(DAT_HANDLE, Mask, Dat2Type*), DAT_HANDLE handle,
                     std::type_identity_t<Mask> all, Dat1Type* dat1_value) {
  return to_dat1_status(convert_output<Dat2Type>(
      dat1_value, [&](Dat2Type* result) { return query(handle, all, result); }));
}

/// Gives `call` the converted segments. Providers copy them before a post returns.
DAT_RETURN call_with_segments(const dat1_lmr_triplet* dat1_value, DAT_VLEN count, auto call) {
  constexpr size_t max_segment_count = 256;
  if (count > max_segment_count) return make_dat1_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  if (dat1_value == nullptr || count == 0) return to_dat1_status(call(nullptr));
  std::array<DAT_LMR_TRIPLET, max_segment_count> segments;
  for (size_t i = 0; i < count; ++i) {
    if (dat1_value[i].segment_length > max_segment_length) return make_dat1_error(DAT_LENGTH_ERROR);
    segments[i] = to_dat2(dat1_value[i]);
  }
  return to_dat1_status(call(segments.data()));
}

/// A DAT 2.0 bind names its LMR by handle, where a 1.2 program gives only the context.
class LmrTable {
 public:
  struct LmrIdentity {
    DAT_IA_HANDLE ia;
    DAT_PZ_HANDLE pz;
    DAT_LMR_CONTEXT context;
  };

  /// Never destroyed: MPI stacks free LMRs from their exit handlers.
  static LmrTable& get() {
    static union NoDestructor {
      NoDestructor() : regions{} {}
      ~NoDestructor() {}  // NOLINT(modernize-use-equals-default): the default would be deleted.
      LmrTable regions;
    } storage;
    return storage.regions;
  }

  [[nodiscard]] bool add(DAT_LMR_HANDLE lmr, LmrIdentity name) try {
    const std::scoped_lock lock{mutex_};
    regions_.insert_or_assign(lmr, name);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  /// Frees under the lock, or another thread could be given the handle and then lose its entry.
  DAT_RETURN remove(DAT_LMR_HANDLE lmr, DAT_RETURN (*free_lmr)(DAT_LMR_HANDLE)) {
    const std::scoped_lock lock{mutex_};
    const DAT_RETURN status = free_lmr(lmr);
    if (status == DAT_SUCCESS) regions_.erase(lmr);
    return status;
  }

  void remove_ia(DAT_IA_HANDLE ia) {
    const std::scoped_lock lock{mutex_};
    std::erase_if(regions_, [&](const auto& region) { return region.second.ia == ia; });
  }

  DAT_LMR_HANDLE find(DAT_PZ_HANDLE pz, DAT_LMR_CONTEXT context) {
    const std::scoped_lock lock{mutex_};
    for (const auto& [lmr, name] : regions_) {
      if (name.pz == pz && name.context == context) return lmr;
    }
    return DAT_HANDLE_NULL;
  }

 private:
  std::mutex mutex_;
  std::map<DAT_LMR_HANDLE, LmrIdentity> regions_;
};

}  // namespace

#define DAT1_FORWARD(name, arity)                                  \
  DAT1_ENTRY(name)(DAPPLE_PARAMETERS(name, arity)) {               \
    return to_dat1_status(forward::name(DAPPLE_ARGUMENTS(arity))); \
  }
#define DAT1_OWN(name, arity)
#define DAT1_NONE(name, arity)
#define DAT1_ROW(name, arity, first, dat2, dat1) DAT1_##dat1(name, arity)
DAPPLE_DAT_FUNCTIONS(DAT1_ROW)

// The formatter would take each DAT1_ENTRY(name) for a statement.
// clang-format off

DAT1_ENTRY(strerror)(DAT_RETURN status, const char** major, const char** minor) {
  return to_dat1_status(DAT1_REGISTRY_CALL(strerror)(to_dat2_status(status), major, minor));
}

DAT1_ENTRY(registry_list_providers)(DAT_COUNT capacity, DAT_COUNT* count, DAT_PROVIDER_INFO** list) {
  const DAT_RETURN status = DAT1_REGISTRY_CALL(registry_list_providers)(capacity, count, list);
  for (DAT_COUNT i = 0; status == DAT_SUCCESS && i < *count; ++i) {
    if (list[i]->dapl_version_major != DAT_VERSION_MAJOR) continue;
    list[i]->dapl_version_major = major_version;
    list[i]->dapl_version_minor = minor_version;
  }
  return to_dat1_status(status);
}

// The version check also stops a program that was compiled with other layouts. The system's libdat2
// finds an entry only by its exact version and thread safety, so each kind is tried. Dapple is
// thread-safe under all of them, and a real 1.2 provider cannot load beside this library.
DAT1_ENTRY(ia_openv)(DAT_NAME_PTR name, DAT_COUNT queue_length, DAT_EVD_HANDLE* async_evd,
                     DAT_IA_HANDLE* ia, DAT_UINT32 major, DAT_UINT32 minor,
                     DAT_BOOLEAN /*thread_safe*/) {
  if (major != major_version) return make_dat1_error(DAT_PROVIDER_NOT_FOUND, DAT_MAJOR_NOT_FOUND);
  if (minor != minor_version) return make_dat1_error(DAT_PROVIDER_NOT_FOUND, DAT_MINOR_NOT_FOUND);
  constexpr std::pair<DAT_UINT32, DAT_UINT32> versions[] = {
      {major_version, minor_version}, {DAT_VERSION_MAJOR, DAT_VERSION_MINOR}};
  DAT_RETURN status = DAT_SUCCESS;
  for (const auto& [entry_major, entry_minor] : versions) {
    for (const DAT_BOOLEAN thread_safe : {DAT_FALSE, DAT_TRUE}) {
      status = DAT1_REGISTRY_CALL(ia_openv)(name, queue_length, async_evd, ia, entry_major,
                                            entry_minor, thread_safe);
      if (DAT_GET_TYPE(status) != DAT_PROVIDER_NOT_FOUND) return to_dat1_status(status);
    }
  }
  return to_dat1_status(status);
}

DAT1_ENTRY(ia_close)(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags) {
  const DAT_RETURN status = DAT1_REGISTRY_CALL(ia_close)(ia, flags);
  if (status == DAT_SUCCESS) LmrTable::get().remove_ia(ia);
  return to_dat1_status(status);
}

DAT1_ENTRY(ia_query)(DAT_IA_HANDLE ia, DAT_EVD_HANDLE* async_evd, DAT_IA_ATTR_MASK ia_mask,
                     dat1_ia_attr* dat1_ia_attr_out, DAT_PROVIDER_ATTR_MASK provider_mask,
                     dat1_provider_attr* dat1_provider_attr_out) {
  return to_dat1_status(convert_output<DAT_IA_ATTR>(dat1_ia_attr_out, [&](DAT_IA_ATTR* ia_attr) {
    return convert_output<DAT_PROVIDER_ATTR>(dat1_provider_attr_out, [&](DAT_PROVIDER_ATTR* provider_attr) {
      return forward::ia_query(ia, async_evd, ia_attr != nullptr ? DAT_IA_FIELD_ALL : ia_mask, ia_attr,
                          provider_attr != nullptr ? DAT_PROVIDER_FIELD_ALL : provider_mask,
                          provider_attr);
    });
  }));
}

DAT1_ENTRY(cno_query)(DAT_CNO_HANDLE cno, DAT_UINT32 /*mask*/, dat1_cno_param* param) {
  return query_all(forward::cno_query, cno, DAT_CNO_FIELD_ALL, param);
}

DAT1_ENTRY(ep_query)(DAT_EP_HANDLE ep, DAT_EP_PARAM_MASK /*mask*/, dat1_ep_param* param) {
  return query_all(forward::ep_query, ep, DAT_EP_FIELD_ALL, param);
}

DAT1_ENTRY(lmr_query)(DAT_LMR_HANDLE lmr, DAT_UINT32 /*mask*/, dat1_lmr_param* param) {
  return query_all(forward::lmr_query, lmr, DAT_LMR_FIELD_ALL, param);
}

DAT1_ENTRY(rmr_query)(DAT_RMR_HANDLE rmr, DAT_UINT32 /*mask*/, dat1_rmr_param* param) {
  return query_all(forward::rmr_query, rmr, DAT_RMR_FIELD_ALL, param);
}

DAT1_ENTRY(srq_query)(DAT_SRQ_HANDLE srq, DAT_UINT32 /*mask*/, DAT_SRQ_PARAM* param) {
  return query_all(forward::srq_query, srq, DAT_SRQ_FIELD_ALL, param);
}

DAT1_ENTRY(cr_reject)(DAT_CR_HANDLE cr) { return to_dat1_status(forward::cr_reject(cr, 0, nullptr)); }

DAT1_ENTRY(evd_dequeue)(DAT_EVD_HANDLE evd, dat1_event* dat1_value) {
  return convert_event(dat1_value, [&](DAT_EVENT* event) { return forward::evd_dequeue(evd, event); });
}

DAT1_ENTRY(evd_wait)(DAT_EVD_HANDLE evd, DAT_TIMEOUT timeout, DAT_COUNT threshold, dat1_event* dat1_value,
                     DAT_COUNT* more) {
  return convert_event(dat1_value, [&](DAT_EVENT* event) {
    return forward::evd_wait(evd, timeout, threshold, event, more);
  });
}

DAT1_ENTRY(evd_post_se)(DAT_EVD_HANDLE evd, const dat1_event* event) {
  return to_dat1_status(forward::evd_post_se(evd, Input{event}.get()));
}

DAT1_ENTRY(ep_create)(DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receives,
                      DAT_EVD_HANDLE requests, DAT_EVD_HANDLE connections,
                      const dat1_ep_attr* attr, DAT_EP_HANDLE* ep) {
  return to_dat1_status(forward::ep_create(ia, pz, receives, requests, connections, Input{attr}.get(), ep));
}

DAT1_ENTRY(ep_create_with_srq)(DAT_IA_HANDLE ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receives,
                               DAT_EVD_HANDLE requests, DAT_EVD_HANDLE connections,
                               DAT_SRQ_HANDLE srq, const dat1_ep_attr* attr, DAT_EP_HANDLE* ep) {
  return to_dat1_status(
      forward::ep_create_with_srq(ia, pz, receives, requests, connections, srq, Input{attr}.get(), ep));
}

DAT1_ENTRY(ep_modify)(DAT_EP_HANDLE ep, DAT_EP_PARAM_MASK mask, const dat1_ep_param* param) {
  return to_dat1_status(forward::ep_modify(ep, to_dat2_ep_mask(mask), Input{param}.get()));
}

DAT1_ENTRY(ep_post_send)(DAT_EP_HANDLE ep, DAT_COUNT count, const dat1_lmr_triplet* local,
                         DAT_DTO_COOKIE cookie, DAT_COMPLETION_FLAGS flags) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::ep_post_send(ep, count, segments, cookie, flags);
  });
}

DAT1_ENTRY(ep_post_recv)(DAT_EP_HANDLE ep, DAT_COUNT count, const dat1_lmr_triplet* local,
                         DAT_DTO_COOKIE cookie, DAT_COMPLETION_FLAGS flags) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::ep_post_recv(ep, count, segments, cookie, flags);
  });
}

DAT1_ENTRY(ep_post_rdma_read)(DAT_EP_HANDLE ep, DAT_COUNT count, const dat1_lmr_triplet* local,
                              DAT_DTO_COOKIE cookie, const dat1_rmr_triplet* remote,
                              DAT_COMPLETION_FLAGS flags) {
  // A provider may take a read's size from the remote length, so that length cannot be truncated.
  if (remote != nullptr && remote->segment_length > max_segment_length) return make_dat1_error(DAT_LENGTH_ERROR);
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::ep_post_rdma_read(ep, count, segments, cookie, Input{remote}.get(), flags);
  });
}

DAT1_ENTRY(ep_post_rdma_write)(DAT_EP_HANDLE ep, DAT_COUNT count, const dat1_lmr_triplet* local,
                               DAT_DTO_COOKIE cookie, const dat1_rmr_triplet* remote,
                               DAT_COMPLETION_FLAGS flags) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::ep_post_rdma_write(ep, count, segments, cookie, Input{remote}.get(), flags);
  });
}

DAT1_ENTRY(srq_post_recv)(DAT_SRQ_HANDLE srq, DAT_COUNT count, const dat1_lmr_triplet* local,
                          DAT_DTO_COOKIE cookie) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::srq_post_recv(srq, count, segments, cookie);
  });
}

DAT1_ENTRY(lmr_sync_rdma_read)(DAT_IA_HANDLE ia, const dat1_lmr_triplet* local, DAT_VLEN count) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::lmr_sync_rdma_read(ia, segments, count);
  });
}

DAT1_ENTRY(lmr_sync_rdma_write)(DAT_IA_HANDLE ia, const dat1_lmr_triplet* local, DAT_VLEN count) {
  return call_with_segments(local, count, [&](DAT_LMR_TRIPLET* segments) {
    return forward::lmr_sync_rdma_write(ia, segments, count);
  });
}

DAT1_ENTRY(lmr_free)(DAT_LMR_HANDLE lmr) {
  return to_dat1_status(LmrTable::get().remove(lmr, forward::lmr_free));
}

DAT1_ENTRY(lmr_create)(DAT_IA_HANDLE ia, DAT_MEM_TYPE type, DAT_REGION_DESCRIPTION region,
                       DAT_VLEN length, DAT_PZ_HANDLE pz, DAT_MEM_PRIV_FLAGS privileges,
                       DAT_LMR_HANDLE* lmr, DAT_LMR_CONTEXT* lmr_context,
                       DAT_RMR_CONTEXT* rmr_context, DAT_VLEN* registered_length,
                       DAT_VADDR* registered_address) {
  DAT_LMR_CONTEXT context = 0;
  const DAT_RETURN status =
      forward::lmr_create(ia, type, region, length, pz, privileges, DAT_VA_TYPE_VA, lmr, &context,
                     rmr_context, registered_length, registered_address);
  if (status != DAT_SUCCESS) return to_dat1_status(status);
  if (lmr_context != nullptr) *lmr_context = context;
  if (LmrTable::get().add(*lmr, {ia, pz, context})) return DAT_SUCCESS;
  forward::lmr_free(*lmr);
  return make_dat1_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
}

DAT1_ENTRY(rmr_bind)(DAT_RMR_HANDLE rmr, const dat1_lmr_triplet* window,
                     DAT_MEM_PRIV_FLAGS privileges, DAT_EP_HANDLE ep, DAT_RMR_COOKIE cookie,
                     DAT_COMPLETION_FLAGS flags, DAT_RMR_CONTEXT* context) {
  if (window == nullptr) return make_dat1_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  DAT_RMR_PARAM param{};
  const DAT_RETURN status = forward::rmr_query(rmr, DAT_RMR_FIELD_PZ_HANDLE, &param);
  if (status != DAT_SUCCESS) return to_dat1_status(status);
  DAT_LMR_HANDLE lmr = LmrTable::get().find(param.pz_handle, window->lmr_context);
  return call_with_segments(window, 1, [&](DAT_LMR_TRIPLET* segment) {
    return forward::rmr_bind(rmr, lmr, segment, privileges, DAT_VA_TYPE_VA, ep, cookie, flags, context);
  });
}

// clang-format on

}  // namespace dapple::dat1
