#pragma once

#include <string>
#include <string_view>

#include "base/format.h"

namespace dapple::log {

enum class Level { off, error, warn, info, debug };

bool enabled(Level level) noexcept;

/// Writes one line, prefixed with host, process id and rank. Safe from any thread, limited in rate,
/// and never a cancellation point. Errors and warnings get 80 lines at once and then one a second;
/// the other levels get 10,000 and then 1,000 a second.
void write(Level level, std::string_view text, std::format_args args) noexcept;

/// The type of `log::error` and the other levels, which format their line only if their level is
/// enabled.
template <Level level>
struct Writer {
  template <class... Args>
  void operator()(std::format_string<Args...> text, Args&&... args) const noexcept {
    if (enabled(level)) write(level, text.get(), std::make_format_args(args...));
  }
};

inline constexpr Writer<Level::error> error;
inline constexpr Writer<Level::warn> warn;
inline constexpr Writer<Level::info> info;
inline constexpr Writer<Level::debug> debug;

/// Warns unless this process has already given the same warning.
void warn_once(std::string_view line) noexcept;

/// Writes a line that the user has requested, whatever the level and with no limit on the rate.
void write_unfiltered(std::string_view line) noexcept;

/// Sets level and destination for the whole process. An empty path means stderr; any other
/// has ".HOST.PID" added, so that each process has its own file.
void configure(Level level, std::string_view path) noexcept;

/// Escapes control characters as \xNN, so that `text` cannot forge a line or control a terminal.
std::string escape_control_characters(std::string_view text);

}  // namespace dapple::log
