#pragma once

#include <sys/types.h>

#include <chrono>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "commands.h"
#include "profile.h"

namespace device_model {

/// The RDMA devices of all hosts, and the fabric between them. Like real devices, they access a
/// program's memory directly, so they work while it is stopped. There is one thread.
class Hardware {
 public:
  using Payload = std::span<const std::byte>;

  Number add_socket(int descriptor, pid_t process);
  /// Destroys all that was made through it.
  void remove_socket(Number socket);
  int64_t execute(Number socket, const Command& command, Payload payload);
  /// Tries again the requests that wait for a peer. False if none is left.
  bool retry_waiting();

 private:
  using Clock = std::chrono::steady_clock;
  using Segments = std::vector<ibv_sge>;

  struct Client {
    int descriptor;
    pid_t process;
    uint32_t host = 0;
    Number event_socket = 0;
  };
  struct CompletionRing : command::MakeCq {
    enum class Armed : uint8_t { no, solicited, all };
    Number owner;
    uint64_t count = 0;
    Armed armed = Armed::no;
  };
  struct Receive {
    uint64_t id;
    Segments segments;
  };
  struct SharedQueue : command::MakeSrq {
    Number owner;
    std::deque<Receive> receives{};
  };
  struct Send : command::PostSend {
    Segments segments{};
    std::vector<std::byte> inline_bytes{};
    std::optional<Clock::time_point> first_try{};
  };
  struct QueuePair : command::MakeQp {
    Number owner;
    Number number;
    uint64_t generation = 0;
    ibv_qp_state state = IBV_QPS_RESET;
    ibv_qp_attr attributes{};
    uint16_t pkey = 0;
    std::deque<Send> sends{};
    std::deque<Receive> receives{};
  };
  /// A region or a window. Its last 8 bits change with each bind; the rest is its index.
  struct Key : command::MakeKey {
    Number owner;
    Number value;
    Number region = 0;  ///< The index of the region that a window is bound to.
    Number qp = 0;      ///< The one queue pair that a type 2 window serves.
    uint32_t windows = 0;
    bool is_detached = false;
  };
  /// The status of a request, or nothing if it has to wait.
  using Outcome = std::optional<ibv_wc_status>;

  // hardware.cpp
  static int64_t run(Number socket, const command::Identify& /*unused*/) { return socket; }
  int64_t run(Number socket, const command::Open& open);
  int64_t run(Number socket, const command::MakeCq& make);
  int64_t run(Number socket, const command::ArmCq& arm);
  int64_t run(Number socket, const command::MakeSrq& make);
  int64_t run(Number socket, const command::MakeQp& make);
  int64_t run(Number socket, const command::ModifyQp& modify);
  int64_t run(Number socket, const command::MakeKey& make);
  int64_t run(Number socket, const command::DetachPages& detach);
  int64_t run(Number socket, const command::Destroy& destroy);
  int64_t run(Number socket, const command::PostSend& post);
  int64_t run(Number socket, const command::PostReceives& post);
  int64_t run(Number socket, const command::Pause& pause);
  void complete(const QueuePair& qp, ibv_wc wc, uint32_t sequence, bool solicited = false);
  void notify(Number socket, Event event) const;
  void set_error_state(QueuePair& qp, std::optional<ibv_event_type> event = {});
  void flush(QueuePair& qp);
  void unbind(Key& window);

  // transport.cpp
  void progress_send_queue(QueuePair& qp);
  Outcome try_execute(QueuePair& qp, Send& send);
  ibv_wc_status send_datagram(const QueuePair& qp, const Send& send);
  Outcome send_message(QueuePair& qp, Send& send, QueuePair& peer);
  ibv_wc_status access_remote(const QueuePair& qp, const Send& send, QueuePair& peer);
  ibv_wc_status bind(const QueuePair& qp, const Send& send);
  bool invalidate(const QueuePair& qp, Number value);
  QueuePair* find_peer(const QueuePair& sender, uint32_t host, Number qpn);
  std::deque<Receive>& get_receive_queue(QueuePair& qp);
  ibv_wc_status check_receive(const QueuePair& qp, const Receive& receive, uint64_t length);
  Key* find_key(Number owner, const ibv_pd* domain, Number value);
  bool is_access_allowed(Number owner, const ibv_pd* domain, const Segments& segments,
                         unsigned access);
  std::vector<std::byte> gather_payload(const QueuePair& qp, const Send& send) const;
  void write(Number owner, const Segments& to, Payload bytes) const;
  std::vector<std::byte> read(Number owner, const Segments& from) const;

  const Profile& profile_ = get_profile();
  Number last_number_ = 0;
  Number last_qpn_ = 0x40;
  Number last_key_index_ = 0x10;
  std::map<Number, Client> sockets_;
  std::map<Number, CompletionRing> cqs_;
  std::map<Number, SharedQueue> srqs_;
  std::map<Number, QueuePair> qps_;
  std::map<Number, Key> keys_;
  std::set<uint32_t> paused_hosts_;
  std::set<Number> waiting_;  ///< Queue pairs whose oldest request cannot go yet.
  Payload payload_;           ///< That of the command being run.
};

}  // namespace device_model
