#include "diagnostics/probe.h"

#include "base/scope_exit.h"
#include "objects/evd.h"

namespace dapple {
namespace {

constexpr Duration probe_interval = 100ms;
constexpr int attempts_per_size = 3;

Result<Target> require_same_fabric(const Result<Target>& target) {
  if (!target || target->kind != Target::Kind::other_fabric) return target;
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
              "the peer is on {}, or on the other IP version; use an entry of its kind",
              get_fabric_name(target->fabric));
}

std::unexpected<Error> make_timeout_error(const TransportStack& stack,
                                          const TransportAddress& from) {
  return fail(DAT_TIMEOUT_EXPIRED, DAT_NO_SUBTYPE, "no response from {}: {}",
              from.describe(stack.port().fabric), stack.explain_no_response(from));
}

std::unexpected<Error> make_rejection_error(const TransportStack& stack, const TransportAddress& by,
                                            cm::Mismatch mismatch) {
  return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE, "rejected by {}: {}",
              by.describe(stack.port().fabric), cm::describe_mismatch(mismatch));
}

/// Calls `send_request` every `probe_interval` until `waiter` is woken. Returns false at
/// `deadline`.
bool repeat_until_woken(Ia& ia, LockGuard& guard, Waiter& waiter, Time deadline,
                        auto send_request) {
  do {
    send_request();
    const auto wake =
        ia.progress().wait(guard, waiter, std::min(deadline, Clock::now() + probe_interval));
    if (wake == Progress::Wake::woken || wake == Progress::Wake::closing)
      return wake == Progress::Wake::woken;
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

Result<PingResult> ping_peer(Ia& ia, LockGuard& guard, const sockaddr* address,
                             DAT_TIMEOUT timeout) {
  TransportStack& stack = ia.stack();
  const auto target = require_same_fabric(stack.read_address(address));
  if (!target) return forward_error(target);
  if (target->kind == Target::Kind::host) {
    return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED,
                "an IP address names no IA; resolve it with a qualifier first");
  }
  cm::PingService& ping_service = stack.protocols().ping_service;
  if (ping_service.on_pong) return fail(DAT_INVALID_STATE, DAT_INVALID_STATE_IA_IN_USE);

  Waiter waiter;
  // Tokens count up, so that a late response still proves that its size is deliverable.
  const auto first_token = static_cast<uint32_t>(stack.random()());
  uint32_t next_token = first_token;
  std::optional<uint32_t> expected_token;
  cm::Paths paths{};
  std::optional<cm::Mismatch> mismatch_cause;
  uint32_t max_packet_size = 0;
  Time send_time;
  Duration min_round_trip = Duration::max();
  std::vector<std::byte> packet(stack.get_route_mtu(target->location));
  ping_service.on_pong = [&](const cm::PingService::Pong& response) {
    if (response.token - first_token >= next_token - first_token || response.size > packet.size())
      return;
    max_packet_size = std::max<uint32_t>(max_packet_size, response.size);
    if (expected_token != response.token) return;
    expected_token.reset();
    paths = response.paths;
    mismatch_cause = response.mismatch;
    min_round_trip = std::min(min_round_trip, Clock::now() - send_time);
    stack.progress().wake(waiter);
  };
  const ScopeExit remove_callback{[&] { ping_service.on_pong = nullptr; }};
  const auto ping_with_size = [&](uint32_t size, Time deadline) {
    expected_token = next_token++;
    send_time = Clock::now();
    return repeat_until_woken(ia, guard, waiter, deadline, [&] {
      ping_service.send_ping(target->location, Buffer{packet}.first(size), next_token - 1);
    });
  };
  const auto ping_with_min_size = [&] {
    return ping_with_size(cm::PingService::min_ping_size, make_deadline(timeout));
  };
  // Pings to an IA on this host go through shared memory, once the two are attached.
  stack.attach_local_peer(target->location);
  // The first pings include the time of wake-ups and address resolution.
  for (int i = 0; i < 5; ++i) {
    if (!ping_with_min_size()) return make_timeout_error(stack, target->location);
    if (mismatch_cause) return make_rejection_error(stack, target->location, *mismatch_cause);
  }
  for (uint32_t min_lost_size = packet.size() + 1, size = min_lost_size - 1;
       max_packet_size + 1 < min_lost_size; size = (max_packet_size + min_lost_size) / 2) {
    // A peer may merely be slow, so a size is lost only if a later short ping gets a response.
    if (!ping_with_size(size, Clock::now() + attempts_per_size * probe_interval) &&
        !ping_with_min_size()) {
      return make_timeout_error(stack, target->location);
    }
    if (max_packet_size < size) min_lost_size = size;
  }

  const cm::DataPath* path = stack.protocols().paths.find_fastest(target->location, paths);
  return PingResult{min_round_trip, max_packet_size, path != nullptr ? path->traits.name : "none"};
}

Result<sockaddr_in6> resolve_peer(Ia& ia, LockGuard& guard, const sockaddr* address,
                                  DAT_CONN_QUAL qualifier, DAT_TIMEOUT timeout) {
  struct LookupResponse final : cm::Lookup::Client {
    LookupResponse(TransportStack& owner, const Target& start) : stack{owner}, target{start} {}
    void on_listener_found(const Target& found) override {
      target = found;
      on_listener_not_found();
    }
    void on_mismatch(cm::Mismatch mismatch) override {
      mismatch_cause = mismatch;
      on_listener_not_found();
    }
    void on_listener_not_found() override {
      stack.lookup().cancel(*this);
      stack.progress().wake(waiter);
    }
    TransportStack& stack;
    Target target;
    std::optional<cm::Mismatch> mismatch_cause;
    Waiter waiter;
  };

  TransportStack& stack = ia.stack();
  const auto parsed_target = stack.read_address(address);
  if (!parsed_target) return forward_error(parsed_target);
  LookupResponse response{stack, *parsed_target};
  if (parsed_target->kind == Target::Kind::host) {
    const ScopeExit remove_callback{[&] { stack.lookup().cancel(response); }};
    Result<void> request_result;
    const bool has_response =
        repeat_until_woken(ia, guard, response.waiter, make_deadline(timeout), [&] {
          request_result = stack.lookup().start_query(response, parsed_target->location, qualifier);
          if (!request_result) stack.progress().wake(response.waiter);
        });
    if (!request_result) return forward_error(request_result);
    if (!has_response) return make_timeout_error(stack, parsed_target->location);
    if (response.mismatch_cause)
      return make_rejection_error(stack, parsed_target->location, *response.mismatch_cause);
    if (response.target.kind == Target::Kind::host) {
      return fail(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE,
                  "nothing listens on qualifier {} at {}", qualifier,
                  parsed_target->location.to_string());
    }
  }
  return require_same_fabric(response.target).transform([&](const Target& target) {
    return make_inet6_address(target.fabric, target.location, stack.options().sl);
  });
}

}  // namespace dapple
