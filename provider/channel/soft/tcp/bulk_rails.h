#pragma once

#include <ranges>
#include <vector>

#include "channel/soft/tcp/bulk_connection.h"
#include "channel/soft/tcp/bulk_sender.h"
#include "channel/soft/tcp/path_monitor.h"
#include "channel/soft/tcp/rail_estimator.h"

namespace dapple::tcp {

/// The TCP connections of a BulkTransport: one on each rail that the link finds usable, or a single
/// one. It opens and monitors them, and selects the one for each extent.
class BulkRails {
 public:
  struct Rail {
    Rail(BulkRails& owner, uint8_t index)
        : owner{owner},
          queue{.rail_index = index},
          connection{owner.host_, index, Callback::to<&Rail::on_closed>(this)} {}
    void on_closed() { owner.on_closed(*this); }

    BulkRails& owner;
    BulkSender::RailQueue queue;
    BulkConnection connection;
    PathMonitor monitor;
    RailEstimator estimator;
    bool is_send_blocked = false;  ///< The socket has not taken all that was flushed.
  };

  /// Both arguments must outlive this.
  BulkRails(BulkHost& host, BulkSender& sender) : host_{host}, sender_{sender} {}

  [[nodiscard]] auto get_all() const {
    return rails_ | std::views::transform([](const auto& rail) -> Rail& { return *rail; });
  }
  [[nodiscard]] Rail* find(uint8_t index) const {
    return index < rails_.size() ? rails_[index].get() : nullptr;
  }
  /// Null if `index` is too large, or memory is short.
  Rail* find_or_add(uint8_t index);
  [[nodiscard]] bool has_stream() const;
  [[nodiscard]] uint64_t get_unsent_size() const;
  /// Whether there are connections, and none of their sockets takes more.
  [[nodiscard]] bool is_send_blocked() const;

  /// Gives each connection the state of its path from the link.
  void update_paths();
  /// Starts an attempt on each usable rail that has no connection. Returns whether there was one.
  bool open();
  void reset(BulkConnection::ResetReason reason);
  /// An idle period has ended, in which `check_paths` was not called.
  void on_active(Time now) { stall_timer_.restart(now); }
  /// Resets the connections that stall or lose packets. For every PathMonitor::sample_interval.
  void check_paths(Time now);

  struct Selection {
    Rail* rail;  ///< Null if the extent must wait.
    uint32_t size;
  };
  /// Selects the rail that would deliver the first part of an extent of `size` bytes soonest.
  Selection select_rail(uint32_t size);
  /// Must precede each send, so that no idle time counts as transfer time.
  void update_estimates();

 private:
  [[nodiscard]] auto get_open() const {
    return get_all() |
           std::views::filter([](const Rail& rail) { return rail.connection.is_open(); });
  }
  [[nodiscard]] uint32_t get_stripe_size(uint32_t extent_size) const;
  void on_closed(Rail& rail);
  void on_estimate_timer();

  BulkHost& host_;
  BulkSender& sender_;
  std::vector<std::unique_ptr<Rail>> rails_;
  StallTimer stall_timer_;
  Time estimate_time_{};
  bool is_selection_waiting_ = false;
  Timer estimate_timer_{Callback::to<&BulkRails::on_estimate_timer>(this)};
};

}  // namespace dapple::tcp
