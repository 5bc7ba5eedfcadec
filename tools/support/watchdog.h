// Ends a run that has stalled, and reports on one that is slow.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

/// A thread does the timing, so measuring loops read no clock, and a hang inside a provider call
/// ends too.
namespace dapple::tool::watchdog {

/// From now on the process exits with status 1 after `timeout` without progress; 0 means never.
void start(std::chrono::seconds timeout);

/// Names what the program does next, and how many steps that takes if known.
void begin(std::string activity, std::uint64_t total_steps = 0);

/// Shortens the timeout once the peer has closed `socket`. Keeps the socket open.
void watch_peer(int socket);

inline std::atomic<std::uint64_t> steps{0};

/// Only the main thread counts, so this needs no locked instruction.
inline void step() {
  steps.store(steps.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace dapple::tool::watchdog
