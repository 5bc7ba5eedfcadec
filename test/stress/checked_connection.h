#pragma once

#include "test/stress/traffic.h"

namespace dapple::stress {

/// One end of a connection. Both ends derive the same operations from its seed. The initiator posts
/// each operation, into a slot of both buffers, and then a message. The responder checks the slot
/// when that message arrives, and replies.
class CheckedConnection {
 public:
  /// The private data of the request and of the reply.
  struct PrivateData {
    std::uint64_t seed;
    DAT_RMR_TRIPLET memory;
  };
  static PrivateData parse(ConstBytes private_data);

  CheckedConnection(const Node& node, const TrafficConfig& config, SharedState& state,
                    std::uint64_t seed, bool is_active);

  [[nodiscard]] DAT_EP_HANDLE get_handle() const { return endpoint_.get(); }
  [[nodiscard]] bool is_established() const { return is_established_; }
  [[nodiscard]] bool has_outstanding_posts() const {
    return receives_completed_ != receives_posted_ || requests_completed_ != requests_posted_;
  }

  void connect(const Address& address) const;
  void accept(const ConnectionRequest& request);
  void on_established(const DAT_EVENT& event);
  void on_completion(const DAT_DTO_COMPLETION_EVENT_DATA& completion);
  /// On the initiator, verifies the completed operations and starts new ones, or disconnects once
  /// they are complete if `should_close`. Returns whether it started a burst of writes.
  bool advance(bool should_close);

 private:
  static constexpr std::uint64_t slot_count = 4;

  /// A `write_burst` is many small writes, which fill a ring with short records.
  enum class Opcode { send, write, read, write_burst };
  struct Operation {
    Opcode opcode;
    std::size_t size;
  };
  /// What the seed decides for the whole connection.
  struct Parameters {
    std::size_t max_size;
    std::uint64_t operation_count = UINT64_MAX;
    bool is_passive_side_initiator = false;
    bool closes_during_last_operation = false;
  };

  static Parameters get_parameters(const TrafficConfig& config, std::uint64_t seed);
  [[nodiscard]] Operation get_operation(std::uint64_t number) const;
  [[nodiscard]] Bytes get_slot(std::uint64_t slot, std::size_t size) const;
  void post_receive();
  void start_operation();
  void verify_arrival(std::uint64_t number, std::size_t length) const;

  const TrafficConfig& config_;
  SharedState& state_;
  std::uint64_t seed_;
  Parameters parameters_;
  bool is_active_;
  bool is_initiator_;
  Buffer buffer_;
  Endpoint endpoint_;
  DAT_RMR_TRIPLET remote_memory_{};
  bool is_established_ = false;
  bool is_closing_ = false;  ///< This end has disconnected, or a post has been flushed.
  std::uint64_t receives_posted_ = 0;
  std::uint64_t receives_completed_ = 0;
  std::uint64_t requests_posted_ = 0;
  std::uint64_t requests_completed_ = 0;
  std::uint64_t started_count_ = 0;
  std::uint64_t verified_count_ = 0;
  /// The value of `requests_completed_` at which each slot's operation is complete.
  std::array<std::uint64_t, slot_count> slot_end_request_{};
};

}  // namespace dapple::stress
