// A libibverbs for the device model. Like a driver in user space, it applies the profile's limits
// and passes requests to the hardware.
//
// It is also strict where a real device would corrupt data or hang: the first violation of a rule
// from the libibverbs manual is printed on standard error, and aborts the program.
//
//   DEVICE_MODEL_PROFILE   the driver to model
//   DEVICE_MODEL_HOST      the host that a device opened now is in; 1 by default
//   DEVICE_MODEL_PKEYS     its P_Key table, in hexadecimal; 0xffff by default
//   DEVICE_MODEL_OLD_KERNEL   if set, fork makes pinned pages copy-on-write, as before Linux 5.12
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "commands.h"
#include "controls.h"
#include "profile.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace device_model {

void require(bool condition, const char* violation);

/// Sets errno, for a function that fails with a null pointer.
std::nullptr_t fail_with_errno(int error);
/// Whether `Controls::failing_call` makes this call fail.
bool should_fail(std::string_view function);
/// Validates address handle attributes, and waits as long as the kernel would. Returns an errno.
int resolve_address(const ibv_context* context, const ibv_ah_attr& ah_attr, bool for_queue_pair);

/// Sleeps for `min_duration`, and if `may_block` for as long as `Controls::block_slow_calls` is
/// set.
void run_slow_call(std::chrono::microseconds min_duration, bool may_block);
Number make_key(ibv_pd* domain, command::MakeKey key);
void destroy_key(ibv_pd* domain, Number key);
/// Records that a driver has pinned memory, after which it is too late for `ibv_fork_init`.
void mark_memory_pinned();

/// A connection to the hardware. It makes no call that is a cancellation point.
class Socket {
 public:
  Socket();
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  /// Negative, with errno set, if the process is out of descriptors or there is no hardware.
  [[nodiscard]] int descriptor() const { return descriptor_; }
  int64_t call(const Command& command, std::span<const std::byte> payload = {}) const;
  /// False, with errno set, if there is none.
  bool read_event(Event& event) const;

 private:
  int descriptor_;
};

/// Counts the objects that depend on this one, which must be destroyed first.
struct UseCounted {
  std::atomic<int> users = 0;
};

struct Cq;
struct Qp;

struct Context : ibv_context, UseCounted {
  Socket commands;
  Socket events;
  uint32_t host = 1;
  std::vector<uint16_t> pkeys;
  /// Guards the command socket and all the objects of this context.
  std::mutex lock;
  uint64_t last_generation = 0;
  std::map<Number, Cq*> cqs;
  std::map<Number, Qp*> qps;
};
inline Context& get_context(const auto* object) { return *static_cast<Context*>(object->context); }

struct Domain : ibv_pd, UseCounted {};

struct AddressHandle : ibv_ah, UseCounted {
  ibv_ah_attr ah_attr;
};

struct Channel : ibv_comp_channel, UseCounted {
  Socket events;
  Number number = 0;
};

struct Cq : ibv_cq, UseCounted {
  std::unique_ptr<Completion, decltype(&std::free)> ring{nullptr, std::free};
  std::atomic<uint64_t> produced = 0;
  std::atomic<uint64_t> consumed = 0;
  /// The number of entries that it would need if all its queue pairs failed now.
  int reserved_entry_count = 0;
  std::atomic<int> unacknowledged = 0;
};

struct Srq : ibv_srq, UseCounted {
  ibv_srq_attr size;
  uint32_t receives = 0;
};

struct Qp : ibv_qp {
  ibv_qp_cap size;
  uint64_t generation = 0;
  /// The sends that occupy a slot, which each does until a completion at or behind it is polled. A
  /// datagram's entry is its address handle.
  std::deque<AddressHandle*> sends;
  uint32_t sends_posted = 0;
  uint32_t receives = 0;
  bool has_last_wqe_event = false;
  std::atomic<int> modifiers = 0;
  std::atomic<int> unacknowledged = 0;
};

/// Fills in the calls that verbs.h makes through the context: posts, polls and binds.
void add_data_path(ibv_context_ops& operations);
/// Frees all send and receive slots of a queue pair, when it is reset or destroyed.
void drop_requests(Qp& qp);

}  // namespace device_model
