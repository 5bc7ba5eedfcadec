// The live display. Only this file pair uses ncurses.
#pragma once

#include <memory>

#include "tools/top/analysis.h"

namespace dapple::top {

/// Owns the terminal for its lifetime.
class Screen {
 public:
  enum class NextStep { refresh, quit };

  /// Null if the terminal's type is unknown, or it cannot move its cursor.
  static std::unique_ptr<Screen> open();
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  /// Shows the analysis, and handles key presses until the deadline.
  NextStep show(const Analysis& analysis, Time deadline);

 private:
  Screen() = default;
  static void draw(const Analysis& analysis, size_t selected);

  pid_t selected_pid_ = 0;  ///< Until the user picks a process, the first one is selected.
};

}  // namespace dapple::top
