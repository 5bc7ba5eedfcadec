// Preloaded, makes the guest's Soft-RoCE port look like an InfiniBand port whose LID is
// LID_FABRIC_LID (default 1).
//
// The OFA UCM provider routes by LID alone, so this is the only way to run it without an
// InfiniBand HCA. Every LID leads to the one port; an address handle with no LID is rejected.
#include <errno.h>

#include "interpose.h"

enum { routable_gid_index = 1 };

static int (*real_query_port)(struct ibv_context*, uint8_t, struct ibv_port_attr*, size_t);

static struct ibv_context_ops real;
static unsigned own_lid;

// A datagram carries its sender's LID as immediate data, which no DAPL provider sends on UD.
static int post_with_lid(struct ibv_qp* qp, struct ibv_send_wr* list, struct ibv_send_wr** bad) {
  if (qp->qp_type != IBV_QPT_UD) return real.post_send(qp, list, bad);
  for (struct ibv_send_wr* request = list; request; request = request->next) {
    struct ibv_send_wr single = *request;
    single.next = nullptr;
    single.opcode = IBV_WR_SEND_WITH_IMM;
    single.imm_data = own_lid;
    const int error = real.post_send(qp, &single, bad);
    if (error) {
      *bad = request;
      return error;
    }
  }
  return 0;
}

static int poll_with_lid(struct ibv_cq* cq, int max_count, struct ibv_wc* completions) {
  const int count = real.poll_cq(cq, max_count, completions);
  for (struct ibv_wc* each = completions; each < completions + count; ++each) {
    if (each->status || each->opcode != IBV_WC_RECV || !(each->wc_flags & IBV_WC_WITH_IMM))
      continue;
    each->slid = each->imm_data;
    each->wc_flags = 0;
  }
  return count;
}

static int query_port_with_lid(struct ibv_context* context, uint8_t port,
                               struct ibv_port_attr* attr, size_t size) {
  const int error = real_query_port(context, port, attr, size);
  if (!error) {
    attr->lid = own_lid;
    attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
    // Every RoCE port has this flag, and on InfiniBand it would mean that a LID is not enough.
    attr->flags &= ~IBV_QPF_GRH_REQUIRED;
  }
  return error;
}

static int route_by_gid(struct ibv_context* context, struct ibv_ah_attr* route) {
  if (!route->dlid) return errno = EINVAL;
  route->is_global = 1;
  route->grh.sgid_index = routable_gid_index;
  route->grh.hop_limit = 1;
  return ibv_query_gid(context, route->port_num, routable_gid_index, &route->grh.dgid);
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* context = NEXT(ibv_open_device)(device);
  if (context) {
    own_lid = get_env_number("LID_FABRIC_LID", 1);
    real = context->ops;
    context->ops.post_send = post_with_lid;
    context->ops.poll_cq = poll_with_lid;
    real_query_port = verbs_get_ctx(context)->query_port;
    verbs_get_ctx(context)->query_port = query_port_with_lid;
  }
  return context;
}

struct ibv_ah* ibv_create_ah(struct ibv_pd* pd, struct ibv_ah_attr* attr) {
  struct ibv_ah_attr route = *attr;
  return route_by_gid(pd->context, &route) ? nullptr : NEXT(ibv_create_ah)(pd, &route);
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* attr, int attr_mask) {
  struct ibv_qp_attr routed = *attr;
  if ((attr_mask & IBV_QP_AV) && route_by_gid(qp->context, &routed.ah_attr)) return EINVAL;
  return NEXT(ibv_modify_qp)(qp, &routed, attr_mask);
}
