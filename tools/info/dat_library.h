// libdat2, loaded on demand. It parses the registry as it loads, prints its errors on stdout,
// and can crash on a damaged file, so the tool that examines such files cannot be linked with it.
#pragma once

#include <string>

#include "base/dat.h"
#include "tools/info/registry.h"

namespace dapple::info {

/// A loaded libdat2. A process may make only one, since libdat2 reads its registry only once.
/// The constructors and `symbol` throw on failure.
class DatLibrary {
 public:
  explicit DatLibrary(const std::string& registry_path);
  /// Loads it with a registry of just this line. A line without text leaves the registry as it is.
  explicit DatLibrary(const RegistryLine& line);

  DAT_RETURN open(const RegistryLine& line, DAT_IA_HANDLE& ia) const;
  [[nodiscard]] std::string format_code(DAT_RETURN code) const;
  [[nodiscard]] void* symbol(const char* name) const;

 private:
  void* handle_;
};

/// The function `name` of a DatLibrary, with its declared type.
#define DAT_FUNCTION(library, name) reinterpret_cast<decltype(&(name))>((library).symbol(#name))

/// Whether programs here get Dapple's own libdat2, which opens every name and needs no registry.
bool uses_own_libdat();

/// Returns the descriptor of a new file with no name, which is gone when the process ends.
int create_anonymous_file();

}  // namespace dapple::info
