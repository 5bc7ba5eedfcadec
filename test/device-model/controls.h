// The fault injection and statistics of the device model, for the calling process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace device_model {

struct Controls {
  struct Qos {
    std::atomic<int> traffic_class{};
    std::atomic<int> service_level{};
  };

  // A test sets these.
  /// Calls that may be slow do not return: address resolution of other hosts on RoCE, and large
  /// regions.
  std::atomic<bool> block_slow_calls{};
  /// Slow calls block only in `ibv_modify_qp`.
  std::atomic<bool> block_only_modify_qp{};
  std::atomic<bool> corrupt_next_datagram{};
  /// The device never reports the last receive of a queue pair with an SRQ, as Soft-RoCE.
  std::atomic<bool> suppress_last_wqe_event{};
  /// If not 0, this replaces the profile's `max_ah`.
  std::atomic<int> max_address_handle_count{};
  /// The name of a verbs function that fails with ENOMEM, once `calls_before_failure` have passed.
  std::atomic<const char*> failing_call{};
  std::atomic<int> calls_before_failure{};
  /// If not 0, MADV_DONTFORK fails for a range that is not aligned to this, as for hugetlb pages.
  std::atomic<size_t> huge_page_size{};

  // The model updates these.
  std::atomic<int> slow_calls_running{};
  std::atomic<int> dead_host_resolution_count{};  ///< Attempts so far.
  std::atomic<int> address_handles{};
  std::atomic<int> queue_pairs{};
  std::atomic<int> last_ack_timeout{};
  std::atomic<void*> last_region{};
  Qos last_ah_qos{};
  Qos last_qp_qos{};

  /// Stops or resumes all that a host sends.
  void (*pause_port)(uint32_t host, bool paused);
};

}  // namespace device_model

extern "C" device_model::Controls device_model_controls;
