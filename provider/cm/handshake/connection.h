#pragma once

#include <memory>

#include "cm/auth/authenticator.h"
#include "cm/handshake/states.h"
#include "cm/handshake/time_wait.h"
#include "cm/peers/peers.h"

namespace dapple::cm {

class Connection;

/// The endpoint at the local end of a connection. It must drop its pointer to the connection in
/// `on_ended`, and a raw UD endpoint in `on_established` too. Both are called with the IA's lock
/// held.
class EndpointCallbacks {
 public:
  virtual EndpointQueues& queues() = 0;
  /// Nonzero for an endpoint of the raw UD extension, whose handshake only exchanges addresses.
  [[nodiscard]] virtual uint32_t datagram_qpn() const { return 0; }
  virtual void on_established(Connection& connection, Bytes private_data) = 0;
  /// The channel has stopped, and the endpoint must flush what is left in its queues.
  virtual void on_ended(Connection& connection, Outcome outcome, Bytes private_data) = 0;

 protected:
  ~EndpointCallbacks() = default;
};

/// One connection's handshake and close, and its channel in between: a state machine over the
/// states of states.h. Every call needs the IA's lock.
class Connection final : public PeerObserver,
                         private Channel::Observer,
                         private DataPath::OpenObserver,
                         private Lookup::Client {
 public:
  class Owner {
   public:
    /// Called after the endpoint has been notified. The owner must destroy `connection` in this
    /// call.
    virtual void on_finished(Connection& connection, bool was_established) = 0;

   protected:
    ~Owner() = default;
  };

  /// The state that all connections of one IA share. The connections maintain its counts.
  struct Context {
    const Services& services;
    const CmAuthenticator& authenticator;
    Peers& peers;
    const DataPaths& paths;
    Owner& owner;
    int half_open_count = 0;        ///< In ReqReceived, ReqAborted or Rejected.
    int rep_sent_count = 0;         ///< In RepSent.
    int closing_count = 0;          ///< In Draining, Closing or DreqSent.
    TimeWait unresponsive_hosts{};  ///< Hosts that a recent warning has named.
  };

  Connection(Context& context, uint32_t id, uint64_t qualifier);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // The consumer's calls. A request gets exactly one successful `accept`, `reject` or
  // `reject_as_provider`.

  /// Ends in `EndpointCallbacks::on_established` or `on_ended`. On failure the request stays as it
  /// was.
  Result<void> accept(EndpointCallbacks& endpoint, Bytes private_data);
  void reject(Bytes private_data) {
    start_rejection(CmOpcode::consumer_rej, Reason::none, private_data);
  }
  /// Rejects the request as if nothing listened.
  void reject_as_provider() { start_rejection(CmOpcode::provider_rej, Reason::no_listener, {}); }
  /// Ends in `EndpointCallbacks::on_ended`. A graceful disconnect lets posted requests finish
  /// first.
  void disconnect(bool graceful);
  /// Disconnects abruptly, and makes no further call to the endpoint.
  void abandon();
  /// Updates `status` once the peer's IA has acknowledged the request or the attempt has ended.
  /// `status` must stay valid while it is pending.
  void set_connect_status(ConnectStatus& status);
  /// Breaks the connection from the local side.
  void abort_connection() { schedule_failure("the endpoint has passed its hard watermark"); }

  // The owner's calls. A new connection starts with `connect` or `on_request`.

  /// After a failure the owner must destroy the connection.
  Result<void> connect(EndpointCallbacks& endpoint, const Target& target, Time deadline,
                       Bytes private_data);
  void on_request(const TransportAddress& from, const ParsedMessage& request, Peer& peer);
  /// Sends the current response to the request: MRA while the consumer has not decided.
  void respond_to_request();
  /// Processes a handshake message for this connection, other than a request.
  void on_message(const ParsedMessage& parsed);
  /// A message for this connection has failed authentication. That ends only a connection attempt
  /// of the active side.
  void on_mismatch(Mismatch mismatch) override;

  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] const char* state_name() const;
  /// Whether this end has sent the request.
  [[nodiscard]] bool active() const { return is_active_side_; }
  [[nodiscard]] bool datagram() const { return is_datagram_; }
  [[nodiscard]] Path path() const { return path_ != nullptr ? path_->traits.id : Path::none; }
  /// Null until a path has been chosen.
  [[nodiscard]] const char* path_name() const {
    return path_ != nullptr ? path_->traits.name : nullptr;
  }
  [[nodiscard]] Channel* channel() const { return channel_.get(); }
  /// Null while a lookup runs, and once the peer has been lost.
  [[nodiscard]] const Peer* peer() const { return peer_; }
  [[nodiscard]] uint64_t qualifier() const { return qualifier_; }
  /// The peer's IA. Its GID is filled in once the peer has sent it.
  [[nodiscard]] const TransportAddress& peer_address() const { return peer_address_; }
  [[nodiscard]] uint16_t remote_port() const { return remote_.port; }
  [[nodiscard]] uint32_t remote_qpn() const { return remote_.qpn; }
  /// The request's private data, until the consumer accepts or rejects.
  [[nodiscard]] Bytes private_data() const;

 private:
  /// The identifiers of the remote end, from its messages.
  struct RemoteIds {
    uint32_t id = 0;
    uint32_t qpn = 0;
    uint16_t port = 0;
    uint8_t port_high = 0;
    bool is_dapple = true;  ///< False for OFA's provider.
  };

  /// The fields that differ between one connection's messages.
  struct MessageFields {
    Reason reason = Reason::none;
    Bytes private_data{};
    uint8_t retransmissions = 0;
    /// In a DREQ or DREP, the receives consumed. In an MRA, the requests pending at this IA.
    uint32_t count = 0;
  };

  template <class... States>
  [[nodiscard]] bool is_in_state() const {
    return (std::holds_alternative<States>(state_) || ...);
  }
  /// Returns the data of the current state if that is S, else null. `set_state` destroys it.
  template <class S>
  S* get_state_if() {
    return std::get_if<S>(&state_);
  }
  [[nodiscard]] const Services& services() const { return context_.services; }
  [[nodiscard]] Scheduler& scheduler() const { return services().scheduler; }

  // connection.cpp: what all states share.
  void set_state(ConnectionState next, std::string_view cause);
  void release_state();
  void update_state_counts(int change);
  void attach_peer(Peer& peer);
  void enable_keepalive();
  void detach_peer();
  [[nodiscard]] bool acquire_slot();
  void release_slot();
  void on_slot_acquired();
  void on_no_response();
  [[nodiscard]] std::string describe_peer() const;
  void send(CmOpcode opcode) { send(opcode, MessageFields{}); }
  void send(CmOpcode opcode, const MessageFields& fields);
  void record_remote_ids(const Message& message);
  [[nodiscard]] Duration get_connect_timeout() const;
  [[nodiscard]] Backoff make_backoff() const;
  void schedule_retransmission(const Backoff& backoff, Time deadline = never);
  [[nodiscard]] DataPath::LocalEnd make_local_end(EndpointQueues& queues);
  Result<DataPath::Opened> open_channel(DataPath& path, EndpointQueues& queues,
                                        const Offer& remote_offer);
  void establish(Bytes private_data, std::string_view cause);
  void finish(const CloseInfo& close_info, std::string_view cause, PrivateData rejection = {});
  void release_endpoint(Outcome outcome, Bytes private_data = {});
  void on_opened(const Result<void>& result) override;
  void log_break(Peer& peer, LossReason loss) const;
  void on_peer_lost(LossReason loss) override;
  void on_peer_hang_up() override;
  void on_timer();
  void on_task();

  // active_side.cpp: the states of the active side.
  [[nodiscard]] bool is_connecting() const;
  [[nodiscard]] ConnectParameters* get_connect_parameters();
  void connect_to_target(const Target& target, ConnectParameters parameters,
                         std::string_view cause);
  void queue_request(ConnectParameters parameters, std::string_view cause);
  void send_first_request(state::ReqQueued& queued);
  void send_request(const state::ReqSent& req_sent);
  void update_connect_status();
  [[nodiscard]] std::string explain_closed_port() const noexcept;
  void on_connect_timer();
  void warn_of_no_response(const Backoff& backoff);
  [[nodiscard]] std::string explain_no_response() const noexcept;
  void on_connect_timeout(Outcome outcome);
  void send_abort();
  void fail_connect(Outcome outcome, std::string_view cause);
  void on_listener_found(const Target& target) override;
  void on_listener_not_found() override;
  void on_reply(const ParsedMessage& parsed);
  Result<DataPath::Opened> process_reply(const Message& reply);
  void confirm_reply(Bytes private_data);
  void on_mra(state::ReqSent& req_sent, const Message& mra);
  void on_rejection(state::ReqSent& req_sent, const ParsedMessage& parsed);

  // passive_side.cpp: the states of the passive side.
  void start_reply(PrivateData data, PrivateData request);
  void send_reply(const state::RepSent& rep_sent);
  void retransmit_reply(state::RepSent& rep_sent);
  void on_reply_timeout();
  void send_rejection(const state::Rejected& rejected);
  void retransmit_rejection(state::Rejected& rejected);
  void fail_accept(std::string_view cause);
  void start_rejection(CmOpcode opcode, Reason reason, Bytes private_data);
  void on_request_aborted(std::string_view cause);
  void on_peer_ready() override;

  // teardown.cpp: the states of the close.
  [[nodiscard]] std::optional<CloseInfo> get_close_info_if_open(bool broken) const;
  void start_drain(const state::Draining& draining, Duration timeout, std::string_view cause);
  void on_drain_finished(const state::Draining& draining);
  void schedule_failure(std::string_view cause);
  void close_channel(CloseInfo close_info, bool broken, std::string_view cause);
  void send_disconnect(const state::DreqSent& dreq_sent);
  void retransmit_disconnect(state::DreqSent& dreq_sent);
  void finish_close(std::string_view cause);
  void on_disconnect(const Message& message);
  void on_disconnected(const Message& message);
  void on_drained() override;
  void on_peer_closed() override;
  void on_broken() override;

  Context& context_;
  ConnectionState state_;
  EndpointCallbacks* endpoint_ = nullptr;  ///< Null before an accept, and after `on_ended`.
  Peer* peer_ = nullptr;
  const DataPath* path_ = nullptr;
  ConnectStatus* connect_status_ = nullptr;
  std::unique_ptr<Channel> channel_;
  Offer offer_;
  TransportAddress peer_address_;
  uint64_t qualifier_;
  uint32_t id_;
  uint32_t attempt_ = 0;  ///< Distinguishes a request from an earlier one with the same id.
  RemoteIds remote_;
  bool is_active_side_ = false;
  bool is_datagram_ = false;
  bool is_mra_sent_ = false;
  bool is_keepalive_enabled_ = false;  ///< Whether it counts in `Peer::keepalive_user_count`.
  /// The current state determines what the timer and the task do. `set_state` cancels both.
  Timer timer_{Callback::to<&Connection::on_timer>(this)};
  HandshakeWindow::Sender task_{Callback::to<&Connection::on_task>(this)};
};

}  // namespace dapple::cm
