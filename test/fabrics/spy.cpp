#include "spy.h"

#include <arpa/inet.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "test/vm/interpose.h"

namespace fabrics {
namespace {

Spy* spy = nullptr;
decltype(ibv_context_ops::post_send) real_post_send;
decltype(verbs_context::query_port) real_query_port;

int post_send_with_fault(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad_request) {
  if (qp->qp_type == IBV_QPT_UD && spy->corrupt_next_datagram.exchange(false)) {
    request->send_flags &= ~IBV_SEND_INLINE;
    request->sg_list->lkey ^= 0x55;
  }
  return real_post_send(qp, request, bad_request);
}

int query_partitioned(ibv_context* context, uint8_t port, ibv_port_attr* state, size_t size) {
  const int error = real_query_port(context, port, state, size);
  state->pkey_tbl_len = Spy::added_pkey_index + 1;
  return error;
}

int fail_read() {
  ++spy->failed_reads;
  errno = EIO;
  return -1;
}

}  // namespace

Spy::Spy() : always_ready{eventfd(0, EFD_CLOEXEC)} { spy = this; }
Spy::~Spy() {
  spy = nullptr;
  close(always_ready);
}

void Spy::unplug() {
  unplugged = true;
  eventfd_write(always_ready, 1);
}

}  // namespace fabrics

using namespace fabrics;

ibv_context* ibv_open_device(ibv_device* device) {
  ibv_context* context = NEXT(ibv_open_device)(device);
  if (spy == nullptr || context == nullptr) return context;
  real_post_send = std::exchange(context->ops.post_send, post_send_with_fault);
  real_query_port = std::exchange(verbs_get_ctx(context)->query_port, query_partitioned);
  const std::lock_guard guard{spy->mutex};
  spy->event_descriptors.insert(context->async_fd);
  return context;
}

int epoll_ctl(int epfd, int op, int fd, epoll_event* event) noexcept {
  if (spy != nullptr) {
    const std::lock_guard guard{spy->mutex};
    if (spy->event_descriptors.contains(fd)) NEXT(epoll_ctl)(epfd, op, spy->always_ready, event);
  }
  return NEXT(epoll_ctl)(epfd, op, fd, event);
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  if (spy == nullptr || !spy->unplugged) return NEXT(ibv_get_async_event)(context, event);
  const std::lock_guard guard{spy->mutex};
  if (!spy->notified_contexts.insert(context).second) return fail_read();
  *event = {{}, IBV_EVENT_DEVICE_FATAL};
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  if (spy != nullptr && spy->unplugged) return fail_read();
  return NEXT(ibv_get_cq_event)(channel, cq, cq_context);
}

int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
  if (spy == nullptr || index == 0) return NEXT(ibv_query_pkey)(context, port_num, index, pkey);
  *pkey = htons(index == Spy::added_pkey_index ? Spy::added_pkey : 0);
  return 0;
}

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  if (spy != nullptr) {
    const std::lock_guard guard{spy->mutex};
    spy->ud_ah_attrs.push_back(*attr);
  }
  return NEXT(ibv_create_ah)(pd, attr);
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  ibv_qp_attr passed = *attr;
  if (spy != nullptr) {
    const std::lock_guard guard{spy->mutex};
    if ((attr_mask & IBV_QP_AV) != 0) spy->rc_ah_attrs.push_back(attr->ah_attr);
    if ((attr_mask & IBV_QP_PKEY_INDEX) != 0) spy->pkey_indexes.push_back(attr->pkey_index);
    passed.pkey_index = 0;
  }
  return NEXT(ibv_modify_qp)(qp, &passed, attr_mask);
}
