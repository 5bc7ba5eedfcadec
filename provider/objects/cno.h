#pragma once

#include <thread>

#include "base/file_descriptor.h"
#include "objects/object.h"
#include "resource/event_queue.h"
#include "runtime/progress.h"

namespace dapple {

/// A consumer notification object (CNO), which lets a program wait for many EVDs at once.
///
/// Each event gives its EVD one notification, which a wait consumes. An EVD never has more
/// notifications than events, so a program may take one event per wait, or all of them, or never
/// wait at all. The descriptor is readable while any notification is pending. No operation depends
/// on the number of EVDs, and all need the IA's lock.
class Cno final : public Object {
 public:
  static constexpr DAT_HANDLE_TYPE type = DAT_HANDLE_TYPE_CNO;
  static constexpr DAT_RETURN_SUBTYPE invalid = DAT_INVALID_HANDLE_CNO;

  /// A CNO's state for one EVD. The EVD owns it, and must detach it before it is destroyed.
  class Member {
   public:
    Member(const EventQueue& events, DAT_EVD_HANDLE evd) : events_{events}, evd_{evd} {}

   private:
    friend class Cno;
    /// The member's node in one of the CNO's lists.
    struct ListNode : ListHook {
      explicit ListNode(Member& owner) : member{owner} {}
      Member& member;
    };

    const EventQueue& events_;
    DAT_EVD_HANDLE evd_;
    uint32_t notifications_ = 0;
    ListNode in_ready_{*this};
    ListNode in_for_agent_{*this};
    ListNode in_skipped_{*this};
  };

  static Result<void> create(Ia& ia, DAT_OS_WAIT_PROXY_AGENT agent, DAT_CNO_HANDLE* out);
  static Result<void> create_with_descriptor(Ia& ia, DAT_FD* fd, DAT_CNO_HANDLE* out);
  Cno(Identity identity, DAT_OS_WAIT_PROXY_AGENT agent, FileDescriptor event)
      : Object{identity}, agent_{agent}, event_{std::move(event)} {}

  Result<void> modify_agent(DAT_OS_WAIT_PROXY_AGENT agent);
  Result<void> query(DAT_CNO_PARAM_MASK mask, DAT_CNO_PARAM* out);
  Result<void> last_trigger(DAT_EVD_HANDLE* out);
  Result<void> free();
  DAT_RETURN wait(LockGuard& guard, DAT_TIMEOUT timeout, DAT_EVD_HANDLE* out);

  /// Whether a thread waits, or the program may be waiting for the descriptor or the agent.
  [[nodiscard]] bool is_awaited() const {
    return !sleepers_.empty() || event_ || agent_.proxy_agent_func != nullptr;
  }

  void attach() { ++members_; }
  void detach(Member& member);
  /// Adds a notification for each of `events` that the member has queued.
  void notify(Member& member, uint32_t events);
  /// Drops the member's notifications, though its events remain.
  void withdraw(Member& member);
  /// Must follow each attempt to take an event from the member. `found` says whether it gave one.
  void on_dequeue(Member& member, bool found);

 private:
  /// A thread inside `wait`.
  struct Sleeper : ListHook {
    Waiter* waiter = nullptr;
    bool is_orphaned = false;  ///< The CNO has lost its last EVD.
  };

  /// Consumes a notification, and returns its EVD. Null if there is none.
  DAT_EVD_HANDLE take();
  void set_notifications(Member& member, uint32_t count);
  void update_descriptor();
  void call_agent();

  DAT_OS_WAIT_PROXY_AGENT agent_;
  FileDescriptor event_;
  bool raised_ = false;  ///< The descriptor has been written since Dapple last cleared it.
  uint32_t members_ = 0;
  DAT_EVD_HANDLE last_triggered_ = nullptr;
  List<Member::ListNode> ready_;  ///< Those with notifications. In round-robin order.
  List<Member::ListNode>
      for_agent_;  ///< Those with notifications that no agent has been called for.
  List<Sleeper> sleepers_;

  // Some programs, such as dtest, ignore which EVD a wait names and dequeue from another. The named
  // EVD has then lost a notification, which would stall the program's next wait. It is restored
  // once that thread has dequeued an event; any sooner, the program would spin.
  Member* last_notified_member_ = nullptr;  ///< Set by a wait, until its thread dequeues.
  std::thread::id last_notified_thread_;
  List<Member::ListNode> skipped_;
};

}  // namespace dapple
