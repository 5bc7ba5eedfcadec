// All that Dapple knows of each MPI stack. dapple-run, Dapple's libdat2 and `dapple-info --binary`
// read this table, and a test compares the table in docs/mpi.md with it.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

namespace dapple {

struct StackSetting {
  enum class Scope {
    always,        ///< dapple-run sets it, unless the user has.
    without_rdma,  ///< The same, on a host that has no RDMA device. Ranks may thus differ in it.
    required,   ///< `dapple-run --require` sets it, also over a user's value that allows fallback.
    large_job,  ///< libdat2 sets it in each rank of a large job, unless the user has.
    /// The same in a small job without an RDMA device, if the executable has no one-sided calls.
    two_sided_only,
  };

  std::string_view variable;
  std::string_view value;
  Scope scope = Scope::always;
  /// The setting is omitted if the user has set one of these variables.
  std::array<std::string_view, 4> conflicts{};
  /// If not 0, this many times the job's rank count is added to the numeric `value`.
  uint32_t increment_per_rank = 0;

  /// Whether this process's environment has one of the `conflicts`.
  [[nodiscard]] bool has_conflict() const {
    return std::ranges::any_of(conflicts, [](std::string_view name) {
      return !name.empty() && std::getenv(std::string{name}.c_str()) != nullptr;
    });
  }
};

/// A job with more ranks than this is large.
inline constexpr uint32_t max_small_job_rank_count = 64;

inline bool has_rdma_device() { return access("/dev/infiniband", F_OK) == 0; }

/// As a value, stands for the name of the job's default adapter.
inline constexpr std::string_view adapter_placeholder = "ADAPTER";

struct Stack {
  std::string_view name;
  std::string_view dat_versions;
  std::string_view test_coverage;  ///< What the project's results for this stack were run on.
  /// Strings, one of which occurs in the stack's library or in a program that contains the stack.
  std::array<std::string_view, 2> signatures;
  /// Variables whose values name adapters, which the stack looks for in the registry's list.
  std::array<std::string_view, 5> adapter_variables;
  std::span<const StackSetting> settings;
};

namespace stack_settings {

using enum StackSetting::Scope;

inline constexpr StackSetting mvapich2[] = {
    {"MV2_DAPL_PROVIDER", adapter_placeholder},
    // All messages use the rendezvous protocol while the send queue, of 64 entries, is full.
    {"MV2_DEFAULT_MAX_SEND_WQE", "256"},
    // It posts one segment, but requests 20, which makes each queue entry 368 bytes and not 64.
    {"MV2_DEFAULT_MAX_SG_LIST", "1"},
    // Above this rank count it connects on demand, from a thread that races for the buffer pool.
    {"MV2_ON_DEMAND_THRESHOLD", "1048576"},
    // Above this size, 4 to 12 KiB by default, a message uses the rendezvous protocol. One-sided
    // calls hang if it is raised, and above 12 KiB a stream loses half of its bandwidth. Only the
    // sender reads it, so ranks may differ.
    {"MV2_IBA_EAGER_THRESHOLD", "12288", two_sided_only},
    // The RDMA rings take 64 buffers for each peer, and one-sided calls a second endpoint.
    {"MV2_USE_RDMA_FAST_PATH", "0", large_job},
    {"MV2_USE_RDMA_ONE_SIDED", "0", large_job},
    // 16 receive buffers for each peer, not 88. With an initial depth of at most 8, each buffer is
    // a credit. Flow control deadlocks with fewer than 15 credits.
    {"MV2_PREPOST_DEPTH", "8", large_job, {"MV2_INITIAL_PREPOST_DEPTH"}},
    {"MV2_INITIAL_PREPOST_DEPTH", "8", large_job},
    // One EVD, of 6000 events by default, takes the completions for all peers.
    {"MV2_DEFAULT_MAX_CQ_SIZE", "6000", large_job, {}, 48},
};

inline constexpr StackSetting open_mpi[] = {
    // The udapl BTL ranks above TCP, but below the verbs BTL, which has 1024.
    {"OMPI_MCA_btl_udapl_exclusivity", "1025"},
    // It would use TCP between hosts whose adapters are in different IP subnets.
    {"OMPI_MCA_btl_udapl_compare_subnet", "0"},
    // Above this size, 8 KiB by default, a message uses the rendezvous protocol. This is the limit
    // of its TCP BTL. All ranks must agree on it, and it must not exceed the size of the other
    // fragments.
    {"OMPI_MCA_btl_udapl_eager_limit", "65536", always, {"OMPI_MCA_btl_udapl_max_send_size"}},
    // By default it copies 512 KiB of a long message and writes the rest in fragments of 128 KiB,
    // to hide the time of registration. Without a device, registering takes no time.
    {"OMPI_MCA_btl_udapl_rndv_eager_limit", "0", without_rdma},
    {"OMPI_MCA_btl_udapl_rdma_pipeline_send_length", "0", without_rdma},
    {"OMPI_MCA_btl_udapl_rdma_pipeline_frag_size", "16777216", without_rdma},
    {"OMPI_MCA_btl", "udapl,sm,self", required},
    // The other PMLs use networks without a BTL.
    {"OMPI_MCA_pml", "ob1", required},
};

// DAPL is the first fabric that it tries, so only the fallback has to be disabled. From 2019 it
// warns of every DAPL setting. That of I_MPI_FALLBACK is the only warning that can be disabled.
inline constexpr std::array<std::string_view, 4> intel_fabric_variables{
    "I_MPI_DEVICE", "I_MPI_FABRICS", "I_MPI_FABRICS_LIST", "I_MPI_VAR_CHECK_SPELLING"};
inline constexpr StackSetting intel_mpi[] = {
    {"I_MPI_FALLBACK", "0", always, intel_fabric_variables},
    {"I_MPI_VAR_CHECK_SPELLING", "0", always, intel_fabric_variables},
    {"I_MPI_FABRICS", "shm:dapl", required},
    {"I_MPI_FALLBACK", "0", required},
    // From 2019 it ignores the two above. No libfabric provider has this name.
    {"I_MPI_OFI_PROVIDER", "dapl", required},
};

inline constexpr StackSetting platform_mpi[] = {
    // Otherwise it selects uDAPL only if an RDMA kernel module is loaded.
    {"MPI_HASIC_UDAPL", adapter_placeholder},
    // Upper case makes it abort if the interconnect is unavailable.
    {"MPI_IC_ORDER", "UDAPL", required},
};

}  // namespace stack_settings

inline constexpr Stack mvapich2_stack{"MVAPICH2",
                                      "2.0 or 1.2",
                                      "version 1.7",
                                      {"MV2_ON_DEMAND_THRESHOLD"},
                                      {},
                                      stack_settings::mvapich2};

inline constexpr Stack open_mpi_stack{"Open MPI",
                                      "1.2",
                                      "version 1.6",
                                      {"ompi_mpi_comm_world"},
                                      {"OMPI_MCA_btl_udapl_if_include"},
                                      stack_settings::open_mpi};

inline constexpr Stack intel_mpi_stack{
    "Intel MPI",
    "2.0 or 1.2",
    "a model only",
    {"Intel(R) MPI Library"},
    {"I_MPI_DAPL_PROVIDER", "I_MPI_DAPL_PROVIDER_LIST", "I_MPI_DAPL_UD_PROVIDER", "I_MPI_DEVICE"},
    stack_settings::intel_mpi};

inline constexpr Stack platform_mpi_stack{"HP-MPI, Platform MPI", "2.0 or 1.2",
                                          "a model only",         {"hpmp_comm_world", "MPI_ICLIB_"},
                                          {"MPI_HASIC_UDAPL"},    stack_settings::platform_mpi};

inline constexpr std::array all_stacks{&mvapich2_stack, &open_mpi_stack, &intel_mpi_stack,
                                       &platform_mpi_stack};

}  // namespace dapple
