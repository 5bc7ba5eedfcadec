// The objects on the device. transport.cpp moves the data.
#include "hardware.h"

#include <cerrno>
#include <cstring>
#include <utility>

namespace device_model {

Number Hardware::add_socket(int descriptor, pid_t process) {
  sockets_[++last_number_] = {descriptor, process};
  return last_number_;
}

void Hardware::remove_socket(Number socket) {
  const auto is_owned = [socket](const auto& entry) { return entry.second.owner == socket; };
  std::erase_if(qps_, is_owned);
  std::erase_if(keys_, is_owned);
  std::erase_if(srqs_, is_owned);
  std::erase_if(cqs_, is_owned);
  sockets_.erase(socket);
}

int64_t Hardware::execute(Number socket, const Command& command, Payload payload) {
  payload_ = payload;
  return std::visit([&](const auto& each) { return run(socket, each); }, command);
}

bool Hardware::retry_waiting() {
  for (const Number number : std::exchange(waiting_, {})) {
    if (const auto found = qps_.find(number); found != qps_.end())
      progress_send_queue(found->second);
  }
  return !waiting_.empty();
}

int64_t Hardware::run(Number socket, const command::Open& open) {
  sockets_.at(socket).host = open.host;
  sockets_.at(socket).event_socket = open.event_socket;
  return 0;
}

int64_t Hardware::run(Number socket, const command::MakeCq& make) {
  cqs_[++last_number_] = {make, socket};
  return last_number_;
}

int64_t Hardware::run(Number /*socket*/, const command::ArmCq& arm) {
  cqs_.at(arm.cq).armed =
      arm.solicited_only ? CompletionRing::Armed::solicited : CompletionRing::Armed::all;
  return 0;
}

int64_t Hardware::run(Number socket, const command::MakeSrq& make) {
  srqs_[++last_number_] = {make, socket};
  return last_number_;
}

int64_t Hardware::run(Number socket, const command::MakeQp& make) {
  const Number mask = profile_.link_layer == LinkLayer::efa ? 0xffff : 0xffffff;
  do {
    last_qpn_ = (last_qpn_ + 1) & mask;
  } while (last_qpn_ < 2 || qps_.contains(last_qpn_));
  qps_[last_qpn_] = {make, socket, last_qpn_};
  return last_qpn_;
}

int64_t Hardware::run(Number /*socket*/, const command::ModifyQp& modify) {
  QueuePair& qp = qps_.at(modify.qp);
  const ibv_qp_attr& given = modify.attributes;
  ibv_qp_state state = given.qp_state;
  if (state == IBV_QPS_RESET && profile_.reset_is_final && qp.state != IBV_QPS_RESET) {
    state = IBV_QPS_ERR;
  }
  const bool in_order = state == IBV_QPS_RESET || state == IBV_QPS_ERR || state == qp.state + 1 ||
                        (state == IBV_QPS_RTS && qp.state == IBV_QPS_SQE);
  if (!in_order) return -EINVAL;

  ibv_qp_attr& own = qp.attributes;
  const auto copy_if_masked = [&](int bit, auto member) {
    if ((modify.mask & bit) != 0) own.*member = given.*member;
  };
  if ((modify.mask & IBV_QP_PKEY_INDEX) != 0) qp.pkey = modify.pkey;
  copy_if_masked(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  copy_if_masked(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  copy_if_masked(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  copy_if_masked(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  copy_if_masked(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  copy_if_masked(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  copy_if_masked(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  if (state == IBV_QPS_ERR) {
    set_error_state(qp);
  } else {
    qp.state = state;
  }
  if (state == IBV_QPS_RESET) {
    qp.sends.clear();
    qp.receives.clear();
  }
  qp.generation = modify.generation;
  return 0;
}

int64_t Hardware::run(Number socket, const command::MakeKey& make) {
  const Number index = ++last_key_index_;
  keys_[index] = {make, socket, index << 8};
  return index << 8;
}

int64_t Hardware::run(Number /*socket*/, const command::DetachPages& detach) {
  keys_.at(detach.region >> 8).is_detached = true;
  return 0;
}

int64_t Hardware::run(Number /*socket*/, const command::Destroy& destroy) {
  using Kind = command::Destroy::Kind;
  if (destroy.kind == Kind::cq) cqs_.erase(destroy.object);
  if (destroy.kind == Kind::srq) srqs_.erase(destroy.object);
  if (destroy.kind == Kind::qp) qps_.erase(destroy.object);
  if (destroy.kind == Kind::key) {
    Key& key = keys_.at(destroy.object >> 8);
    if (key.windows != 0) return -EBUSY;
    unbind(key);
    keys_.erase(destroy.object >> 8);
  }
  return 0;
}

int64_t Hardware::run(Number /*socket*/, const command::PostSend& post) {
  QueuePair& qp = qps_.at(post.qp);
  Send& send = qp.sends.emplace_back(Send{post});
  if ((post.request.send_flags & IBV_SEND_INLINE) != 0) {
    send.inline_bytes.assign(payload_.begin(), payload_.end());
  } else if (!payload_.empty()) {
    send.segments.resize(payload_.size() / sizeof(ibv_sge));
    std::memcpy(send.segments.data(), payload_.data(), payload_.size());
  }
  progress_send_queue(qp);
  return 0;
}

int64_t Hardware::run(Number /*socket*/, const command::PostReceives& post) {
  Segments words(payload_.size() / sizeof(ibv_sge));
  std::memcpy(words.data(), payload_.data(), payload_.size());
  auto& queue = post.shared ? srqs_.at(post.queue).receives : qps_.at(post.queue).receives;
  for (auto next = words.begin(); next != words.end(); next += 1 + next->length) {
    queue.push_back({next->addr, {next + 1, next + 1 + next->length}});
  }
  if (!post.shared) flush(qps_.at(post.queue));
  return 0;
}

int64_t Hardware::run(Number /*socket*/, const command::Pause& pause) {
  paused_hosts_.erase(pause.host);
  if (pause.paused) paused_hosts_.insert(pause.host);
  return 0;
}

void Hardware::complete(const QueuePair& qp, ibv_wc wc, uint32_t sequence, bool solicited) {
  if (wc.status != IBV_WC_SUCCESS) {
    // Of a failure, only these fields are defined (ibv_poll_cq(3)).
    const ibv_wc defined = wc;
    std::memset(&wc, 0xa5, sizeof wc);
    wc.wr_id = defined.wr_id;
    wc.status = defined.status;
    solicited = true;
  }
  wc.qp_num = qp.number;
  const Number number = sequence != 0 ? qp.send_cq : qp.receive_cq;
  CompletionRing& cq = cqs_.at(number);
  const Completion entry{wc, qp.generation, sequence};
  const auto store = [&](const void* to, const auto& value) {
    write(cq.owner, {{reinterpret_cast<uintptr_t>(to), sizeof value, 0}},
          std::as_bytes(std::span{&value, 1}));
  };
  store(cq.ring + cq.count % cq.size, entry);
  store(cq.produced, ++cq.count);
  if (cq.armed == CompletionRing::Armed::all ||
      (cq.armed == CompletionRing::Armed::solicited && solicited)) {
    cq.armed = CompletionRing::Armed::no;
    notify(cq.event_socket, {IBV_EVENT_CQ_ERR, number});
  }
}

void Hardware::notify(Number socket, Event event) const {
  if (const auto found = sockets_.find(socket); found != sockets_.end()) {
    send(found->second.descriptor, &event, sizeof event, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

void Hardware::set_error_state(QueuePair& qp, std::optional<ibv_event_type> event) {
  if (std::exchange(qp.state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
  const Number events = sockets_.at(qp.owner).event_socket;
  if (event) notify(events, {*event, qp.number});
  flush(qp);
  if (qp.srq != 0) notify(events, {IBV_EVENT_QP_LAST_WQE_REACHED, qp.number});
}

/// Completes the requests that the queue pair's state does not let it execute.
void Hardware::flush(QueuePair& qp) {
  const auto make_flush_completion = [](uint64_t id) {
    ibv_wc wc{};
    wc.wr_id = id;
    wc.status = IBV_WC_WR_FLUSH_ERR;
    return wc;
  };
  if (qp.state != IBV_QPS_ERR && qp.state != IBV_QPS_SQE) return;
  for (const Send& send : std::exchange(qp.sends, {})) {
    complete(qp, make_flush_completion(send.request.wr_id), send.sequence);
  }
  if (qp.state != IBV_QPS_ERR) return;
  for (const Receive& receive : std::exchange(qp.receives, {}))
    complete(qp, make_flush_completion(receive.id), 0);
}

void Hardware::unbind(Key& window) {
  if (window.region == 0) return;
  --keys_.at(std::exchange(window.region, 0)).windows;
  window.length = window.access = window.qp = 0;
}

}  // namespace device_model
