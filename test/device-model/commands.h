// The commands that the library sends to the hardware process over a local socket. Both are built
// together, so a command is sent as its raw bytes. Each gets one response: a number, or a negated
// errno.
#pragma once

#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <variant>

namespace device_model {

/// The socket is abstract, so each network namespace has a fabric of its own.
inline sockaddr_un get_hardware_address() {
  sockaddr_un address{AF_UNIX, {}};
  constexpr std::string_view name = "dapple-device-model";
  name.copy(&address.sun_path[1], name.size());
  return address;
}

/// Identifies an object. Sockets, CQs, SRQs, queue pairs and keys are each numbered from 1.
using Number = uint32_t;

/// An entry of a CQ, which the hardware writes into the program's memory.
struct Completion {
  ibv_wc wc;
  uint64_t
      generation;     ///< That of its queue pair, which a reset or the same number's reuse changes.
  uint32_t sequence;  ///< Which send of its queue pair this is, counted from 1. 0 for a receive.
};

/// What the hardware writes to an event socket.
struct Event {
  ibv_event_type type;
  Number subject;  ///< A queue pair, or the CQ of a completion event.
};

namespace command {

/// Returns the number of the socket that it was sent on.
struct Identify {};
struct Open {
  uint32_t host;
  Number event_socket;
};
struct MakeCq {
  Completion* ring;
  std::atomic<uint64_t>* produced;
  uint32_t size;
  Number event_socket;
};
struct ArmCq {
  Number cq;
  bool solicited_only;
};
struct MakeSrq {
  const ibv_pd* domain;
};
struct MakeQp {
  const ibv_pd* domain;
  ibv_qp_type type;
  Number send_cq;
  Number receive_cq;
  Number srq;
};
struct ModifyQp {
  Number qp;
  int mask;
  ibv_qp_attr attributes;
  uint64_t generation;
  uint16_t pkey;  ///< The entry at `attributes.pkey_index`.
};
/// Makes a region, or with a `window_type` a window that is not bound.
struct MakeKey {
  const ibv_pd* domain;
  uint64_t address;
  uint64_t length;
  unsigned access;
  int window_type;
};
/// The program no longer maps the pages that this region has pinned, so it sees no write to them.
struct DetachPages {
  Number region;
};
struct Destroy {
  enum class Kind : uint8_t { cq, srq, qp, key };
  Kind kind;
  Number object;
};
/// Is followed by its segments, or by its inline bytes.
struct PostSend {
  Number qp;
  uint32_t sequence;
  ibv_send_wr request;
  ibv_ah_attr ah_attr;
  Number bind_region;
  Number bind_window;
};
/// Is followed, for each receive, by an `ibv_sge` that contains its id and count, and its segments.
struct PostReceives {
  Number queue;
  bool shared;
};
/// While paused, a host's port sends nothing, as under flow control.
struct Pause {
  uint32_t host;
  bool paused;
};

}  // namespace command

using Command = std::variant<command::Identify, command::Open, command::MakeCq, command::ArmCq,
                             command::MakeSrq, command::MakeQp, command::ModifyQp, command::MakeKey,
                             command::DetachPages, command::Destroy, command::PostSend,
                             command::PostReceives, command::Pause>;
static_assert(std::is_trivially_copyable_v<Command>);

/// The maximum size of the payload that follows a command.
inline constexpr size_t max_payload_size = 32 << 10;

}  // namespace device_model
