// Replaces the real DAT 1.2 headers, which Debian does not ship: it gives dat1_consumer.c the
// binary interface of libdat.so.1.
#pragma once

#include "dat_compat/dat1/layouts.h"

#undef DAT_VERSION_MAJOR
#undef DAT_VERSION_MINOR
#define DAT_VERSION_MAJOR 1
#define DAT_VERSION_MINOR 2

#define DAT_CNO_PARAM struct dat1_cno_param
#define DAT_EP_ATTR struct dat1_ep_attr
#define DAT_EP_PARAM struct dat1_ep_param
#define DAT_EVENT struct dat1_event
#define DAT_IA_ATTR struct dat1_ia_attr
#define DAT_LMR_PARAM struct dat1_lmr_param
#define DAT_LMR_TRIPLET struct dat1_lmr_triplet
#define DAT_PROVIDER_ATTR struct dat1_provider_attr
#define DAT_RMR_PARAM struct dat1_rmr_param
#define DAT_RMR_TRIPLET struct dat1_rmr_triplet

#undef DAT_EP_FIELD_RECV_EVD_HANDLE
#define DAT_EP_FIELD_RECV_EVD_HANDLE UINT64_C(0x80)
#define DAT_INVALID_ARG1 36
#define DAT_MAJOR_NOT_FOUND 99
#define DAT_NOT_IMPLEMENTED DAT1_NOT_IMPLEMENTED
#define DAT_SRQ_STATE_OPERATIONAL 0

// These are called without their DAT 2.0 prototypes, so each argument must have its exact type.
typedef DAT_RETURN (*Unchecked)(...);
static inline Unchecked unchecked(void (*function)(void)) { return (Unchecked)function; }
#define UNCHECKED(function) unchecked((void (*)(void))(function))
#define dat_cno_query UNCHECKED(dat_cno_query)
#define dat_cr_reject UNCHECKED(dat_cr_reject)
#define dat_ep_create UNCHECKED(dat_ep_create)
#define dat_ep_create_with_srq UNCHECKED(dat_ep_create_with_srq)
#define dat_ep_modify UNCHECKED(dat_ep_modify)
#define dat_ep_post_rdma_read UNCHECKED(dat_ep_post_rdma_read)
#define dat_ep_post_rdma_write UNCHECKED(dat_ep_post_rdma_write)
#define dat_ep_post_recv UNCHECKED(dat_ep_post_recv)
#define dat_ep_post_send UNCHECKED(dat_ep_post_send)
#define dat_ep_query UNCHECKED(dat_ep_query)
#define dat_evd_dequeue UNCHECKED(dat_evd_dequeue)
#define dat_evd_post_se UNCHECKED(dat_evd_post_se)
#define dat_evd_wait UNCHECKED(dat_evd_wait)
#define dat_ia_query UNCHECKED(dat_ia_query)
#define dat_lmr_create UNCHECKED(dat_lmr_create)
#define dat_lmr_query UNCHECKED(dat_lmr_query)
#define dat_lmr_sync_rdma_read UNCHECKED(dat_lmr_sync_rdma_read)
#define dat_lmr_sync_rdma_write UNCHECKED(dat_lmr_sync_rdma_write)
#define dat_rmr_bind UNCHECKED(dat_rmr_bind)
#define dat_rmr_query UNCHECKED(dat_rmr_query)
#define dat_srq_post_recv UNCHECKED(dat_srq_post_recv)
