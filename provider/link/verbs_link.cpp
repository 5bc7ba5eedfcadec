#include "link/verbs_link.h"

#include <netinet/in.h>

#include "base/log.h"

namespace dapple {
namespace {

// A 25 Gb/s port sends a quarter of the send queue in this time. Spinning that long for a slot is
// cheaper than a copy. On a slower or paused port, the datagrams are copied to the backlog.
constexpr Duration max_slot_spin_time = 50us;
// For a caller that has stopped polling: the whole send queue leaves a 25 Gb/s port in this time.
constexpr Duration backlog_retry_interval = 200us;
// Past these limits, datagrams are dropped. The first fits the windows of several peers, the second
// a burst of connection requests to one host.
constexpr size_t max_backlog_bytes = 8 << 20;
constexpr size_t max_unresolved_bytes = 256 << 10;

}  // namespace

VerbsLink::VerbsLink(const Port& port, const Options& options, Progress& progress,
                     Counters& counters, BlockingCalls& calls, Observer& observer)
    : PollSource{2},
      port_{port},
      options_{options},
      progress_{progress},
      counters_{counters},
      calls_{calls},
      observer_{observer},
      queue_pair_{port, options, progress, counters} {}

Result<void> VerbsLink::open() {
  auto domain = make_domain(*port_.context);
  if (!domain) return forward_error(domain);
  domain_ = std::move(*domain);
  ah_cache_.emplace(*domain_, port_, options_, calls_,
                    std::bind_front(&VerbsLink::on_resolved, this));
  if (auto opened = queue_pair_.open(*domain_); !opened) return opened;
  fabric_ = port_.fabric;
  on_port_changed();
  progress_.add(*this);
  return {};
}

void VerbsLink::on_port_changed() {
  local_address_ = make_transport_address(port_, queue_pair_.number());
  mtu_ = mtu_to_bytes(port_.mtu) - prefix().size();
  queue_pair_.check_partition();
  ah_cache_->forget_all();
}

/// EFA reports no source GID (`efa_process_cqe`), so there each datagram starts with it.
Bytes VerbsLink::prefix() const {
  return fabric_ == Fabric::efa ? bytes_of(local_address_.ip) : Bytes{};
}

void VerbsLink::send(const TransportAddress& to, Bytes datagrams, size_t size) {
  expect_traffic();
  const std::shared_ptr<AddressHandleEntry>& ah_entry = ah_cache_->get_entry(to);
  if (ah_entry->state == AddressHandleEntry::State::failed || size > mtu_) {
    ++counters_.dropped_send_failed;
    return;
  }
  if (ah_entry->state == AddressHandleEntry::State::ready && backlog_.empty()) {
    datagrams = post_with_spin(ah_entry, to.qpn, datagrams, size);
  }
  if (!datagrams.empty()) defer(ah_entry, to.qpn, datagrams, size);
}

/// Returns the datagrams that found no free send slot.
Bytes VerbsLink::post_with_spin(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn,
                                Bytes datagrams, size_t size) {
  datagrams = queue_pair_.send(ah_entry, qpn, prefix(), datagrams, size);
  if (datagrams.empty()) return {};
  const Time limit = Clock::now() + max_slot_spin_time;
  while (!datagrams.empty() && Clock::now() < limit) {
    datagrams = queue_pair_.send(ah_entry, qpn, prefix(), datagrams, size);
  }
  return datagrams;
}

void VerbsLink::defer(const std::shared_ptr<AddressHandleEntry>& ah_entry, uint32_t qpn,
                      Bytes datagrams, size_t size) try {
  const auto enqueue = [&](auto& queue, size_t& bytes, size_t max_bytes) {
    if (bytes >= max_bytes) {
      ++counters_.dropped_send_failed;
      return;
    }
    queue.push_back({ah_entry, qpn, size, {datagrams.begin(), datagrams.end()}});
    bytes += datagrams.size();
  };
  if (ah_entry->state == AddressHandleEntry::State::resolving) {
    UnresolvedSends& waiting = unresolved_[ah_entry.get()];
    return enqueue(waiting.sends, waiting.bytes, max_unresolved_bytes);
  }
  enqueue(backlog_, backlog_bytes_, max_backlog_bytes);
  progress_.scheduler().schedule_if_earlier(retry_backlog_, Clock::now() + backlog_retry_interval);
} catch (const std::bad_alloc&) {
  ++counters_.dropped_send_failed;
}

void VerbsLink::on_resolved(const std::shared_ptr<AddressHandleEntry>& ah_entry) {
  const auto waiting = unresolved_.extract(ah_entry.get());
  if (waiting.empty()) return;
  if (ah_entry->state == AddressHandleEntry::State::failed) {
    counters_.dropped_send_failed += waiting.mapped().sends.size();
    return;
  }
  for (DeferredSend& deferred : waiting.mapped().sends) {
    backlog_.push_back(std::move(deferred));
    backlog_bytes_ += backlog_.back().bytes.size();
  }
  expect_traffic();
  send_backlog();
}

void VerbsLink::send_backlog() {
  for (; !backlog_.empty(); backlog_.pop_front()) {
    DeferredSend& next = backlog_.front();
    const Bytes rest = queue_pair_.send(next.ah_entry, next.qpn, prefix(),
                                        Bytes{next.bytes}.subspan(next.sent), next.size);
    next.sent = next.bytes.size() - rest.size();
    if (!rest.empty()) {
      return progress_.scheduler().schedule_if_earlier(retry_backlog_,
                                                       Clock::now() + backlog_retry_interval);
    }
    backlog_bytes_ -= next.bytes.size();
  }
}

TransportAddress VerbsLink::get_source_address(
    const DatagramQueuePair::ReceivedDatagram& received) const {
  // These are offsets into the 40 bytes that precede a datagram.
  constexpr size_t source_gid = 8;
  constexpr size_t ipv4_protocol = 29;
  constexpr size_t ipv4_source = 32;
  const auto& [completion, grh, payload] = received;
  if (fabric_ == Fabric::efa) return {load<Ip>(payload.data()), completion.src_qp};
  TransportAddress from{{}, completion.src_qp};
  const bool has_grh = (completion.wc_flags & IBV_WC_GRH) != 0;
  if (fabric_ == Fabric::infiniband) {
    from.lid = completion.slid;
    // With global routing, every datagram has the header, and it tells nothing about the sender.
    from.needs_grh = has_grh && (port_.needs_grh || !options_.global_routing);
  }
  if (!has_grh) return from;
  // RoCE v2 over IPv4 leaves an IP header in the last 20 bytes, and the first 20 undefined.
  // RoCE v1 and IPv6 have a whole header, which ends in our GID.
  const bool ipv4 = fabric_ == Fabric::roce && grh[ipv4_protocol] == std::byte{IPPROTO_UDP} &&
                    load<Ip>(grh + source_gid + sizeof(Ip)) != port_.gid;
  from.ip = ipv4 ? Ip::from_v4(load<Be32>(grh + ipv4_source)) : load<Ip>(grh + source_gid);
  return from;
}

void VerbsLink::deliver(const DatagramQueuePair::ReceivedDatagram& received) {
  if (received.payload.size() < prefix().size()) {
    ++counters_.dropped_malformed;
    return;
  }
  receiver_->on_datagram(get_source_address(received), received.payload.subspan(prefix().size()));
}

/// One failed request stops a UD queue pair.
void VerbsLink::restart() {
  const TransportAddress before = local_address_;
  if (const auto restarted = queue_pair_.restart(); !restarted) {
    log::error("{}: the UD queue pair has failed and cannot be replaced: {}", port_.device,
               restarted.error().message);
    return observer_.on_link_failed();
  }
  if (queue_pair_.number() == before.qpn || queue_pair_.number() == 0) return;
  log::error("{}: the UD queue pair has failed, and this device cannot restart one", port_.device);
  // These would come from the new QPN, which peers do not know.
  unresolved_.clear();
  backlog_.clear();
  backlog_bytes_ = 0;
  local_address_.qpn = queue_pair_.number();
  observer_.on_link_address_changed(before);
}

bool VerbsLink::poll() {
  if (queue_pair_.has_failed()) [[unlikely]] {
    restart();
  }
  if (!backlog_.empty()) [[unlikely]] {
    send_backlog();
  }
  return queue_pair_.receive([this](const auto& received) { deliver(received); });
}

}  // namespace dapple
