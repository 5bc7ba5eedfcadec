// The suite's own program, run again as another process.
#pragma once

#include <sys/types.h>

#include "fixture.h"

namespace conformance {

/// Each role but the last two listens, sends its PeerInfo and accepts one connection. Then:
enum class Role {
  idle,                   ///< makes no more DAT calls.
  continuous_writer,      ///< keeps writing to the DAT_RMR_TRIPLET in the request's private data.
  exit_after_disconnect,  ///< sends one message, disconnects, and exits without closing anything.
  exit_after_receive,     ///< sends one message, polls for the reply, and calls exit.
  abrupt_exit_after_receive,  ///< does the same with _exit.
  threadsafe,   ///< Opens the entry as `threadsafe`, and succeeds if it reports itself so.
  first_entry,  ///< Succeeds if the registry lists `dapple` first.
};

struct PeerInfo {
  Address address;
  DAT_RMR_TRIPLET memory;  ///< peer_memory_size, filled from the seed peer_seed.
};
constexpr size_t peer_memory_size = 256 * kib;
constexpr uint32_t peer_seed = 42;

/// Waits for a child to end, and returns its status as waitpid does. Kills it after the test
/// timeout.
int wait_for_exit(pid_t child);

class Peer {
 public:
  /// An empty `registry` leaves $DAT_OVERRIDE as it is.
  explicit Peer(Role role, DAT_CONN_QUAL qualifier = 0, const std::string& registry = {});
  ~Peer();
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  PeerInfo read_info() const;
  void signal(int number) const;
  /// Waits for the end; 0 is success.
  int finish();

 private:
  pid_t pid_ = 0;
  int output_ = -1;
};

/// The other process's side. Returns its exit status.
int run_peer(Role role, DAT_CONN_QUAL qualifier);

}  // namespace conformance
