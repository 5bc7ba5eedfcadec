// The entry points of Dapple's own libdat2.so.2 that take a handle, and the numbers by which
// consumers know their IAs.
#include <array>
#include <atomic>
#include <cstdarg>

#include "dat_compat/dat2/provider.h"
#include "dat_compat/dat2/stack_support.h"
#include "dat_compat/forward.h"

namespace dapple::dat2 {
namespace {

/// An IA takes several descriptors, so a process reaches RLIMIT_NOFILE long before this limit.
constexpr uintptr_t max_ia_count = 16'384;
static_assert(max_ia_count < forward::min_object_address);

/// The provider's handle of each open IA, by its number. The number 0 is the null handle.
std::array<std::atomic<DAT_IA_HANDLE>, max_ia_count + 1> open_ias;

/// Null if every number is taken.
DAT_IA_HANDLE assign_number(DAT_IA_HANDLE ia) {
  for (uintptr_t number = 1; number < open_ias.size(); ++number) {
    DAT_IA_HANDLE unused_slot = nullptr;
    if (open_ias[number].compare_exchange_strong(unused_slot, ia)) {
      return reinterpret_cast<DAT_IA_HANDLE>(number);
    }
  }
  return nullptr;
}

/// Null if `ia` has no number.
DAT_IA_HANDLE find_number(DAT_IA_HANDLE ia) {
  for (uintptr_t number = 1; number < open_ias.size(); ++number) {
    if (open_ias[number] == ia) return reinterpret_cast<DAT_IA_HANDLE>(number);
  }
  return nullptr;
}

DAT_RETURN open_ia(char* name, DAT_COUNT queue_length, DAT_EVD_HANDLE* async_evd,
                   DAT_IA_HANDLE& number, DAT_BOOLEAN thread_safe) {
  const DAT_PROVIDER* table = nullptr;
  if (const DAT_RETURN code = find_provider(name, thread_safe, table)) return code;
  DAT_IA_HANDLE ia = nullptr;
  if (const DAT_RETURN code = table->ia_open_func(name, queue_length, async_evd, &ia)) return code;
  number = assign_number(ia);
  if (number != nullptr) return DAT_SUCCESS;
  table->ia_close_func(ia, DAT_CLOSE_ABRUPT_FLAG);
  return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE);
}

DAT_RETURN call_extension(DAT_HANDLE handle, DAT_EXTENDED_OP op, va_list args) {
  if (op != DAT_IB_OPEN_QUERY_OP) return forward::handle_extendedop(handle, op, args);
  // OFA's tools pass the adapter's name as the handle, and its header passes it after a null one.
  char* name = handle != nullptr ? static_cast<char*>(handle) : va_arg(args, char*);
  const DAT_PROVIDER* table = nullptr;
  if (const DAT_RETURN code = find_provider(name, DAT_FALSE, table)) return code;
  return table->handle_extendedop_func(name, op, args);
}

}  // namespace
}  // namespace dapple::dat2

using namespace dapple;

#pragma GCC visibility push(default)
extern "C" {

#define DAT2_FORWARD(name, arity)                         \
  DAT_RETURN dat_##name(DAPPLE_PARAMETERS(name, arity)) { \
    return forward::name(DAPPLE_ARGUMENTS(arity));        \
  }
#define DAT2_OWN(name, arity)
#define DAT2_NONE(name, arity)
#define DAT2_ROW(name, arity, first, dat2, dat1) DAT2_##dat2(name, arity)
DAPPLE_DAT_FUNCTIONS(DAT2_ROW)

DAT_RETURN dats_get_ia_handle(DAT_IA_HANDLE handle, DAT_IA_HANDLE* mapped) {
  const auto number = reinterpret_cast<uintptr_t>(handle);
  DAT_IA_HANDLE found =
      number < dat2::open_ias.size() ? dat2::open_ias[number].load() : dat2::find_number(handle);
  if (found == nullptr) return dat_error(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
  if (mapped == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  *mapped = found;
  return DAT_SUCCESS;
}

// The version check stops a program that was compiled with the layouts of DAT 1.2.
DAT_RETURN dat_ia_openv(const DAT_NAME_PTR name, DAT_COUNT queue_length, DAT_EVD_HANDLE* async_evd,
                        DAT_IA_HANDLE* ia_handle, DAT_UINT32 major, DAT_UINT32 minor,
                        DAT_BOOLEAN thread_safe) {
  if (ia_handle == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG4);
  if (major != DAT_VERSION_MAJOR) return dat_error(DAT_PROVIDER_NOT_FOUND, DAT_MAJOR_NOT_FOUND);
  if (minor != DAT_VERSION_MINOR) return dat_error(DAT_PROVIDER_NOT_FOUND, DAT_MINOR_NOT_FOUND);
  const DAT_RETURN code = dat2::open_ia(name, queue_length, async_evd, *ia_handle, thread_safe);
  dat2::on_open_finished(code == DAT_SUCCESS);
  return code;
}

DAT_RETURN dat_ia_close(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags) {
  const DAT_RETURN code = forward::ia_close(ia, flags);
  if (code == DAT_SUCCESS) dat2::open_ias[reinterpret_cast<uintptr_t>(ia)] = nullptr;
  if (flags == DAT_CLOSE_ABRUPT_FLAG) dat2::on_abrupt_close();
  return code;
}

DAT_RETURN dat_extension_op(DAT_HANDLE handle, DAT_EXTENDED_OP op, ...) {
  va_list args;
  va_start(args, op);
  const DAT_RETURN code = dat2::call_extension(handle, op, args);
  va_end(args);
  return code;
}
}
#pragma GCC visibility pop
