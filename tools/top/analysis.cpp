#include "tools/top/analysis.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/strings.h"
#include "tools/live/stragglers.h"

namespace dapple::top {
namespace {

using live::IaStatus;
using live::ProcessStatus;
using live::StatusLine;

// A healthy request completes long before this, and two samples at the default interval exceed it.
constexpr int64_t min_stall_ms = 900;
// Between collective calls, MPI ranks often compute for a second or two.
constexpr int64_t min_unpolled_ms = 3000;
// A sender that only probes for bandwidth loses less than this.
constexpr double min_loss_percent = 1;
// Fewer losses may be a single overflow of a switch's buffer.
constexpr double min_lost_packet_count = 5;

std::string format_process_name(const live::Process& process) {
  return live::format_process_name(process.rank, process.pid, {});
}

std::string format_seconds(int64_t milliseconds) {
  return std::format("{} s", (milliseconds + 500) / 1000);
}

/// "A", "A and B", or "A, B and 7 more".
std::string format_name_list(const std::vector<std::string>& names) {
  if (names.size() <= 2) return join(names, " and ");
  if (names.size() == 3) return std::format("{}, {} and {}", names[0], names[1], names[2]);
  return std::format("{}, {} and {} more", names[0], names[1], names.size() - 2);
}

/// As in "rank 2: receive, 5 s". It must leave space for the other columns on a narrow terminal.
std::string format_stall(const PeerView& peer) {
  const std::string waits_for = peer.record.get_text("waits_for");
  return std::format("{}: {}, {}", peer.name.substr(0, peer.name.find(" (")),
                     waits_for == "peer" ? "response" : waits_for,
                     format_seconds(peer.record.get_number("stalled_ms")));
}

/// Whether the process's own host has recently failed to send its packets.
bool has_recent_send_failure(const ProcessStatus& status) {
  // A sender that gets no ACK retransmits more often than this.
  constexpr int64_t max_failure_age_ms = 10'000;
  return std::ranges::any_of(status.ias, [](const IaStatus& each) {
    return each.ia.has_field("send_refused_ms_ago") &&
           each.ia.get_number("send_refused_ms_ago") < max_failure_age_ms;
  });
}

class Analyzer {
 public:
  Analyzer(const Sample& before, const Sample& now)
      : now_{now}, seconds_{std::chrono::duration<double>{now.time - before.time}.count()} {
    for (const ProcessStatus& status : before.processes) {
      for (const IaStatus& ia : status.ias) {
        previous_ias_[{status.process.pid, ia.ia.get_text("address")}] = &ia.ia;
        for (const StatusLine& peer : ia.peers)
          previous_peers_[make_peer_key(status, ia, peer)] = &peer;
      }
    }
    for (const ProcessStatus& status : now.processes) {
      by_pid_[status.process.pid] = &status;
      for (const IaStatus& ia : status.ias) by_address_.emplace(ia.ia.get_text("address"), &status);
    }
  }

  Analysis run() {
    for (const ProcessStatus& status : now_.processes)
      result_.processes.push_back(make_process_view(status));
    add_process_findings();
    add_stragglers();
    for (const auto& [candidate, waiters] : waiters_) add_finding(candidate, waiters);
    std::ranges::stable_sort(result_.findings, {}, &Diagnosis::kind);
    std::ranges::sort(result_.processes, {}, [](const ProcessView& view) {
      // Healthy processes keep their order, although their states change all the time.
      return std::tuple{std::min(view.state, ProcessState::waiting), view.process.rank,
                        view.process.pid};
    });
    return std::move(result_);
  }

 private:
  struct Candidate {
    Diagnosis::Type kind;
    std::string name;
    std::string detail{};
    bool operator<(const Candidate& other) const {
      return std::tie(kind, name) < std::tie(other.kind, other.name);
    }
  };
  struct Waiters {
    std::vector<std::string> names;
    int64_t max_stall_ms = 0;
  };

  static std::string make_peer_key(const ProcessStatus& status, const IaStatus& ia,
                                   const StatusLine& peer) {
    return std::format("{} {} {} {}", status.process.pid, ia.ia.get_text("address"),
                       peer.get_text("address"), peer.get_text("path"));
  }

  /// A peer sends its host's name up to the first dot, or a '~' and the end of a long one.
  [[nodiscard]] bool is_local_host_name(std::string_view peer_host) const {
    const std::string_view local_host = std::string_view{host_}.substr(0, host_.find('.'));
    return peer_host.starts_with('~') ? local_host.ends_with(peer_host.substr(1))
                                      : local_host == peer_host;
  }

  /// The peer's own sample, if it runs on this host. A stopped process has reported no address.
  [[nodiscard]] const ProcessStatus* find_local_process(const StatusLine& peer) const {
    const auto same_pid = by_pid_.find(peer.get_number("pid"));
    if (same_pid != by_pid_.end() && same_pid->second->ias.empty()) {
      const bool same_host =
          peer.get_text("path") == "shm" || is_local_host_name(peer.get_text("host"));
      const bool same_rank =
          peer.has_field("rank") && same_pid->second->process.rank == peer.get_number("rank");
      if (same_host || same_rank) return same_pid->second;
    }
    // Network namespaces may each have an IA at the same address.
    const auto [first, last] = by_address_.equal_range(peer.get_text("address"));
    for (auto each = first; each != last; ++each) {
      if (each->second->process.pid == peer.get_number("pid")) return each->second;
    }
    return first != last ? first->second : nullptr;
  }

  static std::string format_peer_name(const StatusLine& peer, const ProcessStatus* local) {
    if (local != nullptr) return format_process_name(local->process);
    if (!peer.has_field("pid")) return peer.get_text("address");
    return live::format_process_name(
        peer.has_field("rank") ? std::optional{peer.get_number("rank")} : std::nullopt,
        peer.get_number("pid"), peer.get_text("host"));
  }

  [[nodiscard]] Rates get_rates(const std::string& key, const StatusLine& peer) const {
    const auto previous = previous_peers_.find(key);
    if (previous == previous_peers_.end() || seconds_ <= 0) return {};
    const auto get_increase = [&](std::string_view name) {
      return std::max(
          0.0, static_cast<double>(peer.get_number(name) - previous->second->get_number(name)));
    };
    return {get_increase("bytes_sent") / seconds_, get_increase("bytes_received") / seconds_,
            get_increase("packets_sent"), get_increase("packets_lost")};
  }

  [[nodiscard]] std::optional<double> get_wait_ratio(pid_t pid, const StatusLine& ia) const {
    const auto previous = previous_ias_.find({pid, ia.get_text("address")});
    if (previous == previous_ias_.end()) return std::nullopt;
    const auto get_increase = [&](std::string_view name) {
      return ia.get_number(name) - previous->second->get_number(name);
    };
    return live::get_wait_ratio(get_increase("wait_ms"), get_increase("sampled_ms"));
  }

  ProcessView make_process_view(const ProcessStatus& status) {
    ProcessView view;
    view.process = status.process;
    if (status.ias.empty()) {
      view.state = status.process.stopped ? ProcessState::stopped : ProcessState::silent;
      return view;
    }
    int64_t unpolled_ms = INT64_MAX;
    for (const IaStatus& ia : status.ias) {
      unpolled_ms = std::min(unpolled_ms, ia.ia.get_number("unpolled_ms"));
      view.wait_ratio = std::max(view.wait_ratio, get_wait_ratio(status.process.pid, ia.ia));
      for (const StatusLine& counter : ia.counters) {
        int64_t& sum = view.counters[counter.get_text("name")];
        sum = std::min(sum + counter.get_number("value"), INT64_MAX / 2);
      }
      for (const StatusLine& peer : ia.peers) add_peer(view, peer, make_peer_key(status, ia, peer));
    }
    unpolled_ms_[status.process.pid] = unpolled_ms;
    std::ranges::stable_sort(view.peers, std::greater{}, [](const PeerView& peer) {
      return peer.record.get_number("stalled_ms");
    });
    if (view.peers.empty()) return view;

    if (const PeerView& max_stall_peer = view.peers.front();
        max_stall_peer.record.get_number("stalled_ms") >= min_stall_ms) {
      view.waits_for = format_stall(max_stall_peer);
    }
    const ProcessState healthy_state = view.rates.bytes_sent + view.rates.bytes_received > 0
                                           ? ProcessState::active
                                       : unpolled_ms >= min_stall_ms ? ProcessState::computing
                                                                     : ProcessState::waiting;
    view.state = std::min(view.state, healthy_state);
    return view;
  }

  void add_peer(ProcessView& view, const StatusLine& record, const std::string& key) {
    const ProcessStatus* local = find_local_process(record);
    const PeerView& peer = view.peers.emplace_back(
        PeerView{format_peer_name(record, local), record, get_rates(key, record)});
    view.connections += std::min<int64_t>(record.get_number("connections"), INT32_MAX);
    view.requests += std::min<int64_t>(record.get_number("requests"), INT32_MAX);
    view.rates.bytes_sent += peer.rates.bytes_sent;
    view.rates.bytes_received += peer.rates.bytes_received;
    view.rates.packets += peer.rates.packets;
    view.rates.lost += peer.rates.lost;

    const auto raise_severity = [&](ProcessState to) { view.state = std::min(view.state, to); };
    // A message that waits in one sample only has merely arrived before its receive.
    const auto previous = previous_peers_.find(key);
    if (record.get_number("peer_wants_receive") != 0 && previous != previous_peers_.end() &&
        previous->second->get_number("peer_wants_receive") != 0 &&
        previous->second->get_number("receives_completed") ==
            record.get_number("receives_completed")) {
      raise_severity(ProcessState::blocking);
      add_waiter({Diagnosis::Type::no_receive, format_process_name(view.process)}, peer.name, 0);
    }
    if (record.get_number("stalled_ms") >= min_stall_ms) {
      raise_severity(ProcessState::stalled);
      add_stall(view.process, peer, local);
    } else if (peer.rates.lost >= min_lost_packet_count &&
               peer.rates.get_loss_percent() >= min_loss_percent) {
      raise_severity(ProcessState::lossy);
      const std::string link =
          std::format("the link from {} to {}", format_process_name(view.process), peer.name);
      result_.findings.push_back(
          {Diagnosis::Type::loss, link,
           std::format("{} at {} loses packets: {:.1f}% of them", link, peer.get_address_text(),
                       peer.rates.get_loss_percent())});
    }
  }

  void add_stall(const live::Process& waiter, const PeerView& peer, const ProcessStatus* local) {
    const Candidate candidate = get_stall_candidate(peer, local);
    const int64_t stalled_ms = peer.record.get_number("stalled_ms");
    if (candidate.kind == Diagnosis::Type::unreachable &&
        has_recent_send_failure(*by_pid_.at(waiter.pid))) {
      waiters_[{Diagnosis::Type::no_route, format_process_name(waiter), peer.get_address_text()}];
    } else {
      add_waiter(candidate, format_process_name(waiter), stalled_ms);
    }
  }

  static Candidate get_stall_candidate(const PeerView& peer, const ProcessStatus* local) {
    using enum Diagnosis::Type;
    const StatusLine& record = peer.record;
    if (local != nullptr && local->ias.empty()) {
      return {local->process.stopped ? stopped : silent, peer.name};
    }
    const std::string address = peer.get_address_text();
    if (record.get_text("waits_for") == "receive") return {no_receive, peer.name};
    if (record.get_text("waits_for") == "handshake") {
      return {stalled, peer.name,
              std::format("connecting to or leaving {} does not finish", address)};
    }
    if (record.get_text("path") == "rc") {
      return {stalled, peer.name,
              std::format("{} has posted no receive, or the link is down; the RDMA device does not "
                          "report which",
                          address)};
    }
    if (record.get_text("path") == "shm")
      return {stalled, peer.name, "it does not read its shared-memory ring"};
    if (local != nullptr) {
      return {unreachable, peer.name,
              std::format("it runs, but {} acknowledges nothing; check the route and the firewall, "
                          "both ways",
                          address)};
    }
    return {unreachable, peer.name,
            std::format("{} acknowledges nothing; unless it is stopped, check the route and the "
                        "firewall, both ways",
                        address)};
  }

  void add_waiter(const Candidate& candidate, const std::string& name, int64_t milliseconds) {
    Waiters& waiters = waiters_[candidate];
    if (std::ranges::find(waiters.names, name) == waiters.names.end())
      waiters.names.push_back(name);
    waiters.max_stall_ms = std::max(waiters.max_stall_ms, milliseconds);
  }

  /// Peers that only wait for a message have nothing stalled, so they identify no cause.
  void add_process_findings() {
    const auto is = [](ProcessState state) {
      return [state](const ProcessView& view) { return view.state == state; };
    };
    // If all ranks compute, none delays another. A single local rank has nothing to compare with.
    const auto computing = std::ranges::count_if(result_.processes, is(ProcessState::computing));
    const auto idle = std::ranges::count_if(result_.processes, is(ProcessState::idle));
    const bool all_compute = computing > 1 && computing + idle == std::ssize(result_.processes);
    for (const ProcessView& view : result_.processes) {
      const std::string name = format_process_name(view.process);
      if (view.state == ProcessState::stopped) waiters_[{Diagnosis::Type::stopped, name}];
      if (view.state == ProcessState::silent) waiters_[{Diagnosis::Type::silent, name}];
      const int64_t unpolled_ms = unpolled_ms_[view.process.pid];
      if (view.state == ProcessState::computing && unpolled_ms >= min_unpolled_ms && !all_compute) {
        waiters_[{Diagnosis::Type::computing, name, format_seconds(unpolled_ms)}];
      }
    }
  }

  /// Compares the processes of each job. Without a job id, those of one user and command are a job.
  void add_stragglers() {
    std::map<std::array<std::string, 2>, std::vector<ProcessView*>> jobs;
    for (ProcessView& view : result_.processes) {
      if (!view.wait_ratio || view.state < ProcessState::lossy || view.peers.empty()) continue;
      const live::Process& process = view.process;
      jobs[{process.user, process.job.empty() ? process.command : process.job}].push_back(&view);
    }
    for (const auto& [key, views] : jobs) {
      std::vector<double> wait_ratios;
      for (const ProcessView* view : views) wait_ratios.push_back(view->wait_ratio.value_or(0));
      const live::StragglerTest test{wait_ratios};
      for (size_t i = 0; i < views.size(); ++i) {
        const std::string name = format_process_name(views[i]->process);
        if (!test.is_straggler(wait_ratios[i]) ||
            waiters_.contains({Diagnosis::Type::computing, name})) {
          continue;
        }
        views[i]->state = std::min(views[i]->state, ProcessState::straggler);
        result_.findings.push_back(
            {Diagnosis::Type::straggler, name, name + test.format_evidence(wait_ratios[i])});
      }
    }
  }

  void add_finding(const Candidate& candidate, const Waiters& waiters) {
    std::string text = candidate.name;
    switch (candidate.kind) {
      case Diagnosis::Type::stopped:
        text += " is stopped, by a signal or a debugger";
        break;
      case Diagnosis::Type::silent:
        text += " does not respond to dapple-top; it may be frozen, or short of descriptors";
        break;
      case Diagnosis::Type::no_route:
        text += std::format(
            " cannot send to {}: its own host has no route there, or its firewall rejects the "
            "packets",
            candidate.detail);
        break;
      case Diagnosis::Type::no_receive:
        text += " posts no receives";
        break;
      case Diagnosis::Type::unreachable:
        text += " cannot be reached: " + candidate.detail;
        break;
      case Diagnosis::Type::computing:
        text += std::format(
            " has not polled for messages for {}; it computes, or hangs "
            "outside MPI, and so posts no receives",
            candidate.detail);
        break;
      default:
        text += " blocks its peers: " + candidate.detail;
    }
    if (!waiters.names.empty()) {
      const std::string time = format_seconds(waiters.max_stall_ms);
      text += std::format(". Waiting for it{}: {}", waiters.max_stall_ms > 0 ? ", for " + time : "",
                          format_name_list(waiters.names));
    }
    result_.findings.push_back({candidate.kind, candidate.name, std::move(text)});
  }

  const Sample& now_;
  double seconds_;
  std::string host_ = live::get_host_name();
  std::map<std::string, const StatusLine*> previous_peers_;
  std::map<std::pair<pid_t, std::string>, const StatusLine*> previous_ias_;
  std::map<int64_t, const ProcessStatus*> by_pid_;
  std::multimap<std::string, const ProcessStatus*> by_address_;
  std::map<pid_t, int64_t> unpolled_ms_;
  std::map<Candidate, Waiters> waiters_;
  Analysis result_;
};

}  // namespace

std::string_view get_name(ProcessState state) {
  static constexpr std::array names{"stopped",   "silent",    "blocking", "stalled", "lossy",
                                    "computing", "straggler", "waiting",  "active",  "idle"};
  return names.at(static_cast<size_t>(state));
}

std::string_view get_name(Diagnosis::Type kind) {
  static constexpr std::array names{"stopped", "silent", "no_route",  "no_receive", "unreachable",
                                    "stalled", "loss",   "computing", "straggler"};
  return names.at(static_cast<size_t>(kind));
}

Analysis analyze_samples(const Sample& before, const Sample& now) {
  return Analyzer{before, now}.run();
}

}  // namespace dapple::top
