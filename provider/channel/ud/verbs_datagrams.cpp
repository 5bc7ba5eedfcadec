#include "channel/ud/verbs_datagrams.h"

#include "base/invariant.h"

namespace dapple::ud {
namespace {

// Creating an address handle for a live host takes about this long.
constexpr Duration deferred_retry_interval = 200us;

}  // namespace

/// The queue pair is destroyed before the address handles that its sends may use.
VerbsDatagrams::~VerbsDatagrams() { stop(); }

Result<void> VerbsDatagrams::open() {
  return create(IBV_QPT_UD)
      .and_then([this] { return start_datagram_qp(*qp_, resources_.port()); })
      .and_then([this] { return start_receiving(); });
}

const std::shared_ptr<AddressHandleEntry>& VerbsDatagrams::get_ah_entry(const WorkRequest& work) {
  return resources_.get_ah_cache(*queues_.zone)
      .get_entry(*address_handles_.find(work.remote_address));
}

int VerbsDatagrams::post_request(WorkRequest& work) try {
  const std::shared_ptr<AddressHandleEntry>& ah_entry = get_ah_entry(work);
  if (ah_entry->state == AddressHandleEntry::State::failed) return EHOSTUNREACH;
  if (ah_entry->state == AddressHandleEntry::State::ready && deferred_count_ == 0)
    return post_with_handle(ah_entry, work);
  ++deferred_count_;
  resources_.scheduler().schedule_if_earlier(retry_, Clock::now() + deferred_retry_interval);
  return 0;
} catch (const std::bad_alloc&) {
  return ENOBUFS;
}

int VerbsDatagrams::post_with_handle(const std::shared_ptr<AddressHandleEntry>& ah_entry,
                                     WorkRequest& work) {
  ah_entries_in_use_.push_back(ah_entry);
  ibv_send_wr request;  // NOLINT(*-member-init): the driver reads only what the opcode uses.
  fill_common_fields(work, request);
  request.opcode = IBV_WR_SEND;
  request.wr.ud = {ah_entry->handle.get(), work.remote_key, ucm_qkey};
  const int error = post(request);
  if (error != 0) ah_entries_in_use_.pop_back();
  return error;
}

void VerbsDatagrams::post_deferred() {
  WorkQueue& requests = queues_.requests;
  if (deferred_count_ == 0 || failed_) return;
  DAPPLE_INVARIANT(deferred_count_ <= requests.size(), "a deferred request stays in its queue");
  resources_.scheduler().schedule_if_earlier(retry_, Clock::now() + deferred_retry_interval);
  for (; deferred_count_ != 0; --deferred_count_) {
    WorkRequest& work = requests.at(requests.tail() - deferred_count_);
    const std::shared_ptr<AddressHandleEntry>& ah_entry = get_ah_entry(work);
    if (ah_entry->state == AddressHandleEntry::State::resolving) return;
    // The consumer may have freed the LMR since the post, and an invalid lkey would stop the queue
    // pair.
    const bool has_valid_keys = queues_.validate_lkeys(work);
    if (ah_entry->state == AddressHandleEntry::State::ready && has_valid_keys &&
        post_with_handle(ah_entry, work) == 0) {
      continue;
    }
    // Completions keep their order, so this one waits for the posted requests.
    if (deferred_count_ != requests.size()) return;
    queues_.complete_request(has_valid_keys ? DAT_DTO_ERR_TRANSPORT : DAT_DTO_ERR_LOCAL_PROTECTION);
  }
}

}  // namespace dapple::ud
