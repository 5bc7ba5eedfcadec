#include "tools/info/binary.h"

#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "base/strings.h"
#include "dat_compat/registry/stacks.h"
#include "tools/info/dependencies.h"

namespace dapple::info {
namespace {

namespace fs = std::filesystem;

struct BinaryClassification {
  std::optional<bool> is_reachable;  ///< Empty if the file does not show it.
  std::string reason;
  Cell mpi{};
  Cell dat_version{};
};

fs::path find_program(const std::string& name) {
  std::error_code error;
  const char* search_path = std::getenv("PATH");
  if (name.contains('/') || fs::exists(name, error) || search_path == nullptr) return name;
  for (const std::string_view directory : split_words(search_path, ":")) {
    const fs::path candidate = fs::path{directory} / name;
    if (fs::is_regular_file(candidate, error)) return candidate;
  }
  return name;
}

const ElfObject* find_object_with(const Dependencies& dependencies, std::string_view text) {
  const auto found = std::ranges::find_if(
      dependencies.objects, [&](const ElfObject& object) { return object.file.contains(text); });
  return found != dependencies.objects.end() ? &*found : nullptr;
}

/// Null if there is none. The signatures also occur in programs that only mention a stack.
const Stack* identify_stack(const Dependencies& dependencies) {
  if (find_object_with(dependencies, "MPI_Init") == nullptr) return nullptr;
  for (const Stack* stack : all_stacks) {
    for (const std::string_view signature : stack->signatures) {
      if (!signature.empty() && find_object_with(dependencies, signature) != nullptr) return stack;
    }
  }
  return nullptr;
}

/// Open MPI loads its transports from the directory "openmpi" beside its library.
void add_open_mpi_transport(Dependencies& dependencies) {
  for (const ElfObject& object : dependencies.objects) {
    if (!object.path.filename().string().starts_with("libmpi.so")) continue;
    std::error_code error;
    const fs::path path =
        fs::canonical(object.path, error).parent_path() / "openmpi" / "mca_btl_udapl.so";
    if (!fs::exists(path, error)) return;
    const MappedFile file{path};
    const Dependencies transport = find_dependencies({path, file, parse_elf_headers(file.bytes())});
    dependencies.links_dat1 |= transport.links_dat1;
    dependencies.links_dat2 |= transport.links_dat2;
    return;
  }
}

/// Why the loader would ignore LD_PRELOAD. Empty if it would not.
std::string find_privilege(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  if ((status.st_mode & S_ISUID) != 0) return "is set-user-ID";
  if ((status.st_mode & S_ISGID) != 0 && (status.st_mode & S_IXGRP) != 0) return "is set-group-ID";
  return getxattr(path.c_str(), "security.capability", nullptr, 0) > 0 ? "has file capabilities"
                                                                       : "";
}

BinaryClassification classify_dat_use(const Dependencies& dependencies, const Stack* stack) {
  const bool is_linked = dependencies.links_dat1 || dependencies.links_dat2;
  // A DAT library reads this variable, and has the names of the return codes.
  const auto has_static_dat = [](const ElfObject& object) {
    return object.file.contains("DAT_OVERRIDE") && object.file.contains("DAT_PROVIDER_IN_USE");
  };
  const auto static_user = std::ranges::find_if(dependencies.objects, has_static_dat);
  if (!is_linked && static_user != dependencies.objects.end()) {
    const bool is_dat2 = static_user->file.contains("DAT_INVALID_HANDLE_CSP");
    return {false,
            std::format("DAT is linked statically into {}, so it cannot be replaced; register "
                        "Dapple with dapple-register",
                        static_user->path.string()),
            {},
            is_dat2 ? "2.0" : "1.2"};
  }
  const bool can_load = !is_linked && find_object_with(dependencies, "dat_ia_open") != nullptr;
  const bool uses_dat1 = dependencies.links_dat1 ||
                         (can_load && find_object_with(dependencies, "libdat.so") != nullptr);
  const bool uses_dat2 = dependencies.links_dat2 ||
                         (can_load && find_object_with(dependencies, "libdat2.so") != nullptr);
  if (is_linked || can_load) {
    return {true,
            is_linked ? "it is linked with a shared DAT library" : "it loads DAT with dlopen",
            {},
            uses_dat1 == uses_dat2 ? "2.0 or 1.2"
            : uses_dat2            ? "2.0"
                                   : "1.2"};
  }
  if (!dependencies.missing_libraries.empty()) {
    return {{},
            std::format("{} cannot be found; set LD_LIBRARY_PATH as for a run",
                        join(dependencies.missing_libraries, ", "))};
  }
  if (stack != nullptr) return {false, std::format("its {} has no uDAPL transport", stack->name)};
  if (find_object_with(dependencies, "MPI_Init") != nullptr) {
    return {false, "its MPI has no uDAPL transport", "other"};
  }
  return {false,
          "neither it nor its libraries use DAT or MPI; if it starts another program or loads a "
          "plugin, examine that file"};
}

BinaryClassification classify_binary(const fs::path& path) {
  const MappedFile file{path};
  if (file.bytes().starts_with("#!")) {
    const std::string_view line = file.bytes().substr(2, 200);
    return {{},
            std::format("it is a script for {}; dapple-run reaches the programs that a script "
                        "starts, so examine those",
                        trim_whitespace(line.substr(0, line.find('\n'))))};
  }
  if (!is_elf(file.bytes())) {
    return {{}, "it is not an ELF program; if it is a script, examine the programs that it starts"};
  }
  const ElfHeaders headers = parse_elf_headers(file.bytes());
  if (!headers.is_64_bit) return {false, "it is a 32-bit program, and Dapple is 64-bit only"};
  if (!headers.is_native) return {false, "it is built for another processor than this host's"};
  if (!headers.is_loadable) return {false, "it is an object or core file, and not a program"};

  Dependencies dependencies = find_dependencies({path, file, headers});
  const Stack* stack = identify_stack(dependencies);
  if (stack == &open_mpi_stack) add_open_mpi_transport(dependencies);
  BinaryClassification classification = classify_dat_use(dependencies, stack);
  if (stack != nullptr) classification.mpi = std::string{stack->name};
  if (classification.is_reachable == false) return classification;

  std::string blocking_reason;
  if (const std::string privilege = find_privilege(path); !privilege.empty()) {
    blocking_reason = std::format("it {}, so the loader ignores dapple-run's variables", privilege);
  } else if (headers.interpreter.empty() && headers.needed_libraries.empty()) {
    blocking_reason = "it is linked statically, so nothing can be preloaded";
  } else if (headers.interpreter.contains("ld-musl")) {
    blocking_reason = "it uses musl, and Dapple needs glibc";
  }
  return blocking_reason.empty() ? classification
                                 : BinaryClassification{false, blocking_reason, classification.mpi,
                                                        classification.dat_version};
}

}  // namespace

Findings inspect_binary(const std::string& name) {
  const std::string path = find_program(name);
  BinaryClassification classification;
  try {
    classification = classify_binary(path);
  } catch (const std::runtime_error& error) {
    tool::fail("cannot read \"{}\": {}", path, error.what());
  }
  std::string failure;
  if (classification.is_reachable == false) failure = "dapple-run cannot reach " + path;
  if (!classification.is_reachable.has_value())
    failure = "cannot tell whether dapple-run reaches " + path;
  return {{make_record("binary", "Program",
                       {{"path", path},
                        {"mpi", classification.mpi},
                        {"dat_version", classification.dat_version},
                        {"reachable",
                         classification.is_reachable ? Cell{*classification.is_reachable} : Cell{}},
                        {"reason", classification.reason}})},
          failure};
}

}  // namespace dapple::info
