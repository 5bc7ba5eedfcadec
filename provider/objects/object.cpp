#include "objects/object.h"

#include <array>
#include <mutex>

namespace dapple {
namespace {

// A freed handle stays invalid until this many more of its type have been freed. That detects most
// uses after free, and costs a few hundred KiB for the largest type.
constexpr size_t quarantine_count = 256;

struct FreeHandles {
  Handle* oldest;
  Handle* newest;
  size_t count;
};

std::atomic<uint64_t> handles_allocated;
std::mutex free_handles_mutex;
std::array<FreeHandles, Handle::type_mask + 1> free_handles;

Handle* reuse_handle(DAT_HANDLE_TYPE type) {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { free_handles_mutex.lock(); }, [] { free_handles_mutex.unlock(); },
                     [] { free_handles_mutex.unlock(); });
  const std::lock_guard guard{free_handles_mutex};
  FreeHandles& free_list = free_handles[type];
  // libdat2 finds a closed IA invalid by itself, and an IA is large.
  if (free_list.count <= (type == DAT_HANDLE_TYPE_IA ? 2 : quarantine_count)) return nullptr;
  --free_list.count;
  return std::exchange(free_list.oldest, free_list.oldest->next_free);
}

}  // namespace

Handle& Handle::allocate(DAT_HANDLE_TYPE type, size_t size, const DAT_PROVIDER* provider) {
  Handle* handle = reuse_handle(type);
  if (handle == nullptr) handle = new (::operator new(sizeof(Handle) + size)) Handle{};
  handle->provider = provider;
  handle->context.as_64 = 0;
  handle->serial = ++handles_allocated;
  return *handle;
}

void Handle::release(DAT_HANDLE_TYPE type, Handle& handle) {
  const std::lock_guard guard{free_handles_mutex};
  FreeHandles& free_list = free_handles[type];
  handle.next_free = nullptr;
  (free_list.count++ == 0 ? free_list.oldest : free_list.newest->next_free) = &handle;
  free_list.newest = &handle;
}

}  // namespace dapple
