#include "test/sim/endpoint.h"

#include <algorithm>

namespace dapple::sim {
namespace {

constexpr uint32_t word_size = sizeof(uint64_t);

bool has_equal_bytes(Bytes one, const std::byte* other) {
  return one.empty() || std::memcmp(one.data(), other, one.size()) == 0;
}

bool is_send(Op op) { return op == Op::send || op == Op::send_invalidate; }
bool is_atomic(Op op) { return op == Op::fetch_add || op == Op::compare_swap; }
bool changes_memory(Op op) { return !is_send(op) && op != Op::read; }

/// Takes the fast path of shared memory where an endpoint would.
bool try_post_short(Channel& channel, const WorkRequest& work) {
  auto* shm_channel = dynamic_cast<shm::ShmChannel*>(&channel);
  if (shm_channel == nullptr || !work.is_fast_path(work.op)) return false;
  const uint64_t address = work.segments()->addr;
  if (work.op == Op::send) return shm_channel->try_post_short<Op::send>(work, address);
  if (work.op == Op::write) return shm_channel->try_post_short<Op::write>(work, address);
  return work.op == Op::write_immediate &&
         shm_channel->try_post_short<Op::write_immediate>(work, address);
}

}  // namespace
WorkRequest& fill_work_request(WorkQueue& queue, Op op, uint64_t cookie, Bytes buffer,
                               uint32_t split_offset, uint32_t key) {
  WorkRequest& work = queue.next();
  work = {cookie, static_cast<uint32_t>(buffer.size()), 0, op, 0, 0, 0, 0, 0, 0};
  for (const Bytes segment : {buffer.first(split_offset), buffer.subspan(split_offset)}) {
    if (segment.empty()) continue;
    work.segments()[work.count++] = {reinterpret_cast<uintptr_t>(segment.data()),
                                     static_cast<uint32_t>(segment.size()), key};
  }
  return work;
}

Bytes get_random_bytes(size_t offset, size_t size) {
  static const auto words = [] {
    std::vector<uint64_t> all((2 << 20) / word_size);
    std::ranges::generate(all, Random{1});
    return all;
  }();
  return std::as_bytes(std::span{words}).subspan(offset, size);
}

void ReceivePool::post(uint32_t key) {
  auto& buffer = buffers_[next_cookie_] = std::make_unique_for_overwrite<std::byte[]>(size_);
  fill_work_request(queue_, Op::receive, next_cookie_, {buffer.get(), size_},
                    next_cookie_ % 2 * size_ / 3, key);
  ++next_cookie_;
  queue_.push();
}

std::unique_ptr<std::byte[]> ReceivePool::take(uint64_t cookie) {
  auto node = buffers_.extract(cookie);
  return node ? std::move(node.mapped()) : nullptr;
}

SharedPool::SharedPool(const Zone& zone, uint32_t depth, uint32_t size)
    : pool{receives.waiting, size} {
  receives.zone = &zone;
  receives.waiting = {depth, 2};
  while (!receives.waiting.full()) pool.post();
}

void EventSink::on_event() {
  DAT_EVENT event{};
  pop(event, nullptr);
  on_completion(event);
}

Endpoint::Endpoint(Host& local_host, Owner& owner, const EndpointConfig& config,
                   uint32_t max_length, SharedPool* srq)
    : EndpointQueues{local_host.regions},
      host{local_host},
      simulator_{local_host.simulator},
      owner_{owner},
      config_{config},
      max_length_{max_length},
      srq_{config.uses_srq ? srq : nullptr},
      memory_(max_length + 2 * margin),
      model_(memory_.size()) {
  zone = &host.zone;
  requests = {std::max(config.depth, 1U), 2};
  receives = {std::max(config.depth, 1U), 2};
  request_events = receive_events = this;
  if (srq_ != nullptr) shared = &srq_->receives;
  local_segment_key_ = add_key(*regions.find(local_key));
  add_window_key();
}

uint32_t Endpoint::add_key(Region region) {
  do {
    region.key = static_cast<uint32_t>(simulator_.random()) | 2;
  } while (!regions.add(region));
  return region.key;
}

void Endpoint::add_window_key() {
  const auto start = reinterpret_cast<uintptr_t>(window());
  key_ = add_key({start, max_length_, zone, 0, 0, access_flag::remote, nullptr, this});
}

/// Rebinds the window, as dat_rmr_bind does. The peer's later requests use the new key.
void Endpoint::replace_window_key() {
  revoked = true;
  regions.remove(key_);
  add_window_key();
}

void Endpoint::change_random_key() {
  if (connection_ == nullptr || !revoked_snapshot_.empty()) return;
  const uint64_t which = simulator_.draw_below(5);
  simulator_.trace("{}: {:x} changes key {}", host.address(), connection_->id(), which);
  if (which == 0) return replace_window_key();
  if (which == 1) {
    revoked = true;
    regions.remove(key_);
    revoked_snapshot_ = memory_;
  } else if (which == 2) {
    revoked = true;
    regions.remove(std::exchange(local_segment_key_, add_key(*regions.find(local_key))));
  } else {
    // No request uses this key, but its removal makes the provider check all keys again.
    regions.remove(add_key({}));
  }
}

Endpoint::~Endpoint() {
  receive_events = request_events = nullptr;
  if (connection_ != nullptr) connection_->abandon();
}

void Endpoint::connect(uint32_t address, uint64_t qualifier, Duration timeout, Bytes private_data) {
  const Target target{Target::Kind::adapter, Host::get_transport_address(address), Fabric::udp};
  begin(*host.protocols->manager.connect(*this, target, qualifier, timeout, private_data).value());
}

void Endpoint::accept(cm::Connection& request, Endpoint& active, Bytes private_data) {
  peer_ = &active;
  active.peer_ = this;
  simulator_.require(request.accept(*this, private_data).has_value(), "a request can be accepted");
  begin(request);
}

void Endpoint::begin(cm::Connection& connection) {
  simulator_.trace("{}: {:x} begins", host.address(), connection.id());
  is_started_ = true;
  connection_ = &connection;
  for (uint32_t i = 0; srq_ == nullptr && i < config_.depth; ++i) post_receive();
  if (config_.close_delay)
    host.call_after(*config_.close_delay, [this] { close(config_.close_mode); });
}

void Endpoint::close(EndpointConfig::CloseMode mode) {
  if (connection_ == nullptr || mode == EndpointConfig::CloseMode::by_peer) return;
  simulator_.trace("{}: {:x} closes in mode {}", host.address(), connection_->id(),
                   static_cast<int>(mode));
  has_closed = true;
  is_closed_abruptly_ |= mode != EndpointConfig::CloseMode::graceful;
  if (mode != EndpointConfig::CloseMode::free)
    return connection_->disconnect(mode == EndpointConfig::CloseMode::graceful);
  std::exchange(connection_, nullptr)->abandon();
  if (shared != nullptr) flush_receives();
  freed_ = true;
  regions.remove(key_);
}

void Endpoint::on_established(cm::Connection& connection, Bytes private_data) {
  simulator_.trace("{}: {:x} is established", host.address(), connection.id());
  simulator_.require(!established && !outcome && !freed_, "an end is established once");
  established = true;
  owner_.on_established(*this, private_data);
  is_step_scheduled_ = true;
  host.call_after(config_.start_delay + simulator_.draw_log_uniform(config_.max_pause),
                  [this] { step(); });
}

void Endpoint::on_ended(cm::Connection& connection, cm::Outcome result, Bytes private_data) {
  simulator_.trace("{}: {:x} has outcome {}", host.address(), connection.id(),
                   static_cast<int>(result));
  simulator_.require(connection_ == &connection, "an end has one outcome, unless it is freed");
  outcome = result;
  connection_ = nullptr;
  flush_requests();
  flush_receives();
  owner_.on_ended(*this, result, private_data);
}

void Endpoint::schedule_step() {
  if (connection_ == nullptr || !established || std::exchange(is_step_scheduled_, true)) return;
  host.call_after(simulator_.draw_log_uniform(config_.max_pause), [this] { step(); });
}

void Endpoint::step() {
  is_step_scheduled_ = false;
  const auto may_post = [&] {
    return connection_ != nullptr && !has_closed && peer_ != nullptr && !requests.full() &&
           posted_.size() < config_.requests;
  };
  for (uint64_t burst = 1 + simulator_.draw_log_uniform(config_.depth); burst != 0 && may_post();
       --burst) {
    post_request();
    host.scheduler.run_pending_tasks();
  }
  // Key changes occur while the requests just posted are in flight, in either direction.
  if (peer_ != nullptr && key_changes_ < config_.key_changes && simulator_.draw_bool(0.3)) {
    ++key_changes_;
    Endpoint& end = simulator_.draw_bool(0.5) ? *this : *peer_;
    end.host.call_after(simulator_.draw_log_uniform(2 * simulator_.fault_rates.latency + 20us),
                        [&end] { end.change_random_key(); });
  }
  if (may_post()) return schedule_step();
  if (has_closed || config_.close_delay || peer_ == nullptr) return;
  if (config_.close_mode == EndpointConfig::CloseMode::graceful
          ? posted_.size() == config_.requests
          : is_finished() && peer_->is_finished()) {
    close(config_.close_mode);
  }
}

Endpoint::Request Endpoint::draw_request() {
  using enum Op;
  Op op = config_.fixed_op
              ? *config_.fixed_op
              : simulator_.draw_choice({send, send, send, write, write, write_immediate, read, read,
                                        fetch_add, compare_swap});
  if (config_.key_changes != 0 && simulator_.draw_bool(0.03)) op = send_invalidate;
  Request request{op, {}};
  const auto length =
      static_cast<uint32_t>(is_atomic(op)               ? word_size
                            : config_.length            ? *config_.length
                            : simulator_.draw_bool(0.3) ? simulator_.draw_below(max_length_ + 1)
                                                        : simulator_.draw_log_uniform(max_length_));
  if (!is_send(op)) {
    const auto offset = static_cast<uint32_t>(simulator_.draw_below(max_length_ - length + 1));
    request.remote = {is_atomic(op) ? offset & -word_size : offset, length};
  }
  if (fills_segments(op)) {
    request.result.resize(length);
  } else {
    request.payload = get_random_bytes(simulator_.draw_below(1 << 16), length);
  }
  return request;
}

void Endpoint::post_request() {
  Request request = draw_request();
  const bool bad = !expected_to_fail && request.op != Op::send_invalidate &&
                   simulator_.draw_bool(config_.invalid_request_rate);
  if (bad && request.op == Op::send) request.payload = get_random_bytes(0, max_length_ + 1);
  const Bytes local = fills_segments(request.op) ? Bytes{request.result} : request.payload;
  WorkRequest& work = fill_work_request(
      requests, request.op, posted_.size(), local,
      simulator_.draw_bool(0.3) ? simulator_.draw_below(local.size() + 1) : 0, local_segment_key_);
  work.remote_key = peer_->key_;
  work.remote_address = reinterpret_cast<uintptr_t>(peer_->window()) + request.remote.offset;
  work.operand = posted_.size();
  if (bad && !local.empty()) corrupt(request, work);
  if (expected_to_fail && request.status == DAT_DTO_SUCCESS) request.status = DAT_DTO_ERR_FLUSHED;
  if (!expected_to_fail) apply_to_model(request, work);
  simulator_.trace("{}: {:x} posts {}: op {}, {} bytes, for status {}", host.address(),
                   connection_->id(), posted_.size(), static_cast<int>(request.op), local.size(),
                   static_cast<int>(request.status));
  posted_.push_back(std::move(request));
  validate_lkeys(work);
  if (try_post_short(*connection_->channel(), work)) return;
  requests.push();
  connection_->channel()->post_request(work);
}

void Endpoint::corrupt(Request& request, WorkRequest& work) {
  expected_to_fail = true;
  request.status = DAT_DTO_ERR_REMOTE_ACCESS;
  if (simulator_.draw_bool(0.25)) {
    work.segments()[0].lkey = 0;
    request.status = DAT_DTO_ERR_LOCAL_PROTECTION;
  } else if (request.op == Op::send) {
    request.status = DAT_DTO_ERR_REMOTE_RESPONDER;
  } else if (simulator_.draw_bool(0.5)) {
    work.remote_key = simulator_.draw_choice({0U, local_key});
  } else {
    work.remote_address += max_length_ - request.remote.offset - work.length + 1;
  }
}

void Endpoint::apply_to_model(Request& request, WorkRequest& work) {
  // Only a fence keeps a request from overtaking a read.
  const bool overtakes = changes_memory(request.op) &&
                         std::any_of(posted_.begin() + completed_, posted_.end(), [&](auto& other) {
                           return other.op == Op::read && other.remote.overlaps(request.remote);
                         });
  if (overtakes || simulator_.draw_bool(0.05)) work.flags = DAT_COMPLETION_BARRIER_FENCE_FLAG;
  if (needs_receive(request.op)) messages_.push_back(posted_.size());
  request.messages = messages_.size();

  std::byte* target = model_.data() + margin + request.remote.offset;
  request.expected.assign(target, target + request.result.size());
  if (is_atomic(request.op)) {
    const auto prior = load<uint64_t>(target);
    work.operand = simulator_.draw_bool(0.5) ? prior : simulator_.random();
    work.swap = simulator_.random();
    const uint64_t swapped = work.operand == prior ? work.swap : prior;
    store(target, request.op == Op::fetch_add ? prior + work.operand : swapped);
  } else if (changes_memory(request.op)) {
    copy_bytes(target, request.payload.data(), request.payload.size());
  }
}

void Endpoint::post_receive() {
  host.call_after(simulator_.draw_log_uniform(config_.receive_delay), [this] {
    if (srq_ != nullptr) {
      srq_->pool.post();
      srq_->receives.on_posted();
    } else if (connection_ != nullptr) {
      receive_pool_.post(local_segment_key_);
      WorkRequest& receive = receives.at(receives.tail() - 1);
      if (receives.size() > credit_update_threshold && receive_observer != nullptr)
        receive_observer->post_receive(receive);
    }
  });
}

void Endpoint::on_completion(const DAT_EVENT& event) {
  simulator_.require(!freed_, "nothing completes on a freed endpoint");
  const DAT_DTO_COMPLETION_EVENT_DATA& done = event.event_data.dto_completion_event_data;
  const int operation = done.operation;
  if (operation != DAT_DTO_RECEIVE && operation != DAT_DTO_RECEIVE_WITH_INVALIDATE &&
      operation != DAT_IB_DTO_RECV_IMMED) {
    return on_request_done(done);
  }
  const auto* extension = reinterpret_cast<const std::byte*>(event.event_extension_data);
  on_receive_done(done, load<DAT_IB_EXTENSION_EVENT_DATA>(extension).val.immed.data);
}

/// Whether the peer's memory shows a request's effect, or a later request may have hidden it.
bool Endpoint::is_write_visible(size_t index) const {
  const Span range = posted_[index].remote;
  const bool hidden = std::any_of(posted_.begin() + index + 1, posted_.end(), [&](auto& later) {
    return changes_memory(later.op) && later.remote.overlaps(range);
  });
  return hidden || has_equal_bytes(Bytes{model_}.subspan(margin + range.offset, range.length),
                                   peer_->window() + range.offset);
}

/// Whether nothing has happened that would justify flushing a request.
bool Endpoint::is_flush_unjustified() const {
  return !failed_ && !is_closed_abruptly_ && !peer_->has_closed && !peer_->expected_to_fail &&
         !owner_.has_network_fault() && !revoked && !peer_->revoked;
}

bool Endpoint::follows_revocation(Status status) const {
  if (status == DAT_DTO_ERR_LOCAL_PROTECTION) return revoked;
  return peer_->revoked &&
         (status == DAT_DTO_ERR_REMOTE_ACCESS || status == DAT_DTO_ERR_REMOTE_RESPONDER);
}

void Endpoint::on_request_done(const DAT_DTO_COMPLETION_EVENT_DATA& done) {
  simulator_.require(done.user_cookie.as_64 == completed_ && completed_ < posted_.size(),
                     "requests complete once and in order");
  if (completed_ == posted_.size()) return;
  Request& request = posted_[completed_];
  const bool is_only_buffered = done.status == DAT_DTO_SUCCESS &&
                                host.options.is_completion_buffered && !fills_segments(request.op);
  simulator_.expect(done.status == request.status || is_only_buffered ||
                        follows_revocation(done.status) ||
                        (done.status == DAT_DTO_ERR_FLUSHED && !is_flush_unjustified()),
                    "a request has the expected status");
  if (done.status == DAT_DTO_SUCCESS) {
    simulator_.require(!failed_, "no request succeeds after one has failed");
    simulator_.expect(is_only_buffered || peer_->received_ >= request.messages,
                      "a send that succeeds was delivered");
    simulator_.expect(is_only_buffered || is_write_visible(completed_),
                      "a write that succeeds is visible");
    simulator_.expect(request.result == request.expected,
                      "reads and atomics return the right bytes");
    ++success_count;
    transferred_bytes += done.transfered_length;
  } else {
    failed_ = true;
    flushed_ |= request.status == DAT_DTO_SUCCESS;
  }
  request.expected = request.result = std::vector<std::byte>{};
  ++completed_;
  schedule_step();
  if (!is_finished()) return;
  finish_time = simulator_.now();
  peer_->schedule_step();
}

void Endpoint::on_receive_done(const DAT_DTO_COMPLETION_EVENT_DATA& done, uint32_t immediate) {
  const uint64_t cookie = done.user_cookie.as_64;
  simulator_.require(srq_ != nullptr || cookie == receive_pool_.oldest(),
                     "receives complete in order");
  const auto buffer = (srq_ != nullptr ? srq_->pool : receive_pool_).take(cookie);
  simulator_.require(buffer != nullptr, "a receive completes once");
  if (srq_ != nullptr || connection_ != nullptr) post_receive();
  if (done.status != DAT_DTO_SUCCESS) {
    return simulator_.expect(done.status == DAT_DTO_ERR_FLUSHED || revoked ||
                                 (peer_ != nullptr && peer_->expected_to_fail),
                             "a receive fails only for a cause");
  }
  const bool was_sent = peer_ != nullptr && received_ < peer_->messages_.size();
  simulator_.expect(was_sent && established, "only what was sent arrives");
  if (!was_sent || !buffer) return;
  const uint32_t index = peer_->messages_[received_++];
  const Request& sent = peer_->posted_[index];
  simulator_.expect(
      done.transfered_length == sent.payload.size() &&
          (is_send(sent.op) ? has_equal_bytes(sent.payload, buffer.get()) : immediate == index),
      "messages arrive exactly, once and in order");
  simulator_.expect(
      peer_->is_write_visible(index) && (index == 0 || peer_->is_write_visible(index - 1)),
      "a message does not overtake a write");
}

void Endpoint::check_final_state() const {
  const Bytes memory{memory_};
  const std::array<std::byte, margin> zeros{};
  simulator_.require(
      has_equal_bytes(zeros, memory.data()) && has_equal_bytes(zeros, memory.last(margin).data()),
      "no byte changes outside a region");
  simulator_.require(revoked_snapshot_.empty() || revoked_snapshot_ == memory_,
                     "no byte changes once its key is freed");
  if (!host.is_alive() || !is_started_ || freed_) return;
  simulator_.require(outcome.has_value(), "every end has an outcome");
  simulator_.require(completed_ == posted_.size() && receive_pool_.size() == 0,
                     "all work completes");
  // A request that has only been buffered is certain to arrive if this end alone closes gracefully.
  if (host.options.is_completion_buffered &&
      (peer_ == nullptr || !is_flush_unjustified() || expected_to_fail))
    return;
  simulator_.expect(peer_ == nullptr || flushed_ || model_ == peer_->memory_,
                    "memory contains what was written, and nothing else");
}

}  // namespace dapple::sim
