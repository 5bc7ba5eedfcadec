#include <filesystem>
#include <iostream>

#include "dat_compat/registry/lines.h"
#include "tools/register/entries.h"
#include "tools/register/rewrite.h"
#include "tools/run/installation.h"
#include "tools/support/command_line.h"
#include "tools/support/failure.h"

namespace {

namespace tool = dapple::tool;
using namespace dapple::registration;

void check_library(const std::string& library) {
  const std::filesystem::path path{library};
  if (!dapple::is_dapple_library(library) || library.contains('\n') ||
      (path.has_parent_path() && path.is_relative())) {
    tool::fail<tool::UsageError>(
        "--library takes libdapple.so.2, or an absolute path to it on one line");
  }
}

void update_registry(const std::string& file, const std::string& library, bool remove) {
  std::string rest;
  const bool changed = rewrite_file(file, [&](const std::string& registry) {
    rest = remove_standard_entries(registry);
    return remove ? rest : format_missing_entries(rest, library) + rest;
  });
  const char* change = remove ? "removed Dapple's entries" : "added Dapple's entries at the top";
  std::cout << file << ": " << (changed ? change : "nothing to change") << '\n';
  for (const std::string& name : get_dapple_entry_names(rest)) {
    std::cout << file << ": kept your own entry " << name << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::string file = dapple::get_registry_path();
  std::string library = dapple::get_library_directory() / "libdapple.so.2";
  bool remove = false;

  tool::CommandLine line{
      "[--remove] [--library PATH] [FILE]\n"
      "Adds Dapple's entries at the top of a DAT registry, and keeps the rest of it as it is.\n"
      "FILE is $DAT_OVERRIDE if that is set, else /etc/dat.conf.",
      "help,h"};
  line.add_flag("remove", remove, "remove the entries");
  line.add_text("library", "PATH", library,
                "the provider that the entries load (this installation's)");
  line.add_text("file", "FILE", file, "the same as FILE");
  line.add_positional("file");
  return line.run(argc, argv, [&] {
    check_library(library);
    try {
      update_registry(file, library, remove);
    } catch (const std::exception& error) {
      tool::fail("{}: {}", file, error.what());
    }
  });
}
