#include "tools/top/screen.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "tools/top/tables.h"

// The macros of ncurses, such as `move` and `erase`, would replace the standard library's names.
#define NCURSES_NOMACROS
#include <curses.h>

namespace dapple::top {
namespace {

enum ColorPair : short { error_color = 1, warning_color };

attr_t get_attributes(ProcessState state) {
  if (state <= ProcessState::blocking) return A_BOLD | COLOR_PAIR(error_color);
  return state <= ProcessState::straggler ? COLOR_PAIR(warning_color) : A_NORMAL;
}

/// Writes lines from the top down, and clips them to the terminal.
class Page {
 public:
  [[nodiscard]] int get_free_row_count() const { return std::max(LINES - row_, 0); }
  void skip_row() { ++row_; }

  void add(std::string text, attr_t attributes = A_NORMAL) {
    if (get_free_row_count() == 0) return;
    // The width of other characters depends on the locale, and this library counts bytes.
    std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
    text.resize(COLS, ' ');
    attrset(attributes);
    mvaddnstr(row_++, 0, text.c_str(), COLS);
  }

  /// Breaks a long sentence at its spaces, and indents its later lines.
  void add_wrapped(std::string_view text, attr_t attributes) {
    const size_t width = std::max(COLS - 2, 1);
    for (const char* prefix = "! "; !text.empty(); prefix = "  ") {
      const size_t end =
          text.size() <= width ? text.size() : std::min(text.rfind(' ', width), width);
      add(prefix + std::string{text.substr(0, end)}, attributes);
      text.remove_prefix(std::min(end + 1, text.size()));
    }
  }

 private:
  int row_ = 0;
};

void draw_findings(Page& page, const std::vector<Diagnosis>& findings) {
  if (findings.empty()) page.add("Nothing is stalled.");
  const int reserved_row_count = LINES * 3 / 5;
  for (size_t i = 0; i < findings.size(); ++i) {
    if (i > 0 && page.get_free_row_count() <= reserved_row_count) {
      return page.add(
          std::format("  and {} more; dapple-top --once lists all", findings.size() - i));
    }
    const bool is_certain = findings[i].kind < Diagnosis::Type::loss;
    page.add_wrapped(findings[i].text + '.',
                     get_attributes(is_certain ? ProcessState::stopped : ProcessState::lossy));
  }
}

void draw_processes(Page& page, const Analysis& analysis, size_t selected) {
  const std::vector<std::string> lines = format_process_table(analysis);
  page.add(lines.front(), A_REVERSE);
  const size_t rows = std::max(page.get_free_row_count() * 3 / 5, 1);
  const size_t first = selected < rows ? 0 : selected + 1 - rows;
  for (size_t i = first; i < std::min(first + rows, analysis.processes.size()); ++i) {
    std::string line = lines[i + 1];
    if (i == selected) line.front() = '>';
    page.add(line, get_attributes(analysis.processes[i].state));
  }
}

void draw_peers(Page& page, const ProcessView& process) {
  if (process.peers.empty()) return;
  page.add(std::format("Peers of pid {}", process.process.pid), A_BOLD);
  attr_t attributes = A_REVERSE;
  for (const std::string& line : format_peer_table(process))
    page.add(line, std::exchange(attributes, A_NORMAL));
}

}  // namespace

std::unique_ptr<Screen> Screen::open() {
  // A statically linked ncurses searches only the terminfo directories of its build host.
  setenv("TERMINFO_DIRS", "/etc/terminfo:/lib/terminfo:/usr/share/terminfo:", 0);
  if (newterm(nullptr, stdout, stdin) == nullptr) return nullptr;
  std::unique_ptr<Screen> screen{new Screen};
  if (tigetstr(const_cast<char*>("cup")) == nullptr) return nullptr;
  cbreak();
  noecho();
  keypad(stdscr, true);
  curs_set(0);
  if (start_color() == OK && use_default_colors() == OK) {
    init_pair(error_color, COLOR_RED, -1);
    init_pair(warning_color, COLOR_YELLOW, -1);
  }
  return screen;
}

Screen::~Screen() { endwin(); }

Screen::NextStep Screen::show(const Analysis& analysis, Time deadline) {
  const auto& all = analysis.processes;
  for (;;) {
    const auto found =
        std::ranges::find(all, selected_pid_, [](const auto& view) { return view.process.pid; });
    const ptrdiff_t selected = found == all.end() ? 0 : found - all.begin();
    draw(analysis, selected);
    const auto select = [&](ptrdiff_t index) {
      if (all.empty()) return;
      selected_pid_ = all[std::clamp<ptrdiff_t>(index, 0, std::ssize(all) - 1)].process.pid;
    };

    timeout(static_cast<int>(std::max(deadline - Clock::now(), Duration{}) / 1ms));
    const int key = getch();
    if (key == 'q' || key == 'Q' || isatty(STDIN_FILENO) == 0) return NextStep::quit;
    if (key == KEY_UP || key == 'k') select(selected - 1);
    if (key == KEY_DOWN || key == 'j') select(selected + 1);
    if (key == KEY_PPAGE) select(selected - LINES / 2);
    if (key == KEY_NPAGE) select(selected + LINES / 2);
    if (key == KEY_HOME) selected_pid_ = 0;
    if (key == ERR && Clock::now() + 1ms >= deadline) return NextStep::refresh;
  }
}

void Screen::draw(const Analysis& analysis, size_t selected) {
  erase();
  Page page;
  const size_t count = analysis.processes.size();
  page.add(std::format("dapple-top on {}: {} process{}    Up/Down: select   q: quit",
                       live::get_host_name(), count, count == 1 ? "" : "es"),
           A_BOLD);
  page.skip_row();
  if (count == 0) {
    page.add("None of your processes on this host has a Dapple IA open.");
  } else {
    draw_findings(page, analysis.findings);
    page.skip_row();
    draw_processes(page, analysis, selected);
    page.skip_row();
    draw_peers(page, analysis.processes[selected]);
  }
  refresh();
}

}  // namespace dapple::top
