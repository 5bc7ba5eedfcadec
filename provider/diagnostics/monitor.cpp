#include "diagnostics/monitor.h"

#include <optional>

#include "base/format.h"
#include "diagnostics/stall_detector.h"
#include "diagnostics/stats_recorder.h"
#include "diagnostics/status_server.h"
#include "diagnostics/traffic.h"

namespace dapple {
namespace {

class Monitor final : public IaObserver {
 public:
  Monitor(Ia& ia, std::string entry_name, std::vector<Setting> settings)
      : ia_{ia}, scan_state_{std::move(entry_name), std::move(settings), WaitSampler{ia}} {
    if (!get_options().stats_dir.empty()) {
      recorder_.emplace(ia, scan_state_.entry_name, scan_state_.wait_sampler);
    }
    schedule_counter_log();
  }

  void on_established(Ep& ep) noexcept override try {
    if (recorder_) recorder_->on_established(ep);
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
  }

  void on_connection_ended(Ep& ep, bool is_broken) noexcept override {
    count_traffic(ep);
    if (recorder_) recorder_->on_connection_ended(ep, is_broken);
  }

  void count_traffic(Ep& ep) noexcept override {
    const Traffic increase = collect_traffic(ep);
    if (recorder_) recorder_->record_traffic(ep, increase);
  }

  void on_close() noexcept override try {
    write_final_output("closed");
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
  }

  void on_process_exit() noexcept override try {
    if (!get_options().counters_at_close && !recorder_) return;
    if (!ia_.lock().wait_until_free_at_exit()) {
      if (get_options().counters_at_close) log_counters(ia_.stack().counters());
      return;
    }
    const LockGuard guard{ia_.lock()};
    write_final_output("exited");
  } catch (const std::bad_alloc&) {
    log_out_of_memory();
  }

 private:
  [[nodiscard]] const Options& get_options() const { return ia_.stack().options(); }

  void write_final_output(std::string_view state) {
    if (get_options().counters_at_close) log_counters(ia_.update_counters());
    if (recorder_) recorder_->write_final_file(state);
  }

  void log_counters(const Counters& counters) const {
    std::string line = std::format("{}: counters:", scan_state_.entry_name);
    for (const CounterField& field : counter_fields) {
      line += std::format(" {}={}", field.name, counters.*field.value);
    }
    log::write_unfiltered(line);
  }

  void schedule_counter_log() {
    const std::chrono::seconds interval{get_options().counters_seconds};
    if (interval == 0s) return;
    ia_.progress().scheduler().schedule_timer(counter_log_timer_, Clock::now() + interval);
  }

  void on_counter_log_timer() {
    schedule_counter_log();
    log_counters(ia_.update_counters());
  }

  Ia& ia_;
  ScanState scan_state_;
  StatusServer server_{ia_, scan_state_};
  StallDetector stall_detector_{ia_, scan_state_};
  std::optional<StatsRecorder> recorder_;
  Timer counter_log_timer_{Callback::to<&Monitor::on_counter_log_timer>(this)};
};

}  // namespace

std::unique_ptr<IaObserver> make_monitor(Ia& ia, std::string entry_name,
                                         std::vector<Setting> settings) {
  return std::make_unique<Monitor>(ia, std::move(entry_name), std::move(settings));
}

}  // namespace dapple
