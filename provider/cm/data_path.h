// The connection manager's interface to a data path. docs/architecture.md says how to add one.
#pragma once

#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/counters.h"
#include "channel/channel.h"
#include "cm/offer.h"

namespace dapple::cm {

struct Peer;

/// Creates the channels of one kind of transport for one IA.
///
/// The active side offers every path that it can use, and the passive side chooses one. Each call
/// is made with the IA's lock held, must not block, and may throw std::bad_alloc.
class DataPath {
 public:
  /// How a path differs from the others once its channel is open.
  struct Traits {
    Path id;
    const char* name;
    uint64_t Counters::* connections;  ///< The counter of its established connections.
    /// The channel itself reports the peer's death, after the last data, and needs no keep-alive.
    bool reports_death = false;
    /// `Channel::close` may be called before the peer's RTU has arrived.
    bool closes_before_ready = true;
    /// How long an abrupt close waits for the completion of requests that are already on the wire.
    Duration completion_grace{};
  };

  /// Receives the result of an `open` that has returned `Opened::later`.
  class OpenObserver {
   public:
    /// Called once, with the IA's lock held and never from inside `open`. Destroying the channel
    /// must cancel the call.
    virtual void on_opened(const Result<void>& result) = 0;

   protected:
    ~OpenObserver() = default;
  };

  /// The local end of a connection, which a path may modify.
  struct LocalEnd {
    EndpointQueues& queues;
    Channel::Observer& observer;
    /// Owned by the connection. Null unless a path has created a channel in `prepare`.
    std::unique_ptr<Channel>& channel;
    Offer& offer;  ///< The offer that the local handshake messages carry.
    uint32_t id;
    bool is_active_side;
  };

  /// The remote end, as its request or reply describes it.
  struct RemoteEnd {
    Peer& peer;
    const TransportAddress& peer_address;
    const Offer& offer;
    uint32_t id;
  };

  enum class Suitability { impossible, possible, preferred };
  enum class Opened { now, later };

  explicit DataPath(const Traits& properties) : traits{properties} {}
  virtual ~DataPath() = default;

  /// Fills in the fields that are the same for all of the IA's connections.
  virtual void fill_default_offer(Offer& /*offer*/) const {}
  /// Called once on the active side, to create what the request must name. An error fails
  /// `dat_ep_connect`.
  virtual Result<void> prepare(const LocalEnd& /*local*/) { return {}; }
  /// Called before a request, or the reply of a raw UD endpoint, is sent to `peer`.
  virtual void attach_peer(Peer& /*peer*/) {}
  /// Called on the active side once `peer` is known. Returns whether to offer this path, and may
  /// fill in fields of `local.offer`.
  virtual bool add_to_offer(const LocalEnd& local, Peer& peer) = 0;
  /// Called on the passive side: how well this path, which `request` offers, suits an endpoint with
  /// `queues`.
  virtual Suitability get_suitability(const EndpointQueues& queues, const Offer& request) = 0;
  /// Called on both sides: stores this path's channel in `local.channel`. The handshake continues
  /// once the channel can receive, which is at once or when `observer` is called.
  virtual Result<Opened> open(const LocalEnd& local, const RemoteEnd& remote,
                              OpenObserver& observer) = 0;

  /// Whether a connection to the IA at `peer_address` could use this path, for `dapple-info
  /// --ping`.
  virtual bool can_reach(const TransportAddress& /*peer_address*/) { return true; }
  /// Whether closed channels have left no data to send.
  [[nodiscard]] virtual bool is_drained() const { return true; }

  const Traits traits;
};

/// The data paths of one IA, the fastest first. It does not own them.
class DataPaths {
 public:
  /// `preferred_paths` has the fastest first. `fallback_path` comes after them.
  DataPaths(std::vector<DataPath*> preferred_paths, DataPath& fallback_path);

  /// Returns the initial offer of each connection, whose set of paths is empty.
  [[nodiscard]] const Offer& get_default_offer() const { return default_offer_; }
  [[nodiscard]] Paths all() const;
  Result<void> prepare(const DataPath::LocalEnd& local) const;
  void attach_peer(Peer& peer) const;
  /// Sets `local.offer` to the paths that the active side can use to `peer`.
  void make_offer(const DataPath::LocalEnd& local, Peer& peer) const;
  /// Returns the passive side's choice, or null if the two ends have no path in common.
  [[nodiscard]] DataPath* choose(const EndpointQueues& queues, const Offer& request) const;
  /// The path that a reply has chosen, or null unless it names exactly one of those offered.
  [[nodiscard]] DataPath* find_chosen(Paths reply, Paths offered) const;
  /// The fastest of `remote_paths` that reaches `peer_address`, or null.
  [[nodiscard]] DataPath* find_fastest(const TransportAddress& peer_address,
                                       Paths remote_paths) const;
  [[nodiscard]] bool is_drained() const;

 private:
  std::vector<DataPath*> paths_;
  Offer default_offer_;
};

/// An SRQ's buffers are posted to the RDMA device or kept in software, whichever needs them first.
inline bool is_srq_on_device(const EndpointQueues& queues) {
  return queues.shared != nullptr && queues.shared->device_srq;
}
inline bool is_srq_in_software(const EndpointQueues& queues) {
  return queues.shared != nullptr && queues.shared->used_by_software;
}

}  // namespace dapple::cm
