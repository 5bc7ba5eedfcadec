// The library's exports, through which libdat2 loads and unloads each entry of dat.conf.
#include <format>
#include <list>
#include <mutex>

#include "dat_compat/entry_point.h"
#include "diagnostics/monitor.h"

namespace dapple::abi {
namespace {

std::mutex entries_mutex;

/// Never freed: a freed handle still leads libdat2 to its table.
std::list<RegistryEntry>& get_entries() {
  static auto* all = new std::list<RegistryEntry>;
  return *all;
}

RegistryEntry* find_entry(std::string_view name, bool thread_safe) {
  for (RegistryEntry& entry : get_entries()) {
    if (entry.name == name && entry.thread_safe == thread_safe) return &entry;
  }
  return nullptr;
}

[[gnu::destructor]] void at_exit() { Ia::before_exit(); }

}  // namespace

Result<DAT_IA_HANDLE> open_ia(const char* name, bool thread_safe, DAT_COUNT async_length,
                              DAT_EVD_HANDLE* async_evd) {
  std::unique_lock guard{entries_mutex};
  const RegistryEntry* entry = find_entry(name, thread_safe);
  guard.unlock();
  if (entry == nullptr) return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
  return Ia::open(*entry, async_length, async_evd).transform_error([&](Error error) {
    if (!error.message.empty())
      error.message = std::format("cannot open {}: {}", name, error.message);
    return error;
  });
}

}  // namespace dapple::abi

using namespace dapple;

extern "C" {

[[gnu::visibility("default")]] void dat_provider_init(const DAT_PROVIDER_INFO* info,
                                                      const char* instance_data) {
  abi::catch_exceptions([&] {
    const bool thread_safe = info->is_thread_safe != DAT_FALSE;
    const std::lock_guard guard{abi::entries_mutex};
    RegistryEntry* entry = abi::find_entry(info->ia_name, thread_safe);
    if (entry == nullptr) {
      entry = &abi::get_entries().emplace_back(
          RegistryEntry{abi::make_table(thread_safe), info->ia_name, {}, thread_safe});
      entry->table.device_name = entry->name.c_str();
      entry->make_observer = make_monitor;
    }
    // An open passes only the name, so one name cannot be open in two DAT versions at once.
    if (entry->registered && entry->version_major != info->dapl_version_major) {
      return dat_error(DAT_PROVIDER_ALREADY_REGISTERED);
    }
    entry->instance_data = instance_data != nullptr ? instance_data : "";
    entry->version_major = info->dapl_version_major;
    entry->version_minor = info->dapl_version_minor;
    entry->registered = true;
    return dat_registry_add_provider(&entry->table, info);
  });
}

[[gnu::visibility("default")]] void dat_provider_fini(const DAT_PROVIDER_INFO* info) {
  const std::lock_guard guard{abi::entries_mutex};
  RegistryEntry* entry = abi::find_entry(info->ia_name, info->is_thread_safe != DAT_FALSE);
  if (entry == nullptr || entry->version_major != info->dapl_version_major) return;
  entry->registered = false;
  dat_registry_remove_provider(&entry->table, info);
}

[[gnu::visibility("default")]] DAT_RETURN dapl_extensions(DAT_HANDLE handle, DAT_EXTENDED_OP op,
                                                          va_list args) {
  return abi::extension(handle, op, args);
}
}
