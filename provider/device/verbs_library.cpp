#include "device/verbs_library.h"

#include <dlfcn.h>

#include <atomic>
#include <memory>
#include <tuple>

// Each row is the result, name, parameters and arguments of a function.
// clang-format off
#define DAPPLE_REQUIRED_VERBS(X) \
  X(ibv_device**, ibv_get_device_list, (int* num_devices), (num_devices)) \
  X(void, ibv_free_device_list, (ibv_device** list), (list)) \
  X(const char*, ibv_get_device_name, (ibv_device* device), (device)) \
  X(ibv_context*, ibv_open_device, (ibv_device* device), (device)) \
  X(int, ibv_close_device, (ibv_context* context), (context)) \
  X(int, ibv_query_device, (ibv_context* context, ibv_device_attr* device_attr), (context, device_attr)) \
  X(int, ibv_query_port, (ibv_context* context, uint8_t port_num, _compat_ibv_port_attr* port_attr), (context, port_num, port_attr)) \
  X(int, ibv_query_gid, (ibv_context* context, uint8_t port_num, int index, ibv_gid* gid), (context, port_num, index, gid)) \
  X(int, ibv_query_pkey, (ibv_context* context, uint8_t port_num, int index, __be16* pkey), (context, port_num, index, pkey)) \
  X(const char*, ibv_port_state_str, (ibv_port_state port_state), (port_state)) \
  X(int, ibv_get_async_event, (ibv_context* context, ibv_async_event* event), (context, event)) \
  X(void, ibv_ack_async_event, (ibv_async_event* event), (event)) \
  X(ibv_pd*, ibv_alloc_pd, (ibv_context* context), (context)) \
  X(int, ibv_dealloc_pd, (ibv_pd* pd), (pd)) \
  X(ibv_mr*, ibv_reg_mr, (ibv_pd* pd, void* addr, size_t length, int access), (pd, addr, length, access)) \
  X(int, ibv_dereg_mr, (ibv_mr* mr), (mr)) \
  X(ibv_comp_channel*, ibv_create_comp_channel, (ibv_context* context), (context)) \
  X(int, ibv_destroy_comp_channel, (ibv_comp_channel* channel), (channel)) \
  X(ibv_cq*, ibv_create_cq, (ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel, int comp_vector), (context, cqe, cq_context, channel, comp_vector)) \
  X(int, ibv_destroy_cq, (ibv_cq* cq), (cq)) \
  X(int, ibv_get_cq_event, (ibv_comp_channel* channel, ibv_cq** cq, void** cq_context), (channel, cq, cq_context)) \
  X(void, ibv_ack_cq_events, (ibv_cq* cq, unsigned nevents), (cq, nevents)) \
  X(ibv_srq*, ibv_create_srq, (ibv_pd* pd, ibv_srq_init_attr* srq_init_attr), (pd, srq_init_attr)) \
  X(int, ibv_destroy_srq, (ibv_srq* srq), (srq)) \
  X(ibv_qp*, ibv_create_qp, (ibv_pd* pd, ibv_qp_init_attr* qp_init_attr), (pd, qp_init_attr)) \
  X(int, ibv_modify_qp, (ibv_qp* qp, ibv_qp_attr* attr, int attr_mask), (qp, attr, attr_mask)) \
  X(int, ibv_destroy_qp, (ibv_qp* qp), (qp)) \
  X(ibv_ah*, ibv_create_ah, (ibv_pd* pd, ibv_ah_attr* attr), (pd, attr)) \
  X(int, ibv_destroy_ah, (ibv_ah* ah), (ah)) \
  X(int, ibv_fork_init, (), ()) \
  X(int, ibv_dontfork_range, (void* base, size_t size), (base, size)) \
  X(int, ibv_dofork_range, (void* base, size_t size), (base, size))

// The caller of one of these must check first that the library has it.
#define DAPPLE_OPTIONAL_VERBS(X) \
  X(ibv_fork_status, ibv_is_fork_initialized, (), ()) \
  X(int, _ibv_query_gid_ex, (ibv_context* context, uint32_t port_num, uint32_t gid_index, ibv_gid_entry* entry, uint32_t flags, size_t entry_size), (context, port_num, gid_index, entry, flags, entry_size))
// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists.
namespace dapple {
namespace {

struct VerbsFunctions {
#define DAPPLE_MEMBER(Type, name, parameters, arguments) Type(*to_##name) parameters;
  DAPPLE_REQUIRED_VERBS(DAPPLE_MEMBER)
  DAPPLE_OPTIONAL_VERBS(DAPPLE_MEMBER)
#undef DAPPLE_MEMBER
};

std::atomic<const VerbsFunctions*> verbs_functions;

/// Searches as the loader would have for a linked library, so that a preloaded one comes first.
/// The search finds a symbol's default version, which is the one that the header describes.
template <class Function>
bool find_verb(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

std::unexpected<Error> make_load_error(std::string_view cause) {
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
              "this host has an RDMA device, but libibverbs cannot be loaded ({}); install "
              "libibverbs and the device's driver (rdma-core)",
              cause);
}

}  // namespace

Result<void> load_verbs_library() {
  if (verbs_functions.load() != nullptr) return {};
  if (dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    return make_load_error(dlerror());  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  }
  auto found = std::make_unique<VerbsFunctions>();
#define DAPPLE_REQUIRE(Type, name, parameters, arguments) \
  if (!find_verb(found->to_##name, #name)) return make_load_error("it lacks " #name);
#define DAPPLE_FIND(Type, name, parameters, arguments) find_verb(found->to_##name, #name);
  DAPPLE_REQUIRED_VERBS(DAPPLE_REQUIRE)
  DAPPLE_OPTIONAL_VERBS(DAPPLE_FIND)
#undef DAPPLE_REQUIRE
#undef DAPPLE_FIND
  // If two threads load concurrently, the first table is kept, and is never freed.
  const VerbsFunctions* none = nullptr;
  if (verbs_functions.compare_exchange_strong(none, found.get())) std::ignore = found.release();
  return {};
}

bool kernel_copies_pinned_pages() {
  return verbs_functions.load()->to_ibv_is_fork_initialized != nullptr &&
         ibv_is_fork_initialized() == IBV_FORK_UNNEEDED;
}

bool verbs_library_has_gid_entries() {
  return verbs_functions.load()->to__ibv_query_gid_ex != nullptr;
}

}  // namespace dapple

// The parentheses around the name keep the header's macros of the same name out.
#define DAPPLE_FORWARD(Type, name, parameters, arguments)          \
  extern "C" [[gnu::visibility("hidden")]] Type(name) parameters { \
    return dapple::verbs_functions.load()->to_##name arguments;    \
  }
DAPPLE_REQUIRED_VERBS(DAPPLE_FORWARD)
DAPPLE_OPTIONAL_VERBS(DAPPLE_FORWARD)
#undef DAPPLE_FORWARD
// NOLINTEND(bugprone-macro-parentheses)
