#pragma once

#include "channel/rc/verbs_channel.h"

namespace dapple::rc {

/// Indexed by Op.
inline constexpr auto verbs_opcodes = [] {
  std::array<ibv_wr_opcode, static_cast<size_t>(Op::receive)> by_op{};
  const auto set = [&](Op op, ibv_wr_opcode opcode) { by_op[static_cast<size_t>(op)] = opcode; };
  set(Op::send, IBV_WR_SEND);
  set(Op::send_invalidate, IBV_WR_SEND_WITH_INV);
  set(Op::write, IBV_WR_RDMA_WRITE);
  set(Op::write_immediate, IBV_WR_RDMA_WRITE_WITH_IMM);
  set(Op::read, IBV_WR_RDMA_READ);
  set(Op::fetch_add, IBV_WR_ATOMIC_FETCH_AND_ADD);
  set(Op::compare_swap, IBV_WR_ATOMIC_CMP_AND_SWP);
  return by_op;
}();

/// The remote queue pair's parameters, from the handshake.
struct RemoteQueuePair {
  TransportAddress peer_address;
  uint32_t qpn;
  uint8_t mtu;
  uint8_t reads_in;
};

/// All the attributes that move a new RC queue pair to RTS.
ibv_qp_attr make_connection_attributes(const VerbsResources& resources,
                                       const RemoteQueuePair& remote);
/// Applies `attributes`, and returns an errno. It needs no lock, and blocks if `may_block` says so.
int connect_queue_pair(ibv_qp& qp, ibv_qp_attr attributes);

/// The target of a memory window. A length of 0 unbinds it. Drivers read the region even then, so a
/// window that `was_bound` must name one.
struct Binding {
  ibv_mw* window;
  ibv_mw_bind_info target;
  bool was_bound;

  /// A type 2 window has to be invalid before it is bound.
  [[nodiscard]] bool needs_invalidation() const {
    return was_bound && window->type == IBV_MW_TYPE_2;
  }
};

/// Posts the bind of a type 1 or type 2 window, and leaves the new key in the window. Returns an
/// errno. An invalidation that goes first is signalled only if it has a `helper_id`.
int post_bind(ibv_qp& qp, const Binding& binding, uint64_t id, uint64_t helper_id);

/// A connection on an RC queue pair.
class RcChannel final : public VerbsChannel {
 public:
  using VerbsChannel::VerbsChannel;

  Result<void> create();
  enum class Connected { now, later };
  /// After `later`, `on_connected` gets the result, under the IA's lock, unless the channel has
  /// been closed or destroyed by then. Nothing may be posted before that.
  Result<Connected> connect(const RemoteQueuePair& remote,
                            std::function<void(const Result<void>&)> on_connected);

  int post_request(WorkRequest& work) override;
  /// Queues and posts `request`, a send or write of the valid `segment` with no fence or solicited
  /// flag. Returns what `post_request` does.
  template <Op op>
  int post_single_segment(const WorkRequest& request, const Segment* segment) {
    // The driver only reads the list.
    fast_request_.sg_list = const_cast<Segment*>(segment);
    fast_request_.opcode = verbs_opcodes[std::to_underlying(op)];
    fast_request_.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    if (request.length > inline_size_) fast_request_.send_flags = IBV_SEND_SIGNALED;
    if (op != Op::send) {
      fast_request_.wr.rdma.remote_addr = request.remote_address;
      fast_request_.wr.rdma.rkey = request.remote_key;
    }
    if (op == Op::write_immediate) fast_request_.imm_data = request.operand;
    queues_.requests.push_sent(request);
    return post(fast_request_);
  }
  DAT_RETURN post_bind(const Binding& binding) override;

  void drain() override;
  bool close(bool broken) override;
  [[nodiscard]] uint32_t messages_received() const override { return messages_received_; }
  void complete_delivered(uint32_t messages) override;

 private:
  Result<void> finish_connecting(int error, const TransportAddress& peer);

  /// For `post_single_segment`. The fields that never change are set once.
  ibv_send_wr fast_request_{};
  /// A blocking call has a weak copy of this, which expires when the result is no longer needed.
  std::shared_ptr<RcChannel*> connecting_;
};

}  // namespace dapple::rc
