#include "link/verbs.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

namespace dapple {

Result<QueuePair> make_queue_pair(ibv_pd& domain, ibv_qp_init_attr& attributes) {
  // No query gives the inline limit, and a device with a lower one rejects the QP.
  for (ibv_qp_init_attr requested = attributes;; requested.cap.max_inline_data /= 4) {
    attributes = requested;
    if (ibv_qp* qp = ibv_create_qp(&domain, &attributes)) return QueuePair{qp};
    if (errno != EINVAL || requested.cap.max_inline_data == 0) {
      return make_verbs_error("cannot create a queue pair", errno);
    }
  }
}

Result<void> start_datagram_qp(ibv_qp& qp, const Port& port) {
  ibv_qp_attr attributes{};
  attributes.pkey_index = port.pkey_index;
  attributes.port_num = port.number;
  attributes.qkey = ucm_qkey;
  attributes.sq_psn = 1;
  for (const auto& [state, mask] :
       {std::pair<ibv_qp_state, int>{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
        {IBV_QPS_RTR, 0},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
    attributes.qp_state = state;
    if (const int error = ibv_modify_qp(&qp, &attributes, IBV_QP_STATE | mask)) {
      return make_verbs_error("cannot start a UD queue pair", error);
    }
  }
  return {};
}

int set_state(ibv_qp& qp, ibv_qp_state state) {
  ibv_qp_attr attributes{};
  attributes.qp_state = state;
  return ibv_modify_qp(&qp, &attributes, IBV_QP_STATE);
}

void RegisteredBuffer::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

Result<RegisteredBuffer> RegisteredBuffer::make(ibv_pd& domain, size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return make_verbs_error("cannot map buffers for the RDMA device", errno);
  RegisteredBuffer buffer;
  buffer.pages_ = {static_cast<std::byte*>(pages), Unmap{size}};
  if (madvise(pages, size, MADV_DONTFORK) != 0) {
    return make_verbs_error("cannot keep the RDMA device's buffers out of a forked child", errno);
  }
  buffer.region_.reset(ibv_reg_mr(&domain, pages, size, IBV_ACCESS_LOCAL_WRITE));
  if (!buffer.region_)
    return make_verbs_error("cannot register buffers for the RDMA device", errno);
  return buffer;
}

Result<void> register_verbs_fd(FdHandler& handler, int fd) {
  if (fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) == 0) return handler.start(fd);
  return make_system_error("a non-blocking verbs descriptor");
}

Result<void> CompletionChannel::open(ibv_context& device) {
  channel_.reset(ibv_create_comp_channel(&device));
  if (!channel_) return make_verbs_error("cannot create a completion channel", errno);
  return register_verbs_fd(fd_handler_, channel_->fd);
}

Result<void> CompletionChannel::create(Queue& queue, int depth) {
  queue.cq.reset(ibv_create_cq(channel_->context, depth, &queue, channel_.get(), 0));
  if (!queue.cq) return make_verbs_error("cannot create a completion queue", errno);
  // A thread may be asleep already.
  queue.arm();
  return {};
}

void CompletionChannel::take_event() {
  ibv_cq* cq = nullptr;
  void* queue = nullptr;
  // One at a time: the descriptor stays ready while there are more.
  if (ibv_get_cq_event(channel_.get(), &cq, &queue) != 0) {
    // The file descriptor of a removed device stays readable.
    if (errno != EAGAIN) fd_handler_.stop();
    return;
  }
  ibv_ack_cq_events(cq, 1);
  static_cast<Queue*>(queue)->armed = false;
}

}  // namespace dapple
