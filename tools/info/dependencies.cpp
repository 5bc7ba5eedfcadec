#include "tools/info/dependencies.h"

#include <boost/algorithm/string/replace.hpp>
#include <cstdlib>
#include <optional>
#include <set>

#include "base/strings.h"

namespace dapple::info {
namespace {

namespace fs = std::filesystem;

/// Replaces $ORIGIN in an RPATH or RUNPATH of `object`.
std::string expand_origin(std::string search_path, const ElfObject& object) {
  std::error_code error;
  const std::string origin = fs::canonical(object.path, error).parent_path();
  boost::replace_all(search_path, "${ORIGIN}", origin);
  boost::replace_all(search_path, "$ORIGIN", origin);
  return search_path;
}

/// The paths in the loader's cache, which stores them as C strings, followed by its default paths.
std::vector<std::string> find_system_paths(const std::string& name) {
  std::vector<std::string> paths;
  try {
    const MappedFile cache{"/etc/ld.so.cache"};
    for (const std::string_view path : split_words(cache.bytes(), {"\0", 1})) {
      if (path.starts_with('/') && path.ends_with('/' + name)) paths.emplace_back(path);
    }
  } catch (const std::runtime_error&) {
    paths.clear();  // The loader also works without a cache.
  }
  for (const char* directory : {"/lib64/", "/usr/lib64/", "/lib/", "/usr/lib/"}) {
    paths.push_back(directory + name);
  }
  return paths;
}

std::optional<ElfObject> find_library(const std::string& name, const std::string& search_path) {
  std::vector<std::string> paths{name};
  if (!name.contains('/')) {
    paths.clear();
    for (const std::string_view directory : split_words(search_path, ":")) {
      paths.push_back(fs::path{directory} / name);
    }
    paths.append_range(find_system_paths(name));
  }
  for (const std::string& path : paths) {
    try {
      const MappedFile file{path};
      if (!is_elf(file.bytes())) continue;
      ElfHeaders headers = parse_elf_headers(file.bytes());
      if (headers.is_native) return ElfObject{path, file, std::move(headers)};
    } catch (const std::runtime_error&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace

Dependencies find_dependencies(ElfObject program) {
  const char* variable = std::getenv("LD_LIBRARY_PATH");
  const std::string library_path = variable != nullptr ? variable : "";
  Dependencies result;
  result.objects.push_back(std::move(program));
  // For each object, the RPATHs of the chain of objects that loaded it.
  std::vector<std::string> inherited_rpaths{""};
  std::set<std::string> visited_names;
  for (size_t index = 0; index < result.objects.size(); ++index) {
    const ElfObject object = result.objects[index];
    const std::string rpath =
        expand_origin(object.headers.rpath, object) + ':' + inherited_rpaths[index];
    const std::string search_path =
        object.headers.runpath.empty()
            ? std::format("{}:{}", rpath, library_path)
            : std::format("{}:{}", library_path, expand_origin(object.headers.runpath, object));
    for (const std::string& name : object.headers.needed_libraries) {
      if (!visited_names.insert(name).second) continue;
      if (name == "libdat.so.1") {
        result.links_dat1 = true;
      } else if (name == "libdat2.so.2") {
        result.links_dat2 = true;
      } else if (auto library = find_library(name, search_path)) {
        result.objects.push_back(std::move(*library));
        inherited_rpaths.push_back(rpath);
      } else {
        result.missing_libraries.push_back(name);
      }
    }
  }
  return result;
}

}  // namespace dapple::info
