#include "tools/support/failure.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <format>
#include <optional>
#include <system_error>

#include "base/log.h"

namespace dapple::tool {
namespace {

std::optional<TeardownFailure> first_teardown_failure;

}  // namespace

std::string get_event_name(int event_number) {
  switch (event_number) {
#define DAPPLE_NAME(event) \
  case event:              \
    return #event
    DAPPLE_NAME(DAT_DTO_COMPLETION_EVENT);
    DAPPLE_NAME(DAT_CONNECTION_REQUEST_EVENT);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_ESTABLISHED);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_PEER_REJECTED);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_NON_PEER_REJECTED);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_DISCONNECTED);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_BROKEN);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_TIMED_OUT);
    DAPPLE_NAME(DAT_CONNECTION_EVENT_UNREACHABLE);
    DAPPLE_NAME(DAT_IB_DTO_EVENT);
    DAPPLE_NAME(DAT_IB_UD_CONNECTION_REQUEST_EVENT);
    DAPPLE_NAME(DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED);
    DAPPLE_NAME(DAT_IB_UD_CONNECTION_REJECT_EVENT);
    DAPPLE_NAME(DAT_IB_UD_CONNECTION_ERROR_EVENT);
#undef DAPPLE_NAME
    default:
      return std::format("event {:#x}", event_number);
  }
}

std::string get_status_text(DAT_DTO_COMPLETION_STATUS status) {
  static constexpr std::array names{"success",
                                    "flushed, because the connection ended",
                                    "the receive buffer is too small",
                                    "local endpoint error",
                                    "local protection error",
                                    "bad response",
                                    "remote access denied",
                                    "remote responder error",
                                    "transport error",
                                    "receiver not ready",
                                    "partial packet",
                                    "RMR operation failed",
                                    "local memory management error"};
  const auto index = static_cast<std::size_t>(status);
  return index < names.size() ? names[index] : std::format("status {}", index);
}

void print_error(std::string_view text) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name,
               log::escape_control_characters(text).c_str());
}

void record_teardown_failure(const TeardownFailure& failure) noexcept {
  if (!first_teardown_failure) first_teardown_failure = failure;
}

void check_teardown() {
  if (const auto& first = first_teardown_failure) {
    fail("cannot free {}: {}", first->object, first->describe(first->code));
  }
}

}  // namespace dapple::tool
