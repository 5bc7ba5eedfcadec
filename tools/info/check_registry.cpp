#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <format>
#include <print>
#include <set>
#include <tuple>

#include "base/strings.h"
#include "device/choice.h"
#include "tools/info/check.h"
#include "tools/info/child.h"
#include "tools/info/dat_library.h"

namespace dapple::info {
namespace {

/// Open MPI tries the first 8 entries, and HP-MPI the first 10.
constexpr int max_mpi_entry_count = 8;

enum TrialStatus { opened = 0, not_loaded = 2, not_opened = 3, udp_dropped = 4 };

/// Runs in a child. Its last line of output says what opened, or gives the cause or the DAT code.
int try_entry(const RegistryLine& line) {
  setenv("DAPPLE_LOG", "warn", 1);
  setenv("DAPPLE_LOG_FILE", "stderr", 1);
  setenv("DAPPLE_COUNTERS", "off", 1);
  const DatLibrary dat{line};
  const auto finish_trial = [](TrialStatus status, const std::string& text) {
    std::println("\n{}", text);
    return status;
  };
  // The system's libdat2 would report every failure to load as an unknown name.
  if (!line.text.empty()) {
    void* provider = dlopen(line.library.c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (provider == nullptr) return finish_trial(not_loaded, dlerror());
    if (dlsym(provider, "dat_provider_init") == nullptr) {
      return finish_trial(not_opened, line.library + " is not a DAT provider; name libdapple.so.2");
    }
  }
  DAT_IA_HANDLE ia = nullptr;
  if (const DAT_RETURN code = dat.open(line, ia))
    return finish_trial(not_opened, dat.format_code(code));
  DAT_FUNCTION(dat, dat_ia_close)(ia, DAT_CLOSE_ABRUPT_FLAG);
  if (!line.loads_dapple()) return finish_trial(opened, "opens");

  log::configure(log::Level::off, "");  // The provider has given the warnings already.
  const auto options = read_options(line.instance_data);
  const auto port = options ? open_port(*options) : forward_error(options);
  if (!port) return finish_trial(opened, "opens");
  const std::string text = "opens on " + describe_port(*port) + describe_rails(*port);
  if (port->fabric != Fabric::udp || options->link == LinkChoice::tcp ||
      !drops_own_udp(*port, *options))
    return finish_trial(opened, text);
  return finish_trial(
      udp_dropped,
      text +
          ", but a firewall drops UDP to that address, so ranks use TCP, which is slower; open a "
          "range of ports for UDP and TCP and give it as `ports`, or set link=tcp");
}

/// The text of the log's lines at one level.
std::vector<std::string> get_log_messages(const ChildResult& outcome, std::string_view level) {
  const std::string label = std::format("] {}: ", level);
  std::vector<std::string> messages;
  for (const std::string& line : outcome.output) {
    const size_t index = line.find(label);
    if (line.starts_with("dapple[") && index != std::string::npos) {
      messages.push_back(line.substr(index + label.size()));
    }
  }
  return messages;
}

std::string describe_trial_failure(const RegistryLine& line, const ChildResult& outcome) {
  if (!outcome.termination_cause.empty())
    return std::format("opening it {}; remove the line", outcome.termination_cause);
  std::string last = outcome.output.empty() ? "it ended the process" : outcome.output.back();
  if (outcome.status == not_loaded) {
    return std::format(
        "cannot load its library: {}; install it and run ldconfig, or give its "
        "full path",
        last);
  }
  if (const auto errors = get_log_messages(outcome, "error"); !errors.empty()) {
    return std::format("{} ({})", errors.back(), last);
  }
  if (line.loads_dapple() || !last.starts_with("DAT_")) return last;
  return std::format("another provider's entry for \"{}\" does not open ({}); remove it if unused",
                     line.instance_data, last);
}

/// Why a program that opens this line by name would not get it. Empty if it would.
std::string describe_unreachable_line(const RegistryLine& line) {
  if (!line.is_default) return "libdat2 drops nondefault lines; write default";
  const bool for_dat1 = line.user_level && line.major == 1 && line.minor == 2;
  if (for_dat1 && line.loads_dapple()) return {};  // libdat.so.1 opens it.
  if (!line.user_level || line.major != 2 || line.minor != 0) {
    return "dat_ia_open matches only u2.0 lines; write u2.0";
  }
  if (line.thread_safe) {
    return "dat_ia_open matches only nonthreadsafe lines; write nonthreadsafe (Dapple is "
           "thread-safe either way)";
  }
  if (line.name.starts_with("\xef\xbb\xbf")) {
    return "a byte-order mark has become part of its name; save the file without one";
  }
  if (trim_whitespace(line.name) != line.name || line.name.contains("\xc2\xa0")) {
    return "its name has whitespace that a program would have to pass too; remove it";
  }
  return {};
}

/// Dapple's own libdat2 reports every line of Dapple's that it skips, so only the opens remain to
/// be tried.
std::vector<Finding> check_own_libdat(const std::string& entry, unsigned seconds) {
  const Adapters adapters = Adapters::read();
  std::vector<Finding> findings;
  for (const std::string& warning : adapters.warnings()) {
    findings.push_back({Severity::error, {}, "registry", warning});
  }
  std::set<std::string> warned{adapters.warnings().begin(), adapters.warnings().end()};
  std::vector<std::string> names = entry.empty() ? adapters.get_entry_names() : std::vector{entry};
  if (names.empty()) names = {"dapple", "dapple-lo"};
  for (const std::string& name : names) {
    if (const auto found = adapters.find_instance_data(name, /*thread_safe=*/false); !found) {
      findings.push_back({Severity::error, {}, name, found.error().message});
      continue;
    }
    const RegistryLine line = make_own_libdat_entry(adapters, name);
    const ChildResult outcome = run_in_child(seconds, [&] { return try_entry(line); });
    const bool opens =
        (outcome.status == opened || outcome.status == udp_dropped) && !outcome.output.empty();
    const Severity open_severity = outcome.status == opened ? Severity::ok : Severity::warning;
    findings.push_back({opens ? open_severity : Severity::error,
                        {},
                        name,
                        opens ? outcome.output.back() : describe_trial_failure(line, outcome)});
    for (const std::string& warning : get_log_messages(outcome, "warning")) {
      if (warned.insert(warning).second) findings.push_back({Severity::warning, {}, name, warning});
    }
  }
  return findings;
}

class RegistryCheck {
 public:
  RegistryCheck(std::string path, std::string entry, unsigned seconds)
      : path_{std::move(path)}, entry_{std::move(entry)}, seconds_{seconds} {}

  std::vector<Finding> run() {
    try {
      lines_ = read_registry(path_);
    } catch (const std::runtime_error& error) {
      return {{Severity::error, {}, "registry", error.what()}};
    }
    int position = 0;
    for (const RegistryLine& line : lines_) {
      position += line.is_registered() ? 1 : 0;
      if (entry_.empty() || line.name == entry_) check_line(line, position);
    }
    try_whole_file();
    if (!has_usable_entry_) {
      findings_.push_back({Severity::error,
                           {},
                           "registry",
                           entry_.empty()
                               ? "no Dapple entry opens; add the standard ones with dapple-register"
                               : std::format("no entry named \"{}\" opens", entry_)});
    }
    return std::move(findings_);
  }

 private:
  void add(Severity severity, const RegistryLine& line, std::string message) {
    findings_.push_back({severity, line.number, line.name.substr(0, 64), std::move(message)});
  }

  /// Most lines of the default registry are for devices that the host does not have.
  [[nodiscard]] bool is_relevant(const RegistryLine& line) const {
    return line.loads_dapple() || !entry_.empty();
  }

  void check_line(const RegistryLine& line, int position) {
    if (!line.parse_error.empty()) {
      return add(Severity::error, line, "libdat2 skips this line: " + line.parse_error);
    }
    const std::string unreachable = describe_unreachable_line(line);
    if (!unreachable.empty()) {
      const bool has_reachable_line = std::ranges::any_of(lines_, [&](const RegistryLine& other) {
        return &other != &line && other.is_reachable() && other.name == line.name;
      });
      if (!has_reachable_line) {
        return add(is_relevant(line) ? Severity::error : Severity::note, line, unreachable);
      }
      if (!line.is_registered()) return add(Severity::note, line, unreachable);
    }
    const auto key = std::tuple{line.name, line.major, line.minor, line.thread_safe};
    if (loaded_.contains(key)) {
      return add(is_relevant(line) ? Severity::warning : Severity::note, line,
                 "an earlier line with this name hides it; rename or remove one");
    }

    const ChildResult outcome = run_in_child(seconds_, [&] { return try_entry(line); });
    if (outcome.status != not_loaded) loaded_.insert(key);
    if (outcome.status == opened && !outcome.output.empty()) {
      add(Severity::ok, line, outcome.output.back());
      if (is_relevant(line)) check_usable_line(line, position);
    } else if (outcome.status == udp_dropped && !outcome.output.empty()) {
      add(Severity::warning, line, outcome.output.back());
      check_usable_line(line, position);
    } else {
      add(is_relevant(line) ? Severity::error : Severity::note, line,
          describe_trial_failure(line, outcome));
    }
    for (const std::string& warning : get_log_messages(outcome, "warning")) {
      if (warned_.insert(warning).second) add(Severity::warning, line, warning);
    }
  }

  void check_usable_line(const RegistryLine& line, int position) {
    if (!has_usable_entry_ && position > max_mpi_entry_count) {
      add(Severity::warning, line,
          std::format("it is entry {}, and an MPI may try only the first {}; move it to the top",
                      position, max_mpi_entry_count));
    }
    has_usable_entry_ = true;
    if (!trim_whitespace(line.platform_data).empty()) {
      add(Severity::warning, line,
          std::format("libdat2 discards the last field, \"{}\"; put options in the one before",
                      line.platform_data));
    }
  }

  /// The trials saw a line each. Programs get the whole file, and a lone quote crashes libdat2.
  void try_whole_file() {
    const ChildResult outcome = run_in_child(seconds_, [&] {
      const DatLibrary dat{path_};
      return 0;
    });
    if (outcome.termination_cause.empty()) return;
    findings_.push_back({Severity::error,
                         {},
                         "registry",
                         std::format("libdat2 {} while reading it, and so will every DAT program; "
                                     "correct the lines that it skips",
                                     outcome.termination_cause)});
  }

  std::string path_;
  std::string entry_;
  unsigned seconds_;
  std::vector<RegistryLine> lines_;
  std::set<std::tuple<std::string, uint32_t, uint32_t, bool>> loaded_;
  std::set<std::string> warned_;
  std::vector<Finding> findings_;
  bool has_usable_entry_ = false;
};

}  // namespace

std::vector<Finding> check_registry(const std::string& path, const std::string& entry,
                                    unsigned seconds) {
  if (uses_own_libdat()) return check_own_libdat(entry, seconds);
  return RegistryCheck{path, entry, seconds}.run();
}

}  // namespace dapple::info
