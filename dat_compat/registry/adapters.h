// What each adapter name means to Dapple's own libdat2.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "dat_compat/registry/lines.h"

namespace dapple {

struct StandardEntry {
  std::string_view name;
  std::string_view instance_data;
};

/// The entries that dapple-register writes, and that Dapple's libdat2 knows without a dat.conf.
inline constexpr std::array standard_entries{
    StandardEntry{"dapple", "auto"},
    StandardEntry{"dapple-lo", "lo 0"},
    StandardEntry{"dapple-rud", "auto 0 mode=rud"},
    StandardEntry{"dapple-inet", "auto 0 addr=inet"},
};

/// Opens the first Dapple entry in the registry of the process that uses it, or else "dapple".
inline constexpr std::string_view default_adapter_alias = "dapple-default";

/// Appends KEY=VALUE, unless `instance_data` already sets that option.
std::string add_default_option(std::string_view instance_data, std::string_view key,
                               std::string_view value);

/// A dat.conf, parsed more leniently than by the system's libdat2: line endings, letter case,
/// pasted whitespace and quotes, and the fields for versions and thread safety do not matter.
///
/// An entry may have a job key. So wherever the entry that the user intended may have been missed,
/// the lookup fails and does not fall back to a default.
class Adapters {
 public:
  /// `path` names the file in messages.
  Adapters(std::string_view text, std::string path);

  /// Reads `get_registry_path()`. Every lookup fails if the file is unreadable, or if DAT_OVERRIDE
  /// names it and it is missing or has no entry.
  static Adapters read();

  /// The instance data for `name`. It comes from the first of: Dapple's entry of that name, the
  /// standard entry, the device in another provider's entry, and the device in the name itself.
  [[nodiscard]] Result<std::string> find_instance_data(std::string_view name,
                                                       bool thread_safe) const;

  /// The names of Dapple's entries, each once, in file order. It includes malformed entries.
  [[nodiscard]] std::vector<std::string> get_entry_names() const;

  /// The first of those, or the standard name if there is none.
  [[nodiscard]] std::string get_first_name() const;

  /// The names of other providers' entries, in file order.
  [[nodiscard]] std::vector<std::string> get_foreign_entry_names() const;

  /// The name of the first Dapple entry that sets key_file. Empty if there is none.
  [[nodiscard]] std::string find_keyed_entry_name() const;

  /// Whether `name` is a standard name or that of a Dapple entry.
  [[nodiscard]] bool is_dapple_name(std::string_view name) const;

  /// The parse errors in lines that are probably Dapple's, each with its remedy.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void add_line(int64_t number, std::string_view text);
  [[nodiscard]] std::string normalize_name(std::string_view name) const;
  /// Null if no line has that name.
  [[nodiscard]] const RegistryLine* find_line(std::string_view name, bool thread_safe) const;
  [[nodiscard]] Result<void> reject_misspelt_name(std::string_view name) const;

  std::string path_;
  std::string read_error_;
  std::vector<RegistryLine> lines_;
  std::vector<std::string> warnings_;
};

}  // namespace dapple
