// Reads dat.conf as the system's libdat2 does, and says why it would skip a line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace dapple {

inline constexpr const char* system_registry_path = "/etc/dat.conf";
inline constexpr size_t field_count = 8;
inline constexpr std::string_view line_syntax =
    R"(NAME u2.0 nonthreadsafe default LIBRARY dapple.1.0 "INSTANCE DATA" "")";

/// Empty if a quote is left open. As in libdat2, a quote ends even a field that began without one,
/// and `#` begins a comment only where a field would begin.
std::optional<std::vector<std::string>> split_fields(std::string_view line);

bool is_dapple_library(std::string_view path);

struct RegistryLine {
  int64_t number{};
  std::string text;
  std::string name;
  std::string parse_error;  ///< Cause and remedy. If it is set, the fields below are not.

  bool user_level{};
  uint32_t major{};
  uint32_t minor{};
  bool thread_safe{};
  bool is_default{};
  std::string library;
  std::string instance_data;
  std::string platform_data;

  /// Whether libdat2 keeps it.
  [[nodiscard]] bool is_registered() const {
    return parse_error.empty() && user_level && is_default;
  }
  /// Whether a program's plain `dat_ia_open` can match the line.
  [[nodiscard]] bool is_reachable() const { return serves_dat2() && !thread_safe; }
  /// Whether a DAT 2.0 program that requests the line's thread safety can match it.
  [[nodiscard]] bool serves_dat2() const { return is_registered() && major == 2 && minor == 0; }
  [[nodiscard]] bool loads_dapple() const { return is_dapple_library(library); }
};

/// Every line but blank ones and comments.
std::vector<RegistryLine> parse_registry(std::string_view text);

/// Fails with the cause if the file cannot be read, or is over 1 MiB.
Result<std::string> read_registry_text(const std::string& path);

/// $DAT_OVERRIDE after `expand_path`. A blank variable counts as unset.
std::optional<std::string> get_registry_override();

/// That path, else /etc/dat.conf, or Red Hat's /etc/rdma/dat.conf where only that exists.
std::string get_registry_path();

}  // namespace dapple
