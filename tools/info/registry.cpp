#include "tools/info/registry.h"

#include <format>

#include "tools/info/dat_library.h"
#include "tools/info/report.h"

namespace dapple::info {

std::vector<RegistryLine> read_registry(const std::string& path) {
  const auto text = read_registry_text(path);
  if (!text) {
    tool::fail("{}; set DAT_OVERRIDE, or create it with dapple-register", text.error().message);
  }
  return parse_registry(*text);
}

RegistryLine make_own_libdat_entry(const Adapters& adapters, const std::string& name) {
  const auto instance_data = adapters.find_instance_data(name, /*thread_safe=*/false);
  if (!instance_data) tool::fail("{}", instance_data.error().message);
  RegistryLine line;
  line.name = name;
  line.major = DAT_VERSION_MAJOR;
  line.library = "libdapple.so.2";
  line.instance_data = *instance_data;
  return line;
}

RegistryLine find_dapple_entry(const std::string& path, const std::string& name) {
  if (uses_own_libdat()) {
    const Adapters adapters = Adapters::read();
    return make_own_libdat_entry(adapters, name.empty() ? adapters.get_first_name() : name);
  }
  for (const RegistryLine& line : read_registry(path)) {
    if (line.is_registered() && line.loads_dapple() && (name.empty() || line.name == name))
      return line;
  }
  tool::fail("{} has no Dapple entry{}; run dapple-info --check", path,
             name.empty() ? "" : std::format(" named \"{}\"", name));
}

}  // namespace dapple::info
