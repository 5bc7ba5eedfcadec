#pragma once

#include <cerrno>
#include <cstdint>
#include <memory>

#include "address/address.h"
#include "base/error.h"
#include "resource/queues.h"

namespace dapple {

namespace rc {
struct Binding;
}

/// How a connection's data travels. The values are bits of the handshake's offer.
enum class Path : uint8_t { none = 0, rc = 1, rud = 2, shm = 4 };

/// What an endpoint's outstanding requests wait for.
enum class WaitReason : uint8_t {
  nothing,  ///< None is outstanding.
  credit,   ///< The peer has to post a receive.
  window,   ///< The ring or the network has no free space.
  peer,     ///< They are in flight, or the peer has yet to execute them.
};

/// Moves one endpoint's data: takes work from its queues and completes it there. Every call needs
/// the IA's lock, and the queues and the observer must outlive the channel.
class Channel {
 public:
  /// Receives a channel's state changes. It must not destroy the channel inside these calls.
  class Observer {
   public:
    /// A record or message has arrived, so the peer has ended its handshake.
    virtual void on_peer_ready() = 0;
    /// All requests have completed, after `drain`. No request of the peer's delays this for long.
    virtual void on_drained() = 0;
    /// The peer has closed its end, and all that it executed has completed.
    virtual void on_peer_closed() = 0;
    /// The channel can carry nothing more.
    virtual void on_broken() = 0;

   protected:
    ~Observer() = default;
  };

  virtual ~Channel() = default;

  // The posts return 0 or an errno, as those of verbs do. After an error the caller removes `work`
  // from its queue, and `to_post_error` gives the consumer's code.

  /// Starts the newest request.
  virtual int post_request(WorkRequest& work) = 0;
  /// Notifies the channel of the newest receive. It is called only through
  /// `EndpointQueues::receive_observer`.
  virtual int post_receive(WorkRequest& work) = 0;

  /// On a device, replaces `post_request` for the bind of a memory window.
  virtual DAT_RETURN post_bind(const rc::Binding& /*binding*/) {
    return dat_error(DAT_MODEL_NOT_SUPPORTED);
  }

  /// Tells the peer that the handshake has ended. Returns false if the CM must send an RTU instead.
  virtual bool announce_ready() { return false; }
  /// Requests a call of `on_drained`.
  virtual void drain() {}
  /// Stops receiving messages, and tells the peer in order with the data. Returns false if the CM
  /// must send a DREQ instead.
  virtual bool close(bool /*broken*/) { return false; }

  /// For diagnosis. An RDMA device does not tell what it waits for.
  [[nodiscard]] virtual WaitReason waits_for() const { return WaitReason::peer; }
  /// Whether a message from the peer waits for our consumer to post a receive.
  [[nodiscard]] virtual bool peer_waits_for_receive() const { return false; }

  /// For a channel whose `close` returns false. `messages_received` is the number of receives that
  /// the peer's messages have consumed. `complete_delivered` takes the peer's count of the same,
  /// and completes the requests that it covers.
  [[nodiscard]] virtual uint32_t messages_received() const { return 0; }
  virtual void complete_delivered(uint32_t /*messages*/) {}
};

/// Converts the errno of a failed post.
constexpr DAT_RETURN to_post_error(int error) {
  switch (error) {
    case ENOMEM:
      return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_TEP);
    case ENOBUFS:
      return dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
    case EHOSTUNREACH:
      return dat_error(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE);
    default:
      return dat_error(DAT_INVALID_PARAMETER);
  }
}

/// The state of an atomic that a software channel has posted to an RDMA device.
struct DeviceOperation {
  enum class State { unstarted, running, done, rejected };
  [[nodiscard]] bool finished() const { return state >= State::done; }

  State state = State::unstarted;
  uint64_t prior = 0;  ///< The value that an atomic has found.
};

/// Runs an atomic for a software channel on an IA whose device would not be atomic against the CPU.
class AtomicUnit {
 public:
  struct Atomic {
    Op op;
    uint64_t address;
    uint32_t key;  ///< 0 for a checked word that no key of the device covers.
    uint64_t operand;
    uint64_t swap;
  };

  /// Starts the atomic if it has not begun, and waits a few microseconds at most. The caller
  /// repeats the call until `operation` has finished, or drops it. It needs the IA's lock.
  virtual void advance(const Zone& zone, const Atomic& atomic,
                       const std::shared_ptr<DeviceOperation>& operation) = 0;

 protected:
  ~AtomicUnit() = default;
};

}  // namespace dapple
