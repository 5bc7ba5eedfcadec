// Locates the installation that a tool belongs to, which may have been moved since it was built.
#pragma once

#include <sys/auxv.h>

#include <cstdlib>
#include <filesystem>

namespace dapple {

/// Makes `path` absolute without resolving symbolic links, as a shell does with $PWD. A link may be
/// the only path that is valid on every host.
inline std::filesystem::path make_absolute_path(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  if (path.is_absolute()) return path;
  std::error_code error;
  const char* variable = std::getenv("PWD");
  const bool is_valid =
      variable != nullptr && *variable == '/' && fs::equivalent(variable, ".", error);
  const fs::path absolute = (is_valid ? fs::path{variable} : fs::current_path()) / path;
  // Removing ".." gives another file if it follows a link.
  const fs::path normal = absolute.lexically_normal();
  return !path.string().contains("..") || fs::equivalent(normal, absolute, error) ? normal
                                                                                  : absolute;
}

/// An installation directory, such as DAPPLE_LIBDIR, for the installation that has `program`. The
/// build defines those macros; see INSTALLATION_CPPFLAGS.
inline std::filesystem::path relocate_directory(const std::filesystem::path& program,
                                                const std::filesystem::path& configured) {
  return (program.parent_path() / configured.lexically_relative(DAPPLE_BINDIR)).lexically_normal();
}

/// This program's path as the user typed it. A link is resolved only where the libraries would not
/// be found otherwise, as for a link to the program alone. It needs no /proc, but the working
/// directory must not have changed. Throws if the file no longer exists.
inline std::filesystem::path get_program_path() {
  namespace fs = std::filesystem;
  fs::path path = make_absolute_path(reinterpret_cast<const char*>(getauxval(AT_EXECFN)));
  fs::path canonical = fs::canonical(path);
  const fs::path libraries = relocate_directory(canonical, DAPPLE_LIBDIR);
  constexpr int max_link_count = 40;
  for (int i = 0; i < max_link_count; ++i) {
    std::error_code error;
    if (fs::equivalent(relocate_directory(path, DAPPLE_LIBDIR), libraries, error)) return path;
    if (!fs::is_symlink(path)) break;
    path = (path.parent_path() / fs::read_symlink(path)).lexically_normal();
  }
  return canonical;
}

/// The directory of libdapple.so.2.
inline std::filesystem::path get_library_directory() {
  return relocate_directory(get_program_path(), DAPPLE_LIBDIR);
}

}  // namespace dapple
