#pragma once

#include <deque>

#include "channel/rc/verbs_channel.h"
#include "channel/ud/address_handle_table.h"

namespace dapple::ud {

/// A raw UD endpoint with a UD queue pair of its own. Requests are posted in order, so one whose
/// address handle is still resolving delays the later ones of this endpoint.
class VerbsDatagrams final : public rc::VerbsChannel {
 public:
  VerbsDatagrams(rc::VerbsResources& resources, EndpointQueues& queues, Observer& observer,
                 const AddressHandleTable& address_handles)
      : VerbsChannel{resources, queues, observer}, address_handles_{address_handles} {}
  VerbsDatagrams(const VerbsDatagrams&) = delete;
  VerbsDatagrams& operator=(const VerbsDatagrams&) = delete;
  ~VerbsDatagrams() override;

  Result<void> open();
  int post_request(WorkRequest& work) override;

 private:
  const std::shared_ptr<AddressHandleEntry>& get_ah_entry(const WorkRequest& work);
  int post_with_handle(const std::shared_ptr<AddressHandleEntry>& ah_entry, WorkRequest& work);
  void post_deferred();
  void on_datagram_sent() override { ah_entries_in_use_.pop_front(); }

  const AddressHandleTable& address_handles_;
  /// The address handles of the posted requests, oldest first.
  std::deque<std::shared_ptr<AddressHandleEntry>> ah_entries_in_use_;
  uint32_t deferred_count_ = 0;  ///< This many of the newest requests are not posted yet.
  Timer retry_{Callback::to<&VerbsDatagrams::post_deferred>(this)};
};

}  // namespace dapple::ud
