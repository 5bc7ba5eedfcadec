// How Dapple's own libdat2.so.2 loads the provider and lists its adapters.
#include "dat_compat/dat2/provider.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "base/log.h"
#include "config/option_table.h"
#include "dat_compat/dat2/stack_support.h"
#include "dat_compat/registry/adapters.h"

namespace dapple::dat2 {
namespace {

/// The provider is the one installed with this library, whichever one dat.conf names.
Result<DAT_PROVIDER_INIT_FUNC> load_provider() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_provider), &self);
  std::string path = self.dli_fname;
  path.erase(path.rfind('/') + 1) += "../../libdapple.so.2";
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* init = library != nullptr ? dlsym(library, DAT_PROVIDER_INIT_FUNC_STR) : nullptr;
  if (init != nullptr) return reinterpret_cast<DAT_PROVIDER_INIT_FUNC>(init);
  return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED,
              "cannot load the provider: {}; unpack or install Dapple again", dlerror());
}

DAT_PROVIDER_INFO make_provider_info(std::string_view name, DAT_BOOLEAN thread_safe) {
  DAT_PROVIDER_INFO info{{}, DAT_VERSION_MAJOR, DAT_VERSION_MINOR, thread_safe};
  name.copy(info.ia_name, sizeof info.ia_name - 1);
  return info;
}

class Registry {
 public:
  /// The one instance is never destroyed, because MPI stacks make DAT calls from exit handlers.
  static Registry& get() {
    static auto* registry = new Registry;
    return *registry;
  }

  Result<const DAT_PROVIDER*> find(const char* name, DAT_BOOLEAN thread_safe) {
    const DAT_PROVIDER_INFO info = make_provider_info(name, thread_safe);
    const std::lock_guard guard{mutex_};
    if (!tables_.contains(make_key(info))) {
      auto instance_data = adapters_.find_instance_data(name, thread_safe != DAT_FALSE);
      if (!instance_data) return forward_error(instance_data);
      warn_if_key_unused(name);
      const auto init = load_provider();
      if (!init) return forward_error(init);
      (*init)(&info, add_stack_defaults(*instance_data).c_str());
    }
    const auto found = tables_.find(make_key(info));
    if (found == tables_.end()) return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
    return found->second;
  }

  [[nodiscard]] std::vector<std::string> list_names() const { return list_adapters(adapters_); }

  Result<void> add(const DAT_PROVIDER* table, const DAT_PROVIDER_INFO& info) {
    const std::lock_guard guard{mutex_};
    if (!tables_.emplace(make_key(info), table).second) {
      return fail(DAT_PROVIDER_ALREADY_REGISTERED, DAT_NO_SUBTYPE);
    }
    // Dapple's tables are on the heap, and each handle refers to its table.
    adapt_function_table(const_cast<DAT_PROVIDER&>(*table));
    return {};
  }

  Result<void> remove(const DAT_PROVIDER_INFO& info) {
    const std::lock_guard guard{mutex_};
    if (tables_.erase(make_key(info)) != 0) return {};
    return fail(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED);
  }

 private:
  using Key = std::pair<std::string, bool>;
  static Key make_key(const DAT_PROVIDER_INFO& info) {
    return {info.ia_name, info.is_thread_safe != DAT_FALSE};
  }

  Registry() {
    if (const auto settings = parse_configuration("", read_process_environment())) {
      log::configure(settings->options.log_level, "");
    }
    for (const std::string& warning : adapters_.warnings()) log::warn("{}", warning);
  }

  void warn_if_key_unused(std::string_view name) const {
    const std::string keyed_name = adapters_.find_keyed_entry_name();
    if (keyed_name.empty() || adapters_.is_dapple_name(name)) return;
    if (secure_getenv("DAPPLE_KEY_FILE") != nullptr) return;
    log::warn("\"{}\" is not a Dapple entry, so it opens without the key_file of the entry {}",
              name, keyed_name);
  }

  const Adapters adapters_ = Adapters::read();
  /// The provider calls `add` from within `find`.
  std::recursive_mutex mutex_;
  std::map<Key, const DAT_PROVIDER*> tables_;
};

/// Logs a failure, and lets no exception but a thread's cancellation into the C caller.
DAT_RETURN call_with_registry(auto body) try {
  const Result<void> result = body(Registry::get());
  if (result) return DAT_SUCCESS;
  if (!result.error().message.empty()) log::error("{}", result.error().message);
  return result.error().code;
} catch (const std::exception&) {
  return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
}

}  // namespace

DAT_RETURN find_provider(const char* name, DAT_BOOLEAN thread_safe, const DAT_PROVIDER*& table) {
  if (name == nullptr || std::strlen(name) >= DAT_NAME_MAX_LENGTH) {
    return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
  }
  return call_with_registry([&](Registry& registry) {
    return registry.find(name, thread_safe).transform([&](const DAT_PROVIDER* found) {
      table = found;
    });
  });
}

}  // namespace dapple::dat2

using namespace dapple;

#pragma GCC visibility push(default)
extern "C" {

DAT_RETURN dat_registry_add_provider(const DAT_PROVIDER* table, const DAT_PROVIDER_INFO* info) {
  if (table == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
  if (info == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  return dat2::call_with_registry(
      [&](dat2::Registry& registry) { return registry.add(table, *info); });
}

DAT_RETURN dat_registry_remove_provider(const DAT_PROVIDER*, const DAT_PROVIDER_INFO* info) {
  if (info == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  return dat2::call_with_registry([&](dat2::Registry& registry) { return registry.remove(*info); });
}

DAT_RETURN dat_registry_list_providers(DAT_COUNT capacity, DAT_COUNT* count,
                                       DAT_PROVIDER_INFO** list) {
  if (count == nullptr) return dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
  return dat2::call_with_registry([&](const dat2::Registry& registry) -> Result<void> {
    const std::vector<std::string> names = registry.list_names();
    dat2::on_adapters_listed();
    // As in OFA's library, a capacity of 0 is an error that returns the number of entries.
    *count = static_cast<DAT_COUNT>(names.size());
    if (capacity == 0) return fail(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);
    if (list == nullptr) return fail(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
    *count = std::clamp(capacity, 0, *count);
    for (DAT_COUNT i = 0; i < *count; ++i) {
      if (list[i] == nullptr) return fail(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3);
      *list[i] = dat2::make_provider_info(names[i], DAT_FALSE);
    }
    return {};
  });
}
}
#pragma GCC visibility pop
