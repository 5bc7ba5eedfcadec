// The states of a connection, each with its own data. docs/architecture.md has the diagram. `name`
// is the value of `state` in the tools' JSON, so it must not change.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cm/handshake/backoff.h"
#include "cm/message.h"

namespace dapple::cm {

/// The reason for the end of a connection, as reported to its endpoint.
enum class Outcome : uint8_t {
  disconnected,
  broken,
  peer_rejected,
  provider_rejected,  ///< By the peer's provider, not its consumer.
  timed_out,
  unreachable,
  accept_failed,
};

using PrivateData = std::vector<std::byte>;

/// The arguments of `dat_ep_connect`, which pass from one state of the active side to the next.
struct ConnectParameters {
  PrivateData data;
  Time start_time;
  Time deadline;
};

/// The progress of a connection request, for a caller that waits for its acknowledgement.
struct ConnectStatus {
  bool is_pending = true;
  /// The peer's IA was unreachable, or rejected the request before its consumer received it.
  bool has_failed = false;
};

/// What is known about the close of a connection. It passes from one closing state to the next.
struct CloseInfo {
  Outcome outcome;
  bool was_established;
  /// Set once the peer's DREQ has arrived: the number of its receives that local messages consumed.
  std::optional<uint32_t> delivered{};
};

namespace state {

/// Nothing has been sent or received yet.
struct Created {
  static constexpr const char* name = "created";
};

// The active side of the handshake.

/// A lookup is finding the listener on the qualifier at an IP address.
struct Resolving {
  static constexpr const char* name = "resolving";
  ConnectParameters parameters;
  Backoff backoff;
};

/// The request waits for a slot in the peer's handshake window.
struct ReqQueued {
  static constexpr const char* name = "queued";
  ConnectParameters parameters;
};

/// The request has been sent, and is retransmitted until it is accepted or rejected.
struct ReqSent {
  static constexpr const char* name = "requesting";
  enum class Response : uint8_t { none, no_listener, mra };
  ConnectParameters parameters;
  Backoff backoff;
  Response last_response = Response::none;
};

/// The reply has arrived, and the data path is still opening the channel.
struct RepReceived {
  static constexpr const char* name = "confirming";
  PrivateData reply;
};

// The passive side of the handshake.

/// The consumer has the request, and has yet to accept or reject it.
struct ReqReceived {
  static constexpr const char* name = "deciding";
  PrivateData request;
  Offer offer;
};

/// The consumer still has the request, but the active side has aborted it or died.
struct ReqAborted {
  static constexpr const char* name = "withdrawn";
  PrivateData request;
};

/// The consumer has accepted, and the data path is still opening the channel.
struct Accepting {
  static constexpr const char* name = "accepting";
  PrivateData reply;
};

/// The reply is sent once the handshake window has a slot, and retransmitted until the RTU arrives.
struct RepSent {
  static constexpr const char* name = "replied";
  PrivateData reply;
  PrivateData request;  ///< Kept only for a raw UD endpoint, whose event carries it.
  Backoff backoff;
};

/// The rejection is kept until it is acknowledged, as the response to duplicates of the request.
struct Rejected {
  static constexpr const char* name = "rejected";
  CmOpcode opcode;
  Reason reason;
  PrivateData data;
  Time deadline;
  Backoff backoff;
};

// Both sides.

struct Established {
  static constexpr const char* name = "established";
};

/// Posted requests may finish before the channel stops.
struct Draining {
  static constexpr const char* name = "draining";
  CloseInfo close_info;
  /// Until this time, the close also waits for the peer's other handshakes to end.
  Time handshake_deadline{};
};

/// The channel has failed. A task closes it once it is no longer on the call stack.
struct Failing {
  static constexpr const char* name = "failing";
  CloseInfo close_info;
  bool has_peer_hung_up = false;  ///< Only on a path that reports a death itself.
};

/// `Channel::close` is running, and the channel's callbacks are ignored.
struct Stopping {
  static constexpr const char* name = "stopping";
};

/// The channel has sent its close record after its data, and waits for the peer's.
struct Closing {
  static constexpr const char* name = "closing";
  Outcome outcome;
};

/// A DREQ has been sent, and is retransmitted until the DREP arrives.
struct DreqSent {
  static constexpr const char* name = "disconnecting";
  CloseInfo close_info;
  uint32_t received;  ///< The number of receives that the peer's messages have consumed.
  Time start_time;
  Backoff backoff;
};

/// A task will notify the endpoint, and then free the connection.
struct Ended {
  static constexpr const char* name = "ended";
  CloseInfo close_info;
  PrivateData rejection;
};

}  // namespace state

using ConnectionState =
    std::variant<state::Created, state::Resolving, state::ReqQueued, state::ReqSent,
                 state::RepReceived, state::ReqReceived, state::ReqAborted, state::Accepting,
                 state::RepSent, state::Rejected, state::Established, state::Draining,
                 state::Failing, state::Stopping, state::Closing, state::DreqSent, state::Ended>;

}  // namespace dapple::cm
