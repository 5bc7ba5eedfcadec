// How a device executes a request, after chapters 9 and 10 of the InfiniBand specification. A
// request is executed whole, so there are no packets, and only a datagram is ever lost.
#include <netinet/in.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "hardware.h"

namespace device_model {
namespace {

using namespace std::chrono_literals;

constexpr size_t grh_size = 40;
constexpr uint8_t infinite_retry_count = 7;

uint64_t sum_lengths(std::span<const ibv_sge> segments) {
  return std::accumulate(segments.begin(), segments.end(), uint64_t{0},
                         [](uint64_t sum, const ibv_sge& each) { return sum + each.length; });
}

/// Both must be in one valid partition, and at least one must be a full member (`pkey_match`).
bool is_pkey_match(uint16_t left, uint16_t right) {
  constexpr uint16_t partition_mask = 0x7fff;
  return (left & partition_mask) != 0 && ((left ^ right) & partition_mask) == 0 &&
         (left | right) > partition_mask;
}

bool is_atomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

/// The kernel moves less than 2 GiB in one call.
void copy_process_memory(decltype(process_vm_readv) copy, pid_t process, std::span<std::byte> local,
                         std::span<const ibv_sge> segments) {
  constexpr size_t max_copy_size = 1 << 30;
  for (const ibv_sge& segment : segments) {
    for (size_t done = 0; done < segment.length && !local.empty();) {
      const iovec local_vector{local.data(),
                               std::min({local.size(), segment.length - done, max_copy_size})};
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const iovec remote_vector{reinterpret_cast<void*>(segment.addr + done), local_vector.iov_len};
      // A failure means that the process has ended or unmapped the pages. A real device would still
      // have them pinned, and nobody would see what it does there.
      copy(process, &local_vector, 1, &remote_vector, 1, 0);
      done += local_vector.iov_len;
      local = local.subspan(local_vector.iov_len);
    }
  }
}

/// The 40 bytes before a datagram. What the device leaves undefined is filled with 0xa5.
std::array<std::byte, grh_size> make_grh(const ibv_ah_attr& ah_attr, uint32_t sender) {
  std::array<std::byte, grh_size> header{};
  header.fill(std::byte{0xa5});
  const ibv_gid source = get_gid(sender);
  const LinkLayer link_layer = get_profile().link_layer;
  if (link_layer == LinkLayer::roce) {
    header[20] = std::byte{0x45};
    header[29] = std::byte{IPPROTO_UDP};
    std::memcpy(&header[32], &source.raw[12], 4);
    std::memcpy(&header[36], &ah_attr.grh.dgid.raw[12], 4);
  } else if (link_layer == LinkLayer::infiniband && ah_attr.is_global != 0) {
    header[0] = std::byte{0x60};
    std::memcpy(&header[8], &source, sizeof source);
    std::memcpy(&header[24], &ah_attr.grh.dgid, sizeof source);
  }
  return header;
}

}  // namespace

void Hardware::progress_send_queue(QueuePair& qp) {
  while (qp.state == IBV_QPS_RTS && !qp.sends.empty()) {
    // The request leaves the queue first, since a queue pair that is its own peer may flush it.
    Send send = std::move(qp.sends.front());
    qp.sends.pop_front();
    const bool paused = paused_hosts_.contains(sockets_.at(qp.owner).host);
    const Outcome outcome = paused ? Outcome{} : try_execute(qp, send);
    if (!outcome) {
      qp.sends.push_front(std::move(send));
      waiting_.insert(qp.number);
      return;
    }
    ibv_wc wc{};
    wc.wr_id = send.request.wr_id;
    wc.status = *outcome;
    if (wc.status != IBV_WC_SUCCESS || (send.request.send_flags & IBV_SEND_SIGNALED) != 0) {
      complete(qp, wc, send.sequence);
    }
    if (wc.status == IBV_WC_SUCCESS) continue;
    if (qp.type == IBV_QPT_UD && !profile_.reset_is_final) {
      qp.state = IBV_QPS_SQE;
    } else {
      set_error_state(qp);
    }
  }
  flush(qp);
}

Hardware::Outcome Hardware::try_execute(QueuePair& qp, Send& send) {
  const ibv_wr_opcode opcode = send.request.opcode;
  if (opcode == IBV_WR_BIND_MW) return bind(qp, send);
  if (opcode == IBV_WR_LOCAL_INV) {
    return invalidate(qp, send.request.invalidate_rkey) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
  }
  const bool writes_local_memory = opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
  if (!is_access_allowed(qp.owner, qp.domain, send.segments,
                         writes_local_memory ? IBV_ACCESS_LOCAL_WRITE : 0)) {
    return IBV_WC_LOC_PROT_ERR;
  }
  if (qp.type == IBV_QPT_UD) return send_datagram(qp, send);

  if (!send.first_try) send.first_try = Clock::now();
  const ibv_qp_attr& own = qp.attributes;
  QueuePair* peer = find_peer(qp, find_host(own.ah_attr), own.dest_qp_num);
  if (peer == nullptr || peer->attributes.dest_qp_num != qp.number ||
      find_host(peer->attributes.ah_attr) != sockets_.at(qp.owner).host) {
    const auto retry_timeout = 4096ns * (int64_t{1} << own.timeout) * (own.retry_cnt + 1);
    if (own.timeout == 0 || Clock::now() < *send.first_try + retry_timeout) return {};
    return IBV_WC_RETRY_EXC_ERR;
  }
  if (writes_local_memory || opcode == IBV_WR_RDMA_WRITE) return access_remote(qp, send, *peer);
  return send_message(qp, send, *peer);
}

ibv_wc_status Hardware::send_datagram(const QueuePair& qp, const Send& send) {
  const std::vector<std::byte> bytes = gather_payload(qp, send);
  if (bytes.size() > 128U << profile_.mtu) return IBV_WC_LOC_LEN_ERR;
  QueuePair* peer = find_peer(qp, find_host(send.ah_attr), send.request.wr.ud.remote_qpn);
  if (peer == nullptr || peer->attributes.qkey != send.request.wr.ud.remote_qkey ||
      get_receive_queue(*peer).empty()) {
    return IBV_WC_SUCCESS;
  }
  const Receive receive = std::move(get_receive_queue(*peer).front());
  get_receive_queue(*peer).pop_front();
  const uint32_t host = sockets_.at(qp.owner).host;
  ibv_wc wc{};
  wc.wr_id = receive.id;
  wc.opcode = IBV_WC_RECV;
  wc.byte_len = grh_size + bytes.size();
  wc.src_qp = qp.number;
  // EFA gives the number of an address handle in place of a LID, and no GRH (`efa_process_cqe`).
  const bool efa = profile_.link_layer == LinkLayer::efa;
  wc.slid = efa ? 0xffff : get_lid(host);
  wc.wc_flags = send.ah_attr.is_global != 0 && !efa ? IBV_WC_GRH : 0;
  wc.status = check_receive(*peer, receive, wc.byte_len);
  if (wc.status == IBV_WC_SUCCESS) {
    const auto header = make_grh(send.ah_attr, host);
    std::vector<std::byte> whole{header.begin(), header.end()};
    whole.insert(whole.end(), bytes.begin(), bytes.end());
    write(peer->owner, receive.segments, whole);
  }
  complete(*peer, wc, 0);
  if (wc.status != IBV_WC_SUCCESS) set_error_state(*peer);
  return IBV_WC_SUCCESS;
}

/// A send, or a write with immediate data: each takes a receive.
Hardware::Outcome Hardware::send_message(QueuePair& qp, Send& send, QueuePair& peer) {
  const ibv_send_wr& request = send.request;
  if (get_receive_queue(peer).empty()) {
    const uint8_t retries = qp.attributes.rnr_retry;
    if (retries == infinite_retry_count || Clock::now() < *send.first_try + retries * 1ms)
      return {};
    return IBV_WC_RNR_RETRY_EXC_ERR;
  }
  ibv_wc wc{};
  wc.opcode = IBV_WC_RECV;
  wc.byte_len = sum_lengths(send.segments) + send.inline_bytes.size();
  wc.imm_data = request.imm_data;
  if (request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    if (const auto status = access_remote(qp, send, peer); status != IBV_WC_SUCCESS) return status;
    wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    wc.wc_flags = IBV_WC_WITH_IMM;
  } else if (request.opcode == IBV_WR_SEND_WITH_INV) {
    if (!invalidate(peer, request.invalidate_rkey)) {
      set_error_state(peer, IBV_EVENT_QP_ACCESS_ERR);
      return IBV_WC_REM_ACCESS_ERR;
    }
    wc.wc_flags = IBV_WC_WITH_INV;
  }
  const Receive receive = std::move(get_receive_queue(peer).front());
  get_receive_queue(peer).pop_front();
  wc.wr_id = receive.id;
  if (wc.opcode == IBV_WC_RECV) {
    wc.status = check_receive(peer, receive, wc.byte_len);
    if (wc.status == IBV_WC_SUCCESS) write(peer.owner, receive.segments, gather_payload(qp, send));
  }
  complete(peer, wc, 0, (request.send_flags & IBV_SEND_SOLICITED) != 0);
  if (wc.status == IBV_WC_SUCCESS) return IBV_WC_SUCCESS;
  set_error_state(peer);
  return wc.status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

/// A write, a read or an atomic. An atomic is atomic only against the device's other atomics.
ibv_wc_status Hardware::access_remote(const QueuePair& qp, const Send& send, QueuePair& peer) {
  const ibv_send_wr& request = send.request;
  const bool atomic = is_atomic(request.opcode);
  const unsigned required_access = atomic                               ? IBV_ACCESS_REMOTE_ATOMIC
                                   : request.opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                                                        : IBV_ACCESS_REMOTE_WRITE;
  const ibv_sge target{atomic ? request.wr.atomic.remote_addr : request.wr.rdma.remote_addr,
                       static_cast<uint32_t>(sum_lengths(send.segments) + send.inline_bytes.size()),
                       atomic ? request.wr.atomic.rkey : request.wr.rdma.rkey};
  if (target.length == 0) return IBV_WC_SUCCESS;
  if ((atomic && target.addr % 8 != 0) ||
      (peer.attributes.qp_access_flags & required_access) == 0) {
    set_error_state(peer, IBV_EVENT_QP_REQ_ERR);
    return IBV_WC_REM_INV_REQ_ERR;
  }
  const Key* key = find_key(peer.owner, peer.domain, target.lkey);
  if (key == nullptr || (key->qp != 0 && key->qp != peer.number) ||
      !is_access_allowed(peer.owner, peer.domain, {target}, required_access)) {
    set_error_state(peer, IBV_EVENT_QP_ACCESS_ERR);
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (required_access == IBV_ACCESS_REMOTE_WRITE) {
    write(peer.owner, {target}, gather_payload(qp, send));
    return IBV_WC_SUCCESS;
  }
  const std::vector<std::byte> found = read(peer.owner, {target});
  if (atomic) {
    uint64_t word = 0;
    std::memcpy(&word, found.data(), sizeof word);
    const auto& operands = request.wr.atomic;
    if (request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      word += operands.compare_add;
    } else if (word == operands.compare_add) {
      word = operands.swap;
    }
    write(peer.owner, {target}, std::as_bytes(std::span{&word, 1}));
  }
  write(qp.owner, send.segments, found);
  return IBV_WC_SUCCESS;
}

ibv_wc_status Hardware::bind(const QueuePair& qp, const Send& send) {
  const auto found = keys_.find(send.bind_window >> 8);
  if (found == keys_.end() || found->second.domain != qp.domain) return IBV_WC_MW_BIND_ERR;
  Key& window = found->second;
  const ibv_mw_bind_info& target = send.request.bind_mw.bind_info;
  const bool type2 = window.window_type == IBV_MW_TYPE_2;
  if (type2 && (window.region != 0 || target.length == 0)) return IBV_WC_MW_BIND_ERR;
  if (target.length != 0) {
    const bool writes = (target.mw_access_flags & ~IBV_ACCESS_REMOTE_READ) != 0;
    const Key* region = find_key(qp.owner, qp.domain, send.bind_region);
    const unsigned required_access = IBV_ACCESS_MW_BIND | (writes ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (region == nullptr || (region->access & required_access) != required_access ||
        target.addr < region->address ||
        target.addr + target.length > region->address + region->length) {
      return IBV_WC_MW_BIND_ERR;
    }
  }
  unbind(window);
  window.value = send.request.bind_mw.rkey;
  if (target.length == 0) return IBV_WC_SUCCESS;
  window.region = send.bind_region >> 8;
  ++keys_.at(window.region).windows;
  window.address = target.addr;
  window.length = target.length;
  window.access = target.mw_access_flags;
  window.qp = type2 ? qp.number : 0;
  return IBV_WC_SUCCESS;
}

/// False unless the key is that of a type 2 window that this queue pair may invalidate.
bool Hardware::invalidate(const QueuePair& qp, Number value) {
  Key* key = find_key(qp.owner, qp.domain, value);
  if (key == nullptr || key->window_type != IBV_MW_TYPE_2) return false;
  if (key->qp != 0 && key->qp != qp.number) return false;
  unbind(*key);
  return true;
}

/// Null unless such a queue pair exists and accepts packets from `sender`.
Hardware::QueuePair* Hardware::find_peer(const QueuePair& sender, uint32_t host, Number qpn) {
  const auto found = qps_.find(qpn);
  if (found == qps_.end()) return nullptr;
  QueuePair& qp = found->second;
  const bool receives = qp.state >= IBV_QPS_RTR && qp.state != IBV_QPS_ERR;
  return receives && qp.type == sender.type && is_pkey_match(qp.pkey, sender.pkey) &&
                 sockets_.at(qp.owner).host == host
             ? &qp
             : nullptr;
}

std::deque<Hardware::Receive>& Hardware::get_receive_queue(QueuePair& qp) {
  return qp.srq != 0 ? srqs_.at(qp.srq).receives : qp.receives;
}

ibv_wc_status Hardware::check_receive(const QueuePair& qp, const Receive& receive,
                                      uint64_t length) {
  if (length > sum_lengths(receive.segments)) return IBV_WC_LOC_LEN_ERR;
  const ibv_pd* domain = qp.srq != 0 ? srqs_.at(qp.srq).domain : qp.domain;
  const bool allowed =
      is_access_allowed(qp.owner, domain, receive.segments, IBV_ACCESS_LOCAL_WRITE);
  return allowed ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR;
}

Hardware::Key* Hardware::find_key(Number owner, const ibv_pd* domain, Number value) {
  const auto found = keys_.find(value >> 8);
  if (found == keys_.end()) return nullptr;
  Key& key = found->second;
  return key.value == value && key.owner == owner && key.domain == domain ? &key : nullptr;
}

bool Hardware::is_access_allowed(Number owner, const ibv_pd* domain, const Segments& segments,
                                 unsigned access) {
  const bool local = (access & ~IBV_ACCESS_LOCAL_WRITE) == 0;
  return std::ranges::all_of(segments, [&](const ibv_sge& segment) {
    const Key* key = find_key(owner, domain, segment.lkey);
    return key != nullptr && (!local || key->window_type == 0) &&
           (key->access & access) == access && segment.addr >= key->address &&
           segment.length <= key->length &&
           segment.addr - key->address <= key->length - segment.length;
  });
}

std::vector<std::byte> Hardware::gather_payload(const QueuePair& qp, const Send& send) const {
  return send.segments.empty() ? send.inline_bytes : read(qp.owner, send.segments);
}

void Hardware::write(Number owner, const Segments& to, Payload bytes) const {
  const auto is_detached = [this](const ibv_sge& segment) {
    const auto key = keys_.find(segment.lkey >> 8);
    return key != keys_.end() && key->second.is_detached;
  };
  if (std::ranges::any_of(to, is_detached)) return;
  copy_process_memory(process_vm_writev, sockets_.at(owner).process,
                      {const_cast<std::byte*>(bytes.data()), bytes.size()}, to);
}

std::vector<std::byte> Hardware::read(Number owner, const Segments& from) const {
  std::vector<std::byte> bytes(sum_lengths(from));
  copy_process_memory(process_vm_readv, sockets_.at(owner).process, bytes, from);
  return bytes;
}

}  // namespace device_model
