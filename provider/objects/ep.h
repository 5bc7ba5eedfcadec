#pragma once

#include <functional>
#include <memory>

#include "channel/rc/rc_channel.h"
#include "channel/soft/shm/session.h"
#include "objects/datagram_service.h"
#include "objects/ep_snapshot.h"
#include "objects/evd.h"
#include "objects/posting.h"
#include "objects/rmr.h"
#include "objects/srq.h"

namespace dapple {

/// An endpoint, with its queues and its one connection. ep.cpp creates and modifies it,
/// ep_connect.cpp has its states, and ep_post.cpp the posts. One of the UD service type has a
/// DatagramService in place of a connection.
class Ep final : public Object, public EndpointQueues, private cm::EndpointCallbacks {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_EP;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_EP;
  using Object::handle;

  static Result<void> create(Ia& ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receive_evd,
                             DAT_EVD_HANDLE request_evd, DAT_EVD_HANDLE connect_evd,
                             const DAT_EP_ATTR* attributes, DAT_EP_HANDLE* out);
  static Result<void> create_with_srq(Ia& ia, DAT_PZ_HANDLE pz, DAT_EVD_HANDLE receive_evd,
                                      DAT_EVD_HANDLE request_evd, DAT_EVD_HANDLE connect_evd,
                                      DAT_SRQ_HANDLE srq, const DAT_EP_ATTR* attributes,
                                      DAT_EP_HANDLE* out);
  Ep(Identity identity, Srq* srq);
  ~Ep() override;

  Result<void> query(DAT_EP_PARAM_MASK mask, DAT_EP_PARAM* out);
  Result<void> modify(DAT_EP_PARAM_MASK mask, const DAT_EP_PARAM* changes);
  Result<void> get_status(DAT_EP_STATE* state, DAT_BOOLEAN* receives_idle,
                          DAT_BOOLEAN* requests_idle);
  Result<void> query_receives(DAT_COUNT* buffer_count, DAT_COUNT* span);
  Result<void> set_watermarks(DAT_COUNT soft, DAT_COUNT hard);
  Result<void> free(LockGuard& guard);

  Result<void> connect(LockGuard& guard, DAT_IA_ADDRESS_PTR address, DAT_CONN_QUAL qualifier,
                       DAT_TIMEOUT timeout, DAT_COUNT data_size, void* data, DAT_QOS qos,
                       DAT_CONNECT_FLAGS flags);
  Result<void> common_connect(DAT_IA_ADDRESS_PTR address, DAT_TIMEOUT timeout, DAT_COUNT data_size,
                              void* data);
  Result<void> dup_connect(DAT_EP_HANDLE original, DAT_TIMEOUT timeout, DAT_COUNT data_size,
                           void* data, DAT_QOS qos);
  Result<void> disconnect(DAT_CLOSE_FLAGS flags);
  Result<void> reset();
  /// On failure the endpoint and the request stay as they were.
  Result<void> accept(cm::Connection& request, Bytes private_data, bool came_with_request);

  // The fast paths. A post that they do not take needs the matching `post_` function below.

  /// `Path::none` unless the endpoint is connected.
  [[nodiscard]] Path get_sender_path() const { return sender_path_; }
  /// Whether `arguments` are a valid send or write of one segment in the region of the previous
  /// request, and the queue has a free slot.
  [[nodiscard]] bool is_fast_request(Op op, const Post& arguments) const {
    return arguments.is_fast_path() && (op == Op::send || arguments.remote != nullptr) &&
           last_request_region_.covers(arguments.get_first_segment(), regions) && !requests.full();
  }
  /// For `Path::shm`. Returns false, and changes nothing, unless the request is short and can be
  /// written at once. Otherwise `end_post` must follow.
  template <Op op>
  bool try_post_on_ring(const Post& arguments) {
    if (!is_fast_request(op, arguments)) return false;
    const WorkRequest request = make_fast_request(op, arguments);
    auto& channel = static_cast<shm::ShmChannel&>(*sender_);
    if (!channel.try_post_short<op>(request, arguments.segments->virtual_address)) return false;
    count_post(get_post_counter(op), request.length);
    return true;
  }
  /// For `Path::rc`, if `is_fast_request`.
  template <Op op>
  DAT_RETURN post_on_device(const Post& arguments) {
    const WorkRequest request = make_fast_request(op, arguments);
    count_post(get_post_counter(op), request.length);
    const int error = static_cast<rc::RcChannel&>(*sender_).post_single_segment<op>(
        request, reinterpret_cast<const Segment*>(arguments.segments));
    return end_device_post(error, requests);
  }
  /// For any path, if `is_fast_request`.
  DAT_RETURN post_fast_request(Op op, const Post& arguments) {
    WorkRequest& work = requests.next() = make_fast_request(op, arguments);
    arguments.copy_first_segment(work.segments()[work.count++]);
    work.checked = regions.generation();
    requests.push();
    count_post(get_post_counter(op), work.length);
    return end_post(sender_->post_request(work), requests);
  }
  DAT_RETURN end_post() {
    ia().progress().scheduler().run_pending_tasks();
    return DAT_SUCCESS;
  }

  /// Queues a receive of one segment, or returns null. As on an HCA, the segment is validated when
  /// a message arrives.
  WorkRequest* try_enqueue_receive(const Post& arguments) {
    if (!arguments.is_fast_path() || arguments.segments->segment_length == 0 ||
        receives.size() >= fast_receive_limit_) [[unlikely]] {
      return nullptr;
    }
    const uint32_t length = arguments.segments->segment_length;
    WorkRequest& work = receives.next();
    receives.push();
    // No flag applies to a receive.
    fill_work_request(work, Op::receive, {1, nullptr, arguments.cookie, 0}, length, 1);
    arguments.copy_first_segment(*work.segments());
    count_post(DCNT_EP_POST_RECV, length);
    return &work;
  }
  /// Whether the newest receive needs `submit_receive`.
  [[nodiscard]] bool must_submit_receive() const {
    return receives.size() > credit_update_threshold;
  }
  DAT_RETURN submit_receive(WorkRequest& work) {
    if (receive_observer == nullptr) return DAT_SUCCESS;
    if (sender_path_ != Path::rc) return end_post(receive_observer->post_receive(work), receives);
    return end_device_post(static_cast<rc::RcChannel*>(receive_observer)->post_receive(work),
                           receives);
  }

  DAT_RETURN post_send(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                       DAT_COMPLETION_FLAGS flags);
  DAT_RETURN post_write(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                        const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags);
  DAT_RETURN post_recv(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                       DAT_COMPLETION_FLAGS flags);
  DAT_RETURN post_read(DAT_COUNT count, DAT_LMR_TRIPLET* segments, DAT_DTO_COOKIE cookie,
                       const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags);
  DAT_RETURN post_read_to_rmr(const DAT_RMR_TRIPLET* local, DAT_DTO_COOKIE cookie,
                              const DAT_RMR_TRIPLET* remote, DAT_COMPLETION_FLAGS flags);
  DAT_RETURN post_send_with_invalidate(DAT_COUNT count, DAT_LMR_TRIPLET* segments,
                                       DAT_DTO_COOKIE cookie, DAT_COMPLETION_FLAGS flags,
                                       DAT_BOOLEAN invalidate, DAT_RMR_CONTEXT key);
  DAT_RETURN post_write_immediate(const Post* arguments);
  DAT_RETURN post_atomic(Op op, const Post& arguments, const DAT_RMR_TRIPLET* remote,
                         uint64_t operand, uint64_t swap);
  DAT_RETURN post_datagram(const Post& arguments, const DAT_IB_ADDR_HANDLE* to);
  /// Queues a bind's completion. `take_effect` runs unless the bind is rejected or flushed, and
  /// posts to `get_verbs_channel()` if there is one.
  Result<void> post_bind(DAT_RMR_HANDLE rmr, DAT_RMR_COOKIE cookie, DAT_COMPLETION_FLAGS flags,
                         const std::function<Result<void>()>& take_effect);
  Result<void> free_exchange(DAT_CONTEXT exchange);
  Result<void> free_address_handle(const DAT_IB_ADDR_HANDLE* address);

  [[nodiscard]] DAT_EP_STATE state() const { return state_; }
  void set_state(DAT_EP_STATE state);
  [[nodiscard]] bool is_datagram() const { return datagrams_ != nullptr; }
  /// The connection's channel if that runs on an RDMA device, else null.
  [[nodiscard]] Channel* get_verbs_channel() const {
    return sender_path_ == Path::rc ? sender_ : nullptr;
  }
  void add_bound_rmr(Rmr::BindingHook& rmr) { bound_rmrs_.push_back(rmr); }
  /// Whether a key is bound for this endpoint alone.
  [[nodiscard]] bool has_bound_key(uint32_t key) const;
  [[nodiscard]] std::unexpected<Error> make_state_error() const;

  /// Null unless the endpoint is connecting, connected or disconnecting.
  [[nodiscard]] const cm::Connection* connection() const { return connection_; }
  EpSnapshot& snapshot() { return snapshot_; }
  /// Brings the IA's counters of traffic up to date.
  void count_traffic() {
    if (IaObserver* observer = ia().observer()) observer->count_traffic(*this);
  }

 private:
  friend class DatagramService;
  struct LinkedHandles {
    DAT_PZ_HANDLE pz;
    DAT_EVD_HANDLE receive_evd;
    DAT_EVD_HANDLE request_evd;
    DAT_EVD_HANDLE connect_evd;
  };

  static constexpr DAT_EP_COUNTERS get_post_counter(Op op) {
    if (op == Op::send) return DCNT_EP_POST_SEND;
    return op == Op::write ? DCNT_EP_POST_WRITE : DCNT_EP_POST_WRITE_IMM;
  }
  void count_post(DAT_EP_COUNTERS counter, uint32_t length) {
    // Each post counter is followed by its byte counter, except for the atomics.
    if (counter != DCNT_EP_POST_FETCH_ADD && counter != DCNT_EP_POST_CMP_SWAP)
      counters[counter + 1] += length;
    ++counters[counter];
    if (counter != DCNT_EP_POST_RECV) ia().stack().counters().count_message(length);
  }
  /// `error` is the channel's result for the newest entry of `queue`.
  DAT_RETURN end_post(int error, WorkQueue& queue) {
    return error == 0 ? end_post() : on_post_rejected(error, queue);
  }
  /// The same for an RDMA device, whose posts leave no task.
  DAT_RETURN end_device_post(int error, WorkQueue& queue) {
    return error == 0 ? DAT_RETURN{DAT_SUCCESS} : on_post_rejected(error, queue);
  }
  void enable_fast_posts();

  DAT_RETURN post(Op op, const Post& arguments, DAT_EP_COUNTERS counter, auto complete_work);
  DAT_RETURN post_remote(Op op, const Post& arguments, const DAT_RMR_TRIPLET* remote,
                         DAT_EP_COUNTERS counter, uint64_t operand = 0, uint64_t swap = 0);
  DAT_RETURN prepare_to_post();
  DAT_RETURN log_post_error(DAT_RETURN code, Op op, const Post& arguments);
  [[gnu::cold]] DAT_RETURN on_post_rejected(int error, WorkQueue& queue);
  bool check_watermarks() override;
  void revoke_own_keys() override {
    while (!bound_rmrs_.empty()) bound_rmrs_.front().rmr.on_connection_ended();
  }

  static Result<void> make(Ia& ia, Srq* srq, const LinkedHandles& handles,
                           const DAT_EP_ATTR* attributes, DAT_EP_HANDLE* out);
  [[nodiscard]] DAT_EP_PARAM parameters();
  Result<void> configure(const LinkedHandles& handles, DAT_EP_ATTR attributes);
  Result<void> check_attributes(DAT_EP_ATTR& attributes) const;
  [[nodiscard]] uint32_t get_extra_receive_count(uint32_t requested_depth) const;
  Result<void> check_configured() const;

  Result<void> start_connect(const Target& target, DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout,
                             Result<Bytes> private_data);
  void begin(cm::Connection& connection, DAT_EP_STATE state);
  void record_peer(const cm::Connection& connection);
  void post_connection_event(int number, Bytes private_data);
  cm::EndpointCallbacks& get_callbacks();
  EndpointQueues& queues() override { return *this; }
  void on_established(cm::Connection& connection, Bytes private_data) override;
  void on_ended(cm::Connection& connection, cm::Outcome outcome, Bytes private_data) override;

  Channel* sender_ = nullptr;  ///< Set while the endpoint is connected.
  // These two are set only while the fast paths make all the checks that a post needs.
  MrCheckCache last_request_region_;
  uint32_t fast_receive_limit_ = 0;  ///< The capacity of `receives`.
  uint32_t max_message_size_;
  bool needs_receive_check_ = false;  ///< A posted receive may be flushed, or pass a watermark.
  bool has_logged_post_error_ = false;
  Path sender_path_ = Path::none;
  DAT_EP_STATE state_ = DAT_EP_STATE_UNCONNECTED;
  cm::Connection* connection_ = nullptr;
  UseCountRef<Pz> pz_;
  UseCountRef<Srq> srq_;
  UseCountRef<Evd> receive_evd_;
  UseCountRef<Evd> request_evd_;
  UseCountRef<Evd> connect_evd_;
  DAT_EP_ATTR attributes_{};
  uint32_t soft_mark_ = UINT32_MAX;
  uint32_t hard_mark_ = UINT32_MAX;

  TransportAddress remote_;
  sockaddr_in6 remote_address_{};
  DAT_PORT_QUAL local_qualifier_ = 0;
  DAT_PORT_QUAL remote_qualifier_ = 0;
  DAT_NAMED_ATTR data_path_{"DAPPLE_DATA_PATH", nullptr};
  std::vector<std::byte> private_data_;
  List<Rmr::BindingHook> bound_rmrs_;
  std::unique_ptr<DatagramService> datagrams_;
  EpSnapshot snapshot_;
};

}  // namespace dapple
