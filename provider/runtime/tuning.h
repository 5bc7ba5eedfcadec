// Every tuned number of provider/runtime, with its unit and its reason.
#pragma once

#include <cstdint>

#include "base/clock.h"

namespace dapple::tuning {

// Poller

/// How often a polling caller reads the clock, runs timers and polls idle sources. Loss recovery
/// has timers as short as 50 us, and a clock read costs 0.4% of this.
inline constexpr Duration slow_path_interval = 16us;
/// The cost of a poll that finds work, in empty polls. Such a poll may copy a large message.
inline constexpr int32_t busy_poll_weight = 64;
/// An idle source's polling interval is its idle time divided by this. Its next message is then
/// delayed by at most 0.2% of the gap.
inline constexpr int poll_backoff_divisor = 512;
/// The same while other sources keep the caller busy, since each empty poll then delays their
/// traffic. After a handshake, polls of the link take under 5% of the time within 1 ms.
inline constexpr int busy_poll_backoff_divisor = 16;
/// The maximum interval for a busy caller. Two system calls take 1% of it.
inline constexpr Duration max_poll_backoff = 200us;

// YieldPolicy

/// The idle time after which a poller yields. A peer on another core of this host responds sooner.
inline constexpr Duration short_spin_time = 32us;
/// The same beside a compute-bound thread: a few network round trips, and a tenth of a time slice.
inline constexpr Duration long_spin_time = 256us;
/// A yield that returns sooner cannot have included two context switches.
inline constexpr Duration min_context_switch_time = 1500ns;
/// A yield that lasts longer has given the core to a compute-bound thread, not to a poller.
inline constexpr Duration max_poller_run_time = 500us;
/// The number of yields over which a core is classified. The kernel may ignore several in a row.
inline constexpr uint32_t yield_sample_count = 8;
/// How long posts stop yielding after one has lost a time slice. Such losses then cost about 3%.
inline constexpr Duration post_yield_backoff = 100ms;

// AsyncProgressPolicy

/// The first sleep of the progress thread in standby. With timer slack it lasts about 0.1 ms.
inline constexpr Duration min_sleep_interval = 60us;
/// The maximum sleep. Each wake-up takes about 7 us from a caller on the same core, 0.7% of this.
inline constexpr Duration max_sleep_interval = 1ms;
/// The sleep on an oversubscribed core, where the wake-ups of all ranks add up.
inline constexpr Duration oversubscribed_sleep_interval = 4ms;
/// Each sleep is longer than the last by its length divided by this. With doubling, two processes
/// that each poll while the other's thread sleeps would keep both intervals at the maximum.
inline constexpr int sleep_growth_divisor = 4;
/// The maximum mean time between the polls of a caller that counts as polling. A poll that copies
/// takes 16 us of it, and waking the progress thread takes as long.
inline constexpr Duration max_poll_period = 24us;
/// A caller whose last slow path is older has stopped polling. It allows for a few long polls.
inline constexpr Duration max_poll_age = 100us;
/// A caller that contends for the lock in this many consecutive samples only makes DAT calls.
inline constexpr uint32_t min_contention_count = 8;
/// The maximum number of samples that must show a polling caller before the thread enters standby.
/// It amortises one wasted sleep, and bounds the needless wake-ups beside a caller that does keep
/// polling.
inline constexpr uint32_t max_hysteresis_count = 128;

// Lock

/// Consecutive acquisitions after which a thread gets the bias. A revocation costs about 100.
inline constexpr uint32_t bias_threshold_count = 256;
/// What it costs to pass the lock and the IA's cache lines to another core.
inline constexpr Duration lock_handoff_time = 2us;
/// How long one of several contending threads keeps the bias. Handoffs then take 5% of the time.
inline constexpr Duration lock_quantum = 40us;
/// Collisions after which quanta begin. They take about as long as one wasted quantum.
inline constexpr uint32_t min_collision_count = 64;
/// The same after many wasted quanta, which then take under 1% of the time.
inline constexpr uint32_t max_collision_count = 1 << 14;
/// The sleep that replaces a denied membarrier(2). A store buffer drains far sooner.
inline constexpr Duration store_drain_time = 10ms;

// Waits for another thread that signals nothing

/// The sleep between two checks. It frees the core, which the other thread may need.
inline constexpr Duration recheck_interval = 20us;
/// How long `exit` waits for deferred work. Another thread may never release the lock.
inline constexpr Duration exit_flush_timeout = 100ms;

}  // namespace dapple::tuning
