// dapple-top: shows the user's Dapple processes on this host, and whom they wait for.
#include <unistd.h>

#include <thread>

#include "tools/support/command_line.h"
#include "tools/top/prometheus.h"
#include "tools/top/screen.h"
#include "tools/top/tables.h"

namespace dapple::top {
namespace {

struct TopSettings {
  bool once = false;
  bool json = false;
  bool prometheus = false;
  unsigned interval = 1;
  unsigned timeout = 2;
};

Sample take_sample(const TopSettings& settings) {
  auto processes = live::query_status(live::find_all_processes(), live::Depth::peers,
                                      std::chrono::seconds{settings.timeout});
  return {Clock::now(), std::move(processes)};
}

void run(const TopSettings& settings) {
  const std::chrono::seconds interval{settings.interval};
  if (settings.json && settings.prometheus) {
    tool::fail<tool::UsageError>("give only one of --json and --prometheus");
  }
  const bool live = !settings.once && !settings.json && !settings.prometheus &&
                    isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0;
  // Rates and stalls need two samples.
  Sample before = take_sample(settings);
  if (!before.processes.empty()) std::this_thread::sleep_for(live ? 1s : interval);
  Sample now = take_sample(settings);

  if (settings.prometheus) return print_prometheus(analyze_samples(before, now));
  const std::unique_ptr<Screen> screen = live ? Screen::open() : nullptr;
  if (!screen) return (settings.json ? print_as_json : print_plain)(analyze_samples(before, now));
  while (screen->show(analyze_samples(before, now), now.time + interval) ==
         Screen::NextStep::refresh) {
    before = std::exchange(now, take_sample(settings));
  }
}

}  // namespace
}  // namespace dapple::top

int main(int argc, char** argv) {
  dapple::top::TopSettings settings;
  dapple::tool::CommandLine line{
      "[OPTION]...\n"
      "Shows your Dapple processes on this host, the stalled ones first, and whom they wait for."};
  line.add_usage_flag('h');
  line.add_flag("once,1", settings.once,
                "print plain lines and exit; the default without a terminal");
  line.add_flag("json", settings.json, "print JSON and exit");
  line.add_flag("prometheus", settings.prometheus, "print Prometheus metrics and exit");
  line.add_number("interval,d", settings.interval, 1, 3600,
                  "seconds over which rates are taken (1)");
  line.add_number("timeout", settings.timeout, 1, 3600,
                  "seconds that a process has to respond (2)");
  return line.run(argc, argv, [&] { dapple::top::run(settings); });
}
