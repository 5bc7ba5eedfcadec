#include "cm/handshake/manager.h"

#include <algorithm>

#include "base/log.h"
#include "base/no_cancel.h"

namespace dapple::cm {
namespace {

/// The hash excludes the session id, since a peer that was reset retransmits with a new one.
uint64_t hash_request(const TransportAddress& from, const Message& request) {
  const uint64_t ports = uint64_t{request.source_port} << 16 | request.target_port;
  return mix(mix(from.hash(), uint64_t{request.dapple.attempt} << 32 | request.source_id), ports);
}

uint64_t hash_active_connection(const TransportAddress& peer, uint32_t own_id) {
  return mix(~peer.hash(), own_id);
}

}  // namespace

Manager::Manager(const Services& services, Peers& peers, const DataPaths& paths)
    : services_{services},
      peers_{peers},
      paths_{paths},
      last_port_{static_cast<uint16_t>(services.random.id())} {}

Manager::~Manager() = default;

bool Manager::listen(uint64_t qualifier, Listener& listener) {
  return listeners_.emplace(qualifier, &listener).second;
}

Listener* Manager::find_listener(uint64_t qualifier) const {
  const auto found = listeners_.find(qualifier);
  return found == listeners_.end() ? nullptr : found->second;
}

bool Manager::is_drained() const { return context_.closing_count == 0 && paths_.is_drained(); }

Manager::OwnedConnection& Manager::create_connection(uint64_t qualifier) {
  // OFA's provider identifies a connection by the low 16 bits, which must not be 0.
  for (;;) {
    if (++last_port_ == 0) continue;
    const uint32_t id = (services_.random.id() & 0xffff0000) | last_port_;
    const auto [iterator, is_inserted] = connections_.try_emplace(id, context_, id, qualifier);
    if (is_inserted) return iterator->second;
  }
}

void Manager::on_finished(Connection& connection, bool was_established) {
  const auto entry = connections_.find(connection.id());
  const uint64_t key = connection.active()
                           ? hash_active_connection(connection.peer_address(), connection.id())
                           : entry->second.request_key;
  // The active side needs time-wait only to respond to duplicates of the reply that established it.
  const bool needs_time_wait = !connection.active() || was_established;
  if (!connection.active()) by_request_.erase(key);
  connections_.erase(entry);
  if (!needs_time_wait) return;
  time_wait_.add(key, services_.scheduler.now());
  if (!time_wait_timer_.is_linked()) expire_time_wait();
}

void Manager::expire_time_wait() {
  time_wait_.expire(services_.scheduler.now());
  if (time_wait_.size() != 0)
    services_.scheduler.schedule_timer(time_wait_timer_, time_wait_.next_expiry() + 1s);
}

Result<Connection*> Manager::connect(EndpointCallbacks& endpoint, const Target& target,
                                     uint64_t qualifier, Duration timeout, Bytes private_data) {
  const Time deadline = timeout == Duration::max() ? never : services_.scheduler.now() + timeout;
  Connection& connection = create_connection(qualifier).connection;
  try {
    const auto result = connection.connect(endpoint, target, deadline, private_data);
    if (result) return &connection;
    connections_.erase(connection.id());
    return forward_error(result);
  } catch (const std::bad_alloc&) {
    connections_.erase(connection.id());
    throw;
  }
}

bool Manager::receive(const TransportAddress& from, Bytes datagram) {
  const auto parsed = parse(datagram, services_.link.fabric());
  if (!parsed) return false;
  const CancelDisableGuard no_cancel;
  ++services_.counters.ia[get_opcode_counters(parsed->message.get_opcode()).received];
  // Connections that ended in this same batch of datagrams get their events before this message has
  // any effect.
  services_.scheduler.run_pending_tasks();
  if (const auto mismatch = authenticator_.check(from, *parsed)) {
    on_mismatch(from, parsed->message, *mismatch);
  } else if (parsed->message.get_opcode() == CmOpcode::req) {
    on_request(from, *parsed);
  } else if (Connection* connection = find_connection(from, parsed->message)) {
    connection->on_message(*parsed);
  } else {
    on_unknown_connection(from, parsed->message);
  }
  services_.scheduler.run_pending_tasks();
  return true;
}

Connection* Manager::find_connection(const TransportAddress& from, const Message& message) {
  if (const auto found = connections_.find(message.target_id); found != connections_.end()) {
    Connection& connection = found->second.connection;
    return connection.peer_address() == from ? &connection : nullptr;
  }
  if (message.target_id != 0) return nullptr;
  // An active side that aborts may not know the passive side's id yet.
  if (const auto found = by_request_.find(hash_request(from, message));
      found != by_request_.end()) {
    return found->second;
  }
  if (message.is_from_dapple()) return nullptr;
  // If it has no listener, OFA's provider names the connection in its rejection by the port alone.
  for (PeerObserver& user : peers_.find_or_create(from).observers) {
    auto& connection = static_cast<Connection&>(user);
    if (connection.active() && static_cast<uint16_t>(connection.id()) == message.target_port) {
      return &connection;
    }
  }
  return nullptr;
}

void Manager::on_mismatch(const TransportAddress& from, const Message& message, Mismatch mismatch) {
  // An active side that cannot verify the challenge responds with a rejection whose target id is 0.
  const bool is_challenge_rejection = message.get_opcode() == CmOpcode::provider_rej &&
                                      message.target_id == 0 &&
                                      message.dapple.reason == Reason::wrong_key;
  if (message.get_opcode() == CmOpcode::req || is_challenge_rejection) {
    log::warn("rejecting a connection from {}: {}", from.describe(services_.link.fabric()),
              describe_mismatch(mismatch));
  } else if (Connection* connection = find_connection(from, message)) {
    connection->on_mismatch(mismatch);
  } else {
    ++services_.counters.dropped_unknown_connection;
  }
}

void Manager::on_unknown_connection(const TransportAddress& from, const Message& message) {
  if (message.get_opcode() == CmOpcode::dreq) {
    authenticator_.respond(from, message, CmOpcode::drep, Reason::none);
  } else if (message.needs_rejection_ack()) {
    authenticator_.respond(from, message, CmOpcode::provider_rej, Reason::none);
  } else if (message.get_opcode() != CmOpcode::rep) {
    ++services_.counters.dropped_unknown_connection;
  } else if (time_wait_.contains(hash_active_connection(from, message.target_id))) {
    authenticator_.respond(from, message, CmOpcode::rtu, Reason::none);
  } else {
    authenticator_.respond(from, message, CmOpcode::provider_rej, Reason::unknown_connection);
  }
}

Listener* Manager::match_listener(const Message& request, uint64_t& qualifier) const {
  qualifier =
      request.is_from_dapple() ? uint64_t{request.dapple.qualifier} : uint64_t{request.target_port};
  if (Listener* listener = find_listener(qualifier);
      listener != nullptr || request.is_from_dapple()) {
    return listener;
  }
  // OFA sends only a qualifier's low 16 bits.
  const auto found = std::ranges::find_if(listeners_, [&](const auto& entry) {
    return static_cast<uint16_t>(entry.first) == request.target_port;
  });
  if (found == listeners_.end()) return nullptr;
  qualifier = found->first;
  return found->second;
}

void Manager::on_request(const TransportAddress& from, const ParsedMessage& parsed) {
  const Message& request = parsed.message;
  const uint64_t key = hash_request(from, request);
  const auto challenge = [&] {
    authenticator_.respond(from, request, CmOpcode::challenge, Reason::none);
  };
  if (request.signing == Signing::withheld) return challenge();
  if (const auto found = by_request_.find(key); found != by_request_.end()) {
    ++services_.counters.ia[DCNT_IA_CM_ERR_REQ_DUP];
    return found->second->respond_to_request();
  }
  const auto reject = [&](Reason reason) {
    authenticator_.respond(from, request, CmOpcode::provider_rej, reason);
  };
  // OFA's provider reuses its ids, but marks every retransmission.
  if (time_wait_.contains(key) && (request.is_from_dapple() || request.retransmissions != 0)) {
    return reject(Reason::unknown_connection);
  }
  if (!authenticator_.has_valid_cookie(parsed, time_wait_.get_last_evicted_time()))
    return challenge();

  const TransportAddress& local_address = services_.link.local_address();
  if (request.is_from_dapple() &&
      (request.target_qpn != local_address.qpn || request.target.lid != local_address.lid ||
       (!request.target.gid.empty() && request.target.gid != local_address.ip))) {
    return reject(Reason::wrong_target);
  }
  if (const uint16_t tag = request.target.get_host_tag();
      tag != 0 && services_.host_tag != 0 && tag != services_.host_tag) {
    log::warn(
        "rejecting a connection from {}: it is meant for another host or container that also has "
        "the address {}",
        from.describe(Fabric::udp), local_address.describe(Fabric::udp));
    return reject(Reason::duplicate_address);
  }
  uint64_t qualifier = 0;
  Listener* listener = match_listener(request, qualifier);
  if (listener == nullptr) {
    // A request can arrive before its listener exists. OFA's provider treats a rejection as final,
    // so its first transmission is ignored.
    if (request.is_from_dapple() || request.retransmissions != 0) reject(Reason::no_listener);
    return;
  }
  const auto reject_as_busy = [&] {
    log::warn("rejecting connections: {} requests wait for dat_cr_accept or dat_cr_reject",
              context_.half_open_count);
    reject(Reason::busy);
  };
  if (context_.half_open_count >= max_half_open_count + reserved_half_open_count)
    return reject_as_busy();

  Peer* peer = request.is_from_dapple()
                   ? peers_.pair(from, request.dapple.source_session, request.dapple.target_session,
                                 request.dapple.packet_size)
                   : &peers_.find_or_create(from);
  if (peer == nullptr) return;
  if (context_.half_open_count >= max_half_open_count &&
      peer->half_open_count >= max_half_open_count_for_reserve) {
    return reject_as_busy();
  }
  OwnedConnection& entry = create_connection(qualifier);
  entry.request_key = key;
  Connection& connection = entry.connection;
  try {
    connection.on_request(from, parsed, *peer);
    by_request_.emplace(key, &connection);
    if (listener->on_request(connection)) {
      if (request.dapple.reason == Reason::mra_requested) connection.respond_to_request();
      return;
    }
  } catch (const std::bad_alloc&) {
    ++services_.counters.dropped_no_room;
  }
  by_request_.erase(key);
  connections_.erase(connection.id());
  reject(Reason::busy);
}

}  // namespace dapple::cm
