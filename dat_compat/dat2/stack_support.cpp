#include "dat_compat/dat2/stack_support.h"

#include <dlfcn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "base/job.h"
#include "base/launcher.h"
#include "base/log.h"
#include "base/strings.h"
#include "dat_compat/dat2/executable_symbols.h"
#include "dat_compat/registry/stacks.h"

namespace dapple::dat2 {
namespace {

std::string_view get_variable(std::string_view name) {
  const char* value = name.empty() ? nullptr : secure_getenv(std::string{name}.c_str());
  return value != nullptr ? value : "";
}

/// Open MPI's MPI_COMM_WORLD; null in any other program.
void* find_open_mpi_world() { return dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world"); }

bool is_open_mpi_process() { return find_open_mpi_world() != nullptr; }

void append_unique(std::vector<std::string>& names, std::string_view name) {
  if (!std::ranges::contains(names, name)) names.emplace_back(name);
}

void append_requested_adapters(std::vector<std::string>& names, const Stack& stack) {
  for (const std::string_view variable : stack.adapter_variables) {
    std::string_view value = get_variable(variable);
    // Its form is DEVICE[:ADAPTER].
    if (variable == "I_MPI_DEVICE") value.remove_prefix(std::min(value.find(':'), value.size()));
    if (value.starts_with(':')) value.remove_prefix(1);
    for (const std::string_view name : split_words(value, ",")) append_unique(names, name);
  }
}

// Open MPI treats no DAT result as fatal. But MPI_Init selects its "dpm" component after it has
// started the BTLs, and fails if that component does not exist. It prints the name.
constexpr const char* open_mpi_late_variable = "OMPI_MCA_dpm";
constexpr const char* missing_component = "Dapple-could-not-open-its-adapter";
std::atomic<bool> has_listed_adapters;
std::atomic<bool> has_open_failed;

void fail_open_mpi_init() {
  if (is_open_mpi_process()) setenv(open_mpi_late_variable, missing_component, 1);
}

DAT_EVD_DEQUEUE_FUNC provider_evd_dequeue;

DAT_RETURN dequeue_for_open_mpi(DAT_EVD_HANDLE evd, DAT_EVENT* event) {
  const DAT_RETURN code = provider_evd_dequeue(evd, event);
  if (code != DAT_SUCCESS) return code;
  if (event->event_number == DAT_CONNECTION_EVENT_NON_PEER_REJECTED ||
      event->event_number == DAT_CONNECTION_EVENT_TIMED_OUT ||
      event->event_number == DAT_CONNECTION_EVENT_UNREACHABLE) [[unlikely]] {
    constexpr int mpi_err_other = 16;
    const auto call_handler = reinterpret_cast<int (*)(void* communicator, int error)>(
        dlsym(RTLD_DEFAULT, "MPI_Comm_call_errhandler"));
    if (call_handler != nullptr) call_handler(find_open_mpi_world(), mpi_err_other);
  }
  return code;
}

/// MVAPICH2 does not list the adapters. Platform MPI may not either, but sets MPI_RANKID.
bool is_mvapich2_rank() {
  return get_launcher_rank() && !has_listed_adapters && get_variable("MPI_RANKID").empty();
}

DAT_EP_CONNECT_FUNC provider_ep_connect;

/// MVAPICH2 exits after a failed connect, but its Hydra ends the ranks on other hosts only if a
/// rank has died of a signal. Hydra kills a rank whose PMI socket closes, so this shuts that down.
DAT_RETURN connect_for_mvapich2(DAT_EP_HANDLE ep, DAT_IA_ADDRESS_PTR address,
                                DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout, DAT_COUNT data_size,
                                void* data, DAT_QOS qos, DAT_CONNECT_FLAGS flags) {
  const DAT_RETURN code =
      provider_ep_connect(ep, address, qualifier, timeout, data_size, data, qos, flags);
  if (code != dat_error(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE)) return code;
  constexpr unsigned max_kill_delay_seconds = 3;
  const auto pmi_socket = parse_integer(get_variable("PMI_FD"));
  if (pmi_socket && shutdown(static_cast<int>(*pmi_socket), SHUT_WR) == 0) {
    sleep(max_kill_delay_seconds);
  }
  return code;
}

void apply_rank_settings(StackSetting::Scope scope, uint32_t rank_count) {
  for (const Stack* stack : all_stacks) {
    for (const StackSetting& setting : stack->settings) {
      if (setting.scope != scope || setting.has_conflict()) continue;
      std::string value{setting.value};
      if (setting.increment_per_rank != 0) {
        value = std::to_string(parse_integer(value).value_or(0) +
                               int64_t{setting.increment_per_rank} * rank_count);
      }
      setenv(std::string{setting.variable}.c_str(), value.c_str(), 0);
    }
  }
}

/// Whether MVAPICH2 is linked in statically, without the function that all one-sided calls need.
bool lacks_one_sided_calls() {
  using namespace std::string_view_literals;
  const std::string names = read_executable_symbol_names();
  return names.contains("rdma_iba_eager_threshold\0"sv) && names.contains("MPI_Init\0"sv) &&
         !names.contains("MPI_Win_create\0"sv);
}

/// Only a rank knows the job's size and its own executable, and MVAPICH2 reads its variables before
/// its first DAT call.
[[gnu::constructor]] void apply_settings_for_this_rank() try {
  const uint32_t rank_count = read_job_identity(get_variable).rank_count.value_or(0);
  if (rank_count > max_small_job_rank_count) {
    apply_rank_settings(StackSetting::Scope::large_job, rank_count);
  } else if (rank_count > 1 && !has_rdma_device() && lacks_one_sided_calls()) {
    apply_rank_settings(StackSetting::Scope::two_sided_only, rank_count);
  }
} catch (const std::bad_alloc&) {
  log::warn("out of memory while choosing the settings of the MPI stack");
}

}  // namespace

std::vector<std::string> list_adapters(const Adapters& adapters) {
  std::vector<std::string> entry_names = adapters.get_entry_names();
  if (entry_names.empty()) entry_names.emplace_back("dapple-inet");
  std::vector<std::string> names;
  // Open MPI opens every adapter that is listed.
  if (is_open_mpi_process()) {
    append_requested_adapters(names, open_mpi_stack);
    if (names.empty()) names.push_back(entry_names[0]);
    return names;
  }
  // The other stacks take the first, unless a variable names one.
  append_requested_adapters(names, intel_mpi_stack);
  const std::string_view platform_adapter = get_variable(platform_mpi_stack.adapter_variables[0]);
  if (platform_adapter != default_adapter_alias && platform_adapter != "yes") {
    append_requested_adapters(names, platform_mpi_stack);
  }
  for (const std::string& name : entry_names) append_unique(names, name);
  for (const std::string& name : adapters.get_foreign_entry_names()) append_unique(names, name);
  return names;
}

std::string add_stack_defaults(std::string_view instance_data) {
  std::string result{instance_data};
  if (is_open_mpi_process()) {
    // Its udapl BTL takes IPv4 addresses only.
    result = add_default_option(result, "addr", "inet");
    // MPI_Send waits for the completion, but only to reuse the buffer, and MPI_Finalize waits until
    // every rank has received its messages.
    result = add_default_option(result, "completion", "buffered");
  }
  // MVAPICH2 ignores the event of a failed connect, and hangs. Other programs may retry.
  if (is_mvapich2_rank()) result = add_default_option(result, "connect_failure", "fatal");
  return result;
}

void adapt_function_table(DAT_PROVIDER& table) {
  if (is_mvapich2_rank()) {
    provider_ep_connect = std::exchange(table.ep_connect_func, connect_for_mvapich2);
  }
  if (!has_listed_adapters || !is_open_mpi_process()) return;
  provider_evd_dequeue = std::exchange(table.evd_dequeue_func, dequeue_for_open_mpi);
}

// If its if_include or if_exclude leaves no adapter, Open MPI opens none after it has listed them.
void on_adapters_listed() {
  has_listed_adapters = true;
  fail_open_mpi_init();
}

void on_open_finished(bool succeeded) {
  if (!succeeded) has_open_failed = true;
  if (has_open_failed) return fail_open_mpi_init();
  if (get_variable(open_mpi_late_variable) == missing_component) unsetenv(open_mpi_late_variable);
}

// Open MPI closes an IA abruptly only when a call after the open, such as the listen, has failed.
void on_abrupt_close() { on_open_finished(false); }

}  // namespace dapple::dat2
