#pragma once

#include <memory>
#include <variant>

#include "channel/soft/tcp/bulk_host.h"
#include "link/byte_stream.h"

namespace dapple::tcp {

/// Opens and resets the TCP connection on one rail, by records in the datagram stream.
///
/// The side that listens offers a secret token, on request or unsolicited, and the other side
/// connects with it. Every attempt ends with one reset record from each side. Records keep their
/// order, so none can belong to an earlier attempt.
class BulkConnection {
 public:
  /// `on_closed` is called when an open connection has ended on this side.
  BulkConnection(BulkHost& host, uint8_t rail_index, Callback on_closed);

  [[nodiscard]] bool is_open() const { return state_ == State::open; }
  /// Null unless the connection is open.
  [[nodiscard]] ByteStream* get_stream() const { return is_open() ? stream_.get() : nullptr; }
  /// As ByteStream::set_interest. A connection that is not open has no interest.
  void set_interest(ByteStream::Interest interest, ByteStream::Handler& handler) {
    if (stream_) stream_->set_interest(is_open() ? interest : ByteStream::Interest{}, handler);
  }
  /// Takes the current RailStatus::path_id. A change ends the connection and the retry delay.
  void set_path(uint8_t path_id);

  /// Starts an attempt, unless one is under way or the last has failed recently. Returns whether it
  /// has.
  bool open();
  enum class ResetReason { idle, failure };
  /// Does nothing unless there is a connection or an attempt.
  void reset(ResetReason reason);

  void on_request();
  void on_offer(const StreamToken& token);
  void on_reset(ResetReason reason);

  [[nodiscard]] bool has_pending_record() const { return pending_record_.has_value(); }
  /// Returns whether none is pending afterwards.
  bool write_pending_record(uint64_t retransmit_end);

 private:
  enum class State : uint8_t {
    closed,
    requested,  ///< An offer has been requested.
    opening,
    open,
    resetting,  ///< A reset has been sent, and the peer's is pending.
  };

  // The delay after a failure doubles from the first to the second.
  static constexpr Duration min_retry_delay = 1s;
  static constexpr Duration max_retry_delay = 64s;

  [[nodiscard]] bool is_disabled() const { return retry_time_ == never; }
  [[nodiscard]] bool is_listener() const;
  void listen();
  /// Starts an attempt with `start`, which returns null or throws if it cannot.
  void start_attempt(auto start);
  void on_stream(std::unique_ptr<ByteStream> stream);
  void queue_record(const auto& record);

  BulkHost& host_;
  Callback on_closed_;
  State state_ = State::closed;
  uint8_t rail_index_;
  uint8_t path_id_ = 0;
  /// A reset replaces an offer or a request that has found no free space.
  std::optional<std::variant<RequestRecord, OfferRecord, ResetRecord>> pending_record_;
  std::unique_ptr<PendingStream> attempt_;
  /// After an idle reset it stays until the peer's, which would otherwise see a failure first.
  std::unique_ptr<ByteStream> stream_;
  Time open_time_{};
  Time retry_time_{};
  Duration retry_delay_ = min_retry_delay;
};

}  // namespace dapple::tcp
