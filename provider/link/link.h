#pragma once

#include <array>
#include <boost/container/static_vector.hpp>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "address/address.h"
#include "base/bytes.h"
#include "link/byte_stream.h"

namespace dapple {

/// The first byte of every datagram. A UCM message starts with the high byte of its version.
enum class PacketType : uint8_t {
  handshake = 0,
  data = 0xd0,
  ack,
  probe,
  alive,
  reset,
  raw,
  ping,
  pong,
  lookup,
  found,
  udp_probe,     ///< One byte, which TcpFallback sends and consumes.
  route_notice,  ///< One byte; see SharedSubnet.
  rail_list,     ///< These two are for MultiRailLink.
  rail_probe,
};

/// Whether `datagram`, which is passed to Link::send, is retransmitted unless the peer responds.
inline bool expects_response(Bytes datagram) {
  using enum PacketType;
  const auto type = static_cast<PacketType>(datagram[0]);
  // A rail probe is left out, since it would start a tunnel, which may take another NIC.
  // Data comes through Link::send only after a retransmission timeout.
  return type == handshake || type == data || type == probe || type == ping || type == lookup;
}

/// A *rail* to a peer: one NIC of this host, paired with one of the peer's.
struct RailStatus {
  /// The `path_id` of the two IA addresses.
  static constexpr uint8_t primary_path_id = 1;

  std::string_view interface{};  ///< Valid for as long as the link.
  /// Identifies the pair of addresses that a stream would use. 0 if none is known to work.
  uint8_t path_id = 0;
  bool has_failed = false;
};
using RailStatuses = boost::container::static_vector<RailStatus, max_rail_count>;

/// The receive-buffer space that a datagram occupies, which is the unit of windows. By default each
/// occupies one slot of the maximum verbs MTU, whatever its size.
struct Truesize {
  uint32_t per_datagram = 4096;
  uint32_t per_byte = 0;

  constexpr uint32_t operator()(size_t size) const { return per_datagram + per_byte * size; }
};

/// A secret that two IAs have exchanged in their session, which admits one byte stream.
using StreamToken = std::array<std::byte, 16>;

/// An attempt to open a byte stream. Destroying it cancels the attempt, and is allowed inside the
/// callback. It must not outlive its link.
class PendingStream {
 public:
  virtual ~PendingStream() = default;
};

/// Called once, and never from inside the call that registers it. The stream is null after a
/// failure, or a timeout of a few seconds.
using OnStream = std::function<void(std::unique_ptr<ByteStream>)>;

/// Carries unreliable datagrams between IAs. Every call needs the IA's lock, and none waits for a
/// peer. A link copies what it is given.
class Link {
 public:
  class Receiver {
   public:
    /// `datagram` is valid only during the call.
    virtual void on_datagram(const TransportAddress& from, Bytes datagram) = 0;
    /// ICMP reported that the peer's port is closed. All datagrams from that peer have been
    /// delivered.
    virtual void on_port_closed(const TransportAddress& peer_address) = 0;

   protected:
    ~Receiver() = default;
  };

  /// The result of `try_send`.
  struct SendResult {
    /// Why the remaining datagrams were not sent.
    enum class Status {
      ok,
      buffer_full,  ///< The socket's send buffer is full.
      queue_full,   ///< The interface's queue has overflowed, which is congestion.
      too_large,    ///< The route's MTU has fallen.
    };
    size_t bytes;  ///< The whole datagrams, from the first, that were sent or dropped.
    Status status = Status::ok;
  };

  /// The maximum number of GSO segments in Linux 4.18.
  static constexpr uint32_t max_batch_count = 64;

  virtual ~Link() = default;

  /// Sends or drops `datagrams`, segmented every `size` bytes. A dead peer delays no other traffic.
  virtual void send(const TransportAddress& to, Bytes datagrams, size_t size) = 0;
  void send(const TransportAddress& to, Bytes datagram) { send(to, datagram, datagram.size()); }

  /// Sends a datagram that belongs to no reliable stream. To an IA on this host it uses the local
  /// bypass if possible, which sends no packet and so passes no firewall.
  void send_single(const TransportAddress& to, Bytes datagram) {
    if (!local_bypass_ || !local_bypass_(to, datagram)) send(to, datagram);
  }
  /// `bypass` returns whether it has taken the datagram.
  void set_local_bypass(std::function<bool(const TransportAddress&, Bytes)> bypass) {
    local_bypass_ = std::move(bypass);
  }

  /// Sends data to a responsive peer: at most `max_batch_count` datagrams and 65,487 bytes,
  /// segmented every `size` bytes and never fragmented. The caller keeps what the link does not
  /// accept.
  virtual SendResult try_send(const TransportAddress& to, Bytes datagrams, size_t size) {
    send(to, datagrams, size);
    return {datagrams.size()};
  }

  /// Waits for one connection whose hello has `token`. Returns null if the link has no streams, or
  /// no memory.
  virtual std::unique_ptr<PendingStream> accept_stream(
      const StreamToken& /*token*/, OnStream /*on_stream*/) {  // NOLINT(*-value-param)
    return nullptr;
  }
  /// Connects to `peer` on a rail, and succeeds once it has confirmed `token`. Returns null if the
  /// link has no streams, or if the attempt fails at once.
  virtual std::unique_ptr<PendingStream> connect_stream(
      const TransportAddress& /*peer*/, uint8_t /*rail_index*/, const StreamToken& /*token*/,
      OnStream /*on_stream*/) {  // NOLINT(*-value-param)
    return nullptr;
  }

  /// Lets a link with several NICs find the rails to `peer`. Throws std::bad_alloc.
  virtual void add_session(const TransportAddress& /*peer*/, uint32_t /*local_id*/,
                           uint32_t /*remote_id*/) {}
  virtual void remove_session(uint32_t /*local_id*/) {}
  /// Empty if the two IA addresses are the only path, which then counts as rail 0.
  [[nodiscard]] virtual RailStatuses get_rails(const TransportAddress& /*peer*/) const {
    return {};
  }
  /// Tests which rails work: at once if a stream `has_stalled`, and otherwise only if one may have
  /// become usable.
  virtual void probe_rails(const TransportAddress& /*peer*/, bool /*has_stalled*/) {}
  /// Whether datagrams for `host` leave by the NIC of this link's address.
  virtual bool is_sent_by_own_nic(const Ip& /*host*/) { return true; }

  /// The maximum datagram size of the route to a peer, as far as this host knows.
  virtual uint32_t route_mtu(const TransportAddress& /*peer*/) { return mtu_; }
  /// Drops what is cached about a peer.
  virtual void forget_peer(const TransportAddress& /*peer*/) {}

  /// How many datagrams of this size can wait to be read, from all peers together.
  [[nodiscard]] virtual uint32_t capacity(size_t size) const = 0;
  /// The same, as a truesize.
  [[nodiscard]] virtual uint32_t receive_capacity() const {
    return capacity(mtu_) * truesize_(mtu_);
  }
  /// Whether the receive buffer has overflowed in the last few seconds.
  [[nodiscard]] bool has_recent_overflow() const { return has_recent_overflow_; }
  [[nodiscard]] Truesize truesize() const { return truesize_; }

  /// Whether the datagrams of one `try_send` are segmented by the kernel or the NIC (GSO).
  [[nodiscard]] bool segments() const { return segments_; }
  void stop_segmenting() { segments_ = false; }

  [[nodiscard]] Fabric fabric() const { return fabric_; }
  [[nodiscard]] const TransportAddress& local_address() const { return local_address_; }
  /// The maximum datagram size that the local interface or RDMA port sends without fragmentation.
  [[nodiscard]] uint32_t mtu() const { return mtu_; }
  /// The maximum datagram size that this end accepts by any route.
  [[nodiscard]] virtual uint32_t mtu_limit() const { return mtu_; }
  void set_receiver(Receiver& receiver) { receiver_ = &receiver; }

 protected:
  Fabric fabric_ = Fabric::udp;
  TransportAddress local_address_;
  uint32_t mtu_ = 0;
  Truesize truesize_;
  bool segments_ = false;
  bool has_recent_overflow_ = false;
  Receiver* receiver_ = nullptr;

 private:
  std::function<bool(const TransportAddress&, Bytes)> local_bypass_;
};

}  // namespace dapple
