#include "link/udp_sender.h"

#include <cerrno>

#include "base/log.h"

namespace dapple {
namespace {

// The kernel doubles this. It keeps a 25 Gbit/s NIC busy between two attempts. A larger buffer
// would only lengthen the interface's queue and starve TCP, which queues little there.
constexpr int requested_send_buffer = 208 << 10;
// While datagrams for dead hosts fill the control socket, hosts that have not responded may use a
// quarter of the data socket: one datagram each, and a few more while such hosts are few.
constexpr uint32_t overflow_for_all_hosts = 128;
constexpr uint32_t overflow_for_repeats = 32;
constexpr uint32_t overflow_for_each_host = 4;
// By then ARP has timed out, and the kernel has freed those datagrams.
constexpr Duration overflow_lifetime = 3s;

}  // namespace

UdpSender::UdpSender(const UdpSocket& data_socket, UdpSocket control_socket, Counters& counters,
                     std::optional<SharedSubnet> shared_subnet)
    : data_socket_{data_socket},
      control_socket_{std::move(control_socket)},
      counters_{counters},
      shared_subnet_{std::move(shared_subnet)} {
  data_socket_.set_option(SOL_SOCKET, SO_SNDBUF, requested_send_buffer);
  data_socket_.disable_fragmentation();
  control_socket_.set_option(SOL_SOCKET, SO_SNDBUF, 4 << 20);
}

/// The option applies to all destinations, and would make those on this host unreachable.
[[gnu::noinline]] void UdpSender::select_interface(const Ip& host) {
  const bool is_needed = overrides_route(host);
  if (std::exchange(is_interface_selected_, is_needed) == is_needed) return;
  const unsigned index = is_needed ? data_socket_.interface_index() : 0;
  data_socket_.set_output_interface(index);
  control_socket_.set_output_interface(index);
}

void UdpSender::send(const TransportAddress& to, Bytes datagram) {
  if (shared_subnet_) {
    select_interface(to.ip);
    if (datagram[0] == bytes_of(PacketType::handshake)[0] && shared_subnet_->needs_notice(to.ip)) {
      control_socket_.send_or_drop(to, bytes_of(PacketType::route_notice));
    }
  }
  int error = control_socket_.send(to, datagram);
  if (error == EAGAIN && may_overflow(to.ip))
    error = send_on_data_socket(to, datagram, datagram.size());
  if (error != 0) return on_dropped(to, error);
  ++counters_.packets_sent;
}

bool UdpSender::may_overflow(const Ip& host) try {
  if (const Time now = Clock::now(); now >= overflow_expiry_) {
    overflow_.clear();
    unacknowledged_overflow_count_ = 0;
    overflow_expiry_ = now + overflow_lifetime;
  }
  Overflow& use = overflow_[host.bytes];
  if (use.has_responded) return true;
  const uint32_t limit =
      use.unacknowledged_count == 0 ? overflow_for_all_hosts : overflow_for_repeats;
  if (use.unacknowledged_count == overflow_for_each_host || unacknowledged_overflow_count_ >= limit)
    return false;
  ++use.unacknowledged_count;
  ++unacknowledged_overflow_count_;
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void UdpSender::mark_responsive(const Ip& host) {
  if (Clock::now() >= overflow_expiry_) return overflow_.clear();
  const auto found = overflow_.find(host.bytes);
  if (found == overflow_.end()) return;
  unacknowledged_overflow_count_ -= std::exchange(found->second.unacknowledged_count, 0);
  found->second.has_responded = true;
}

/// Makes one send, segmented if there are several datagrams. Returns 0 or an errno.
int UdpSender::send_on_data_socket(const TransportAddress& to, Bytes datagrams, size_t size) {
  const auto attempt = [&] {
    return datagrams.size() > size ? data_socket_.send_segmented(to, datagrams, size)
                                   : data_socket_.send(to, datagrams);
  };
  const int error = attempt();
  if (error == 0 || error == EAGAIN || error == ENOBUFS) return error;
  // The error may come from an ICMP message about another peer, in which case nothing was sent.
  failed_ = true;
  return attempt();
}

[[gnu::flatten]] Link::SendResult UdpSender::try_send(const TransportAddress& to, Bytes datagrams,
                                                      size_t size, bool segmented) {
  if (shared_subnet_) [[unlikely]] {
    select_interface(to.ip);
    shared_subnet_->warn_if_misrouted(to.ip);
  }
  if (!segmented || datagrams.size() <= size) return send_unsegmented(to, datagrams, size);
  const int error = send_on_data_socket(to, datagrams, size);
  if (error == 0) {
    counters_.packets_sent += (datagrams.size() + size - 1) / size;
    return {datagrams.size()};
  }
  if (error == EAGAIN) return {0, Link::SendResult::Status::buffer_full};
  // EIO means a NIC without checksum offload. Other errors concern this route or are transient, and
  // a queue that cannot take the whole batch may take part of it.
  cannot_segment_ |= error == EIO;
  return send_unsegmented(to, datagrams, size);
}

Link::SendResult UdpSender::send_unsegmented(const TransportAddress& to, Bytes datagrams,
                                             size_t size) {
  using enum Link::SendResult::Status;
  size_t done = 0;
  while (done < datagrams.size()) {
    const Bytes rest = datagrams.subspan(done);
    if (const size_t count = rest.size() > size ? data_socket_.send_each(to, rest, size) : 0) {
      counters_.packets_sent += count;
      done += std::min(rest.size(), count * size);
      continue;
    }
    // sendmmsg does not report why it stopped, so the next datagram is sent alone to get the error.
    failed_ |= rest.size() > size;
    const Bytes one = rest.first(std::min(size, rest.size()));
    const int error = send_on_data_socket(to, one, size);
    if (error == EAGAIN) return {done, buffer_full};
    if (error == ENOBUFS) return {done, queue_full};
    if (error == EMSGSIZE) return {done, too_large};
    if (error == 0) {
      ++counters_.packets_sent;
    } else {
      on_dropped(to, error);
    }
    done += one.size();
  }
  return {done};
}

[[gnu::noinline]] void UdpSender::on_dropped(const TransportAddress& to, int error) {
  ++counters_.dropped_send_failed;
  const bool is_transient = error == EAGAIN || error == ENOBUFS || error == ECONNREFUSED;
  if (is_transient || std::exchange(last_error_, error) == error) return;
  const auto write_line = [&](auto writer) {
    writer("cannot send from {} to {}: {}; check routes and firewall",
           data_socket_.local_address().ip.to_string(), to.describe(Fabric::udp),
           get_errno_text(error));
  };
  warns_of_errors_ ? write_line(log::warn) : write_line(log::info);
}

}  // namespace dapple
