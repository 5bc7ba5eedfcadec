// Derives from two samples the state of each process, and which one the others wait for.
#pragma once

#include <map>

#include "base/clock.h"
#include "tools/live/status.h"

namespace dapple::top {

struct Sample {
  Time time;
  std::vector<live::ProcessStatus> processes;
};

/// What a process is doing. In order of decreasing severity.
enum class ProcessState {
  stopped,    ///< By a signal or a debugger.
  silent,     ///< It does not respond.
  blocking,   ///< A peer has a message for which it has posted no receive.
  stalled,    ///< One of its requests or handshakes makes no progress.
  lossy,      ///< Many of its packets are lost.
  computing,  ///< It has no traffic, and does not poll for completions.
  straggler,  ///< It waits much less than the other processes of its job.
  waiting,    ///< It has no traffic, and polls or waits for completions.
  active,
  idle,  ///< It has no connections.
};
std::string_view get_name(ProcessState state);

/// Traffic between the samples.
struct Rates {
  double bytes_sent = 0;  ///< Per second.
  double bytes_received = 0;
  double packets = 0;  ///< Between the samples.
  double lost = 0;

  [[nodiscard]] double get_loss_percent() const { return packets > 0 ? 100 * lost / packets : 0; }
};

struct PeerView {
  /// On UDP, as a firewall rule needs it.
  [[nodiscard]] std::string get_address_text() const {
    return record.get_text(record.has_field("address_text") ? "address_text" : "address");
  }

  std::string name;  ///< Its rank, process and host, as far as they are known.
  live::StatusLine record;
  Rates rates;
};

struct ProcessView {
  live::Process process;
  ProcessState state = ProcessState::idle;
  int64_t connections = 0;
  int64_t requests = 0;
  Rates rates;
  std::optional<double> wait_ratio;         ///< The share of the interval that it spent waiting.
  std::map<std::string, int64_t> counters;  ///< Summed over its IAs.
  std::string waits_for;                    ///< What its longest stall waits for, and from whom.
  std::vector<PeerView> peers;              ///< The stalled ones come first.
};

/// A likely cause of a hang or of slowness.
struct Diagnosis {
  /// In order of decreasing certainty.
  enum class Type {
    stopped,
    silent,
    no_route,
    no_receive,
    unreachable,
    stalled,
    loss,
    computing,
    straggler
  };
  Type kind;
  std::string subject;  ///< The process or link to examine.
  std::string text;     ///< A whole sentence, which names the subject.
};
std::string_view get_name(Diagnosis::Type kind);

struct Analysis {
  std::vector<Diagnosis> findings;
  std::vector<ProcessView> processes;  ///< The most severe state comes first.
};

Analysis analyze_samples(const Sample& before, const Sample& now);

}  // namespace dapple::top
