#pragma once

#include <compare>

#include "base/counters.h"
#include "channel/soft/tcp/bulk_record.h"
#include "runtime/scheduler.h"

namespace dapple::tcp {

struct BulkEnvironment {
  Link& link;
  Scheduler& scheduler;
  Counters& counters;
  const TransportAddress& peer_address;
  /// How our session id compares with the peer's. The side with the greater one listens.
  std::strong_ordering id_order;
};

/// The datagram session that a BulkTransport works for.
class BulkHost {
 public:
  [[nodiscard]] virtual BulkEnvironment get_environment() const = 0;
  /// The minimum round-trip time that the datagram stream has measured.
  [[nodiscard]] virtual Duration get_min_rtt() const = 0;

  /// A buffer for one record of the datagram stream, as in soft::Pipe. If it is empty, the host
  /// calls `BulkTransport::progress` once there is free space.
  virtual Buffer reserve_record(size_t size) = 0;
  virtual void commit_record(size_t size) = 0;
  /// Writes a record of less than soft::min_fragment_size bytes. False if there is no free space.
  bool write_record(const auto& record) {
    const Buffer buffer = reserve_record(sizeof record);
    if (buffer.empty()) return false;
    store(buffer.data(), record);
    commit_record(sizeof record);
    return true;
  }

  /// Passes a record to the engine, once all payload before it has been placed.
  virtual void deliver_record(Bytes record) = 0;
  /// Null if no channel has that local id.
  virtual soft::BulkChannel* find_channel(uint32_t id) = 0;
  /// Records of the engine have been dropped, so no open channel can continue.
  virtual void on_records_lost() = 0;

  /// Has `BulkTransport::progress` called before the present DAT call returns.
  virtual void schedule_progress() = 0;

 protected:
  ~BulkHost() = default;
};

/// Bytes of payload that have travelled on TCP.
struct BulkTotals {
  uint64_t bytes_sent = 0;
  uint64_t bytes_received = 0;
};

}  // namespace dapple::tcp
