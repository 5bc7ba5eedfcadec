#include "config/option_table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <format>
#include <type_traits>

#include "base/strings.h"
#include "config/paths.h"

namespace dapple {
namespace {

using namespace std::string_view_literals;

constexpr uint32_t seconds_per_day = 86'400;

std::optional<uint32_t> parse_bounded_number(std::string_view text, uint32_t low, uint32_t high) {
  const auto value = parse_integer(text);
  if (!value || *value < low || *value > high) return std::nullopt;
  return static_cast<uint32_t>(*value);
}

template <auto field, uint32_t low, uint32_t high>
constexpr OptionSyntax number_syntax{
    [](std::string_view text, Options& options) {
      const auto value = parse_bounded_number(text, low, high);
      if (value) options.*field = *value;
      return value.has_value();
    },
    [] { return std::format("{} to {}", low, high); },
    [](int64_t value) { return std::clamp<int64_t>(value, low, high); }};

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = to_lower_case(text);
  if (word == "on" || word == "yes" || word == "true" || word == "1") return true;
  if (word == "off" || word == "no" || word == "false" || word == "0") return false;
  return std::nullopt;
}

template <auto field>
constexpr OptionSyntax switch_syntax{[](std::string_view text, Options& options) {
                                       const auto value = parse_switch(text);
                                       if (value) options.*field = *value;
                                       return value.has_value();
                                     },
                                     [] { return std::string{"on, off"}; },
                                     [](int64_t value) -> int64_t { return value != 0 ? 1 : 0; }};

/// `words` lists an enumeration's values in order.
template <auto field, const auto& words>
constexpr OptionSyntax word_syntax{
    [](std::string_view text, Options& options) {
      const auto word = std::ranges::find(words, to_lower_case(text));
      if (word == words.end()) return false;
      options.*field =
          static_cast<std::remove_reference_t<decltype(options.*field)>>(word - words.begin());
      return true;
    },
    [] { return join(words, ", "); }};

constexpr std::array link_words{"auto"sv, "verbs"sv, "udp"sv, "tcp"sv};
constexpr std::array fallback_words{"none"sv, "auto"sv};
constexpr std::array mode_words{"rc"sv, "rud"sv};
constexpr std::array addr_words{"inet6"sv, "inet"sv};
constexpr std::array connect_failure_words{"event"sv, "fatal"sv};
constexpr std::array completion_words{"delivered"sv, "buffered"sv};
constexpr std::array log_words{"off"sv, "error"sv, "warn"sv, "info"sv, "debug"sv};

constexpr OptionSyntax gid_syntax{[](std::string_view text, Options& options) {
                                    const auto index = parse_bounded_number(text, 0, 255);
                                    if (!index && !equals_ignoring_case(text, "auto")) return false;
                                    options.gid = index;
                                    return true;
                                  },
                                  [] { return std::string{"auto, 0 to 255"}; }};

constexpr OptionSyntax traffic_class_number_syntax = number_syntax<&Options::traffic_class, 0, 255>;
constexpr OptionSyntax traffic_class_syntax{
    [](std::string_view text, Options& options) {
      const bool is_auto = equals_ignoring_case(text, "auto");
      if (!traffic_class_number_syntax.store(is_auto ? "0" : text, options)) return false;
      options.is_traffic_class_auto = is_auto;
      return true;
    },
    [] { return std::string{"auto, 0 to 255"}; },
    [](int64_t value) { return std::clamp<int64_t>(value, 0, 255); }};

bool store_ports(std::string_view text, Options& options) {
  if (equals_ignoring_case(text, "any")) {
    options.ports.reset();
    return true;
  }
  const size_t dash = text.find('-');
  if (dash == std::string_view::npos) return false;
  const auto low = parse_bounded_number(trim_whitespace(text.substr(0, dash)), 1, UINT16_MAX);
  const auto high = parse_bounded_number(trim_whitespace(text.substr(dash + 1)), 1, UINT16_MAX);
  if (!low || !high || *low > *high) return false;
  options.ports = PortRange{static_cast<uint16_t>(*low), static_cast<uint16_t>(*high)};
  return true;
}
constexpr OptionSyntax ports_syntax{store_ports,
                                    [] { return std::string{"any, LOW-HIGH within 1 to 65535"}; }};

bool store_devices(std::string_view text, Options& options) {
  if (equals_ignoring_case(text, "any")) {
    options.devices.clear();
    return true;
  }
  // A number alone is a port written as DEVICE:PORT, which here would name a second device.
  const auto names = split_words(text, ":, \t");
  const auto is_number = [](std::string_view name) { return parse_integer(name).has_value(); };
  if (names.empty() || std::ranges::any_of(names, is_number)) return false;
  options.devices = join(names, ":");
  return true;
}
constexpr OptionSyntax devices_syntax{
    store_devices, [] { return std::string{"any, NAME[/PORT]:NAME[/PORT]:..."}; }};

bool store_counters(std::string_view text, Options& options) {
  const bool off = parse_switch(text) == false;
  const auto seconds = parse_bounded_number(text, 1, seconds_per_day);
  if (!off && !seconds && !equals_ignoring_case(text, "close")) return false;
  options.counters_at_close = !off;
  options.counters_seconds = seconds.value_or(0);
  return true;
}
constexpr OptionSyntax counters_syntax{
    store_counters, [] { return std::format("off, close, 1 to {}", seconds_per_day); }};

/// A path, or `word`, which leaves the field empty.
template <auto field, const std::string_view& word>
constexpr OptionSyntax path_syntax{[](std::string_view text, Options& options) {
                                     if (text.empty()) return false;
                                     options.*field =
                                         equals_ignoring_case(text, word) ? "" : expand_path(text);
                                     return true;
                                   },
                                   [] { return std::format("{}, a path", word); }};

constexpr std::string_view stderr_word = "stderr";
constexpr std::string_view none_word = "none";

/// An RDMA port rounds the cap down to one of its own sizes.
int64_t clamp_mtu(int64_t bytes) {
  return bytes <= 0 ? 0 : std::clamp<int64_t>(bytes, 256, 65'536);
}
constexpr OptionSyntax mtu_syntax{[](std::string_view text, Options& options) {
                                    const auto bytes = parse_integer(text);
                                    if (!bytes || *bytes != clamp_mtu(*bytes)) return false;
                                    options.mtu = static_cast<uint32_t>(*bytes);
                                    return true;
                                  },
                                  [] { return std::string{"0, 256 to 65536"}; }, clamp_mtu};

/// The nearest partition key is another partition, so this one is never clamped.
constexpr OptionSyntax pkey_syntax{number_syntax<&Options::pkey, 0, UINT16_MAX>.store,
                                   [] { return std::string{"0 to 0xffff"}; }};

constexpr auto all_options = std::to_array<OptionSpec>({
    {"link", "auto", word_syntax<&Options::link, link_words>,
     "What carries traffic between hosts. auto uses an active RDMA port if there is one, else "
     "UDP, which falls back to TCP where it is blocked. tcp sends no UDP."},
    {"mode", "rc", word_syntax<&Options::mode, mode_words>,
     "On an RDMA port: a queue pair per connection (rc), or reliable datagrams over a fixed number "
     "of queue pairs (rud)."},
    {"addr", "inet6", word_syntax<&Options::addr, addr_words>,
     "The family of the address that the IA reports. Open MPI needs inet."},
    {"shm", "on", switch_syntax<&Options::shm>, "Use shared memory between peers on one host."},
    {"devices", "any", devices_syntax,
     "What auto stands for. A process takes the item at its local rank, modulo the list's length."},
    {"fallback", "none", word_syntax<&Options::fallback, fallback_words>,
     "What to do when the device or interface in an entry does not exist: fail the open (none), or "
     "choose as auto does."},
    {"gid", "auto", gid_syntax, "The index in the RDMA port's GID table."},
    {"ports", "any", ports_syntax,
     "Listen only on these UDP and TCP ports. Every peer needs the same range."},
    {"offload", "on", switch_syntax<&Options::offload>,
     "Let the kernel or the NIC segment and coalesce UDP packets (GSO and GRO)."},
    {"completion", "delivered", word_syntax<&Options::is_completion_buffered, completion_words>,
     "When a send or write over UDP or rud completes: once it is in the peer's memory (delivered), "
     "or once Dapple has copied it (buffered), as on iWARP."},
    {"key_file", "none", path_syntax<&Options::key_file, none_word>,
     "A file with a job's secret. Only peers with the same secret can connect, look up or ping."},
    {"keepalive", "60", number_syntax<&Options::keepalive_seconds, 0, seconds_per_day>,
     "Seconds without a response after which a peer is declared dead. 0 disables keep-alive."},
    {"connect_time", "60", number_syntax<&Options::connect_seconds, 1, seconds_per_day>,
     "Seconds for which a connection request is retransmitted before UNREACHABLE."},
    {"connect_failure", "event",
     word_syntax<&Options::is_connect_failure_fatal, connect_failure_words>,
     "With fatal, dat_ep_connect waits until the peer acknowledges the request, and returns an "
     "error if the peer is unreachable or not listening. For stacks that ignore the failure "
     "event."},
    {"spin", "50", number_syntax<&Options::spin_microseconds, 0, 1'000'000>,
     "Microseconds for which a wait polls before it sleeps."},
    {"fork_safe", "on", switch_syntax<&Options::fork_safe>,
     "Protect memory that is registered with an RDMA device from fork, on kernels before Linux "
     "5.12."},
    {"counters", "off", counters_syntax,
     "Write the counters to the log when the IA closes or, given a number, also every that many "
     "seconds."},
    {"stats_dir", "none", path_syntax<&Options::stats_dir, none_word>,
     "A directory in which each IA writes its statistics, for dapple-info --summary."},
    {"log", "warn", word_syntax<&Options::log_level, log_words>,
     "The lowest severity that is logged."},
    {"log_file", "stderr", path_syntax<&Options::log_file, stderr_word>,
     "Where the log goes. A path gets .HOST.PID added, so each process has its own file."},
    {"ack_timer", "20", number_syntax<&Options::ack_timer, 0, 31>,
     "An RC queue pair waits 4.096 us times 2 to this power for an acknowledgement. 0 waits for "
     "ever.",
     "DAPL_ACK_TIMER"},
    {"ack_retry", "7", number_syntax<&Options::ack_retry, 0, 7>,
     "Retransmissions by an RC queue pair before the connection breaks.", "DAPL_ACK_RETRY"},
    {"rnr_timer", "12", number_syntax<&Options::rnr_timer, 0, 31>,
     "The verbs code for the pause after a send finds no receive. 12 is 0.64 ms.",
     "DAPL_RNR_TIMER"},
    {"rnr_retry", "7", number_syntax<&Options::rnr_retry, 0, 7>,
     "Retransmissions of an RC send that finds no receive. 7 has no limit.", "DAPL_RNR_RETRY"},
    {"max_inline", "64", number_syntax<&Options::max_inline, 0, 1024>,
     "Bytes of inline data to request for an RC queue pair.", "DAPL_MAX_INLINE"},
    {"wr_max", "0", number_syntax<&Options::wr_max, 0, 1 << 24>,
     "A cap on the depth of an endpoint's queues. 0 leaves the device's limit.", "DAPL_WR_MAX"},
    {"mtu", "0", mtu_syntax,
     "A cap in bytes on the MTU of an RDMA port, and of UDP, where the minimum is 576. 0 sets "
     "none.",
     "DAPL_IB_MTU"},
    {"pkey", "0", pkey_syntax,
     "The partition key. 0 takes that of a named IPoIB interface, else the port's first with full "
     "membership.",
     "DAPL_IB_PKEY"},
    {"sl", "0", number_syntax<&Options::sl, 0, 15>, "The service level.", "DAPL_IB_SL"},
    {"global_routing", "off", switch_syntax<&Options::global_routing>,
     "Send a global route header on InfiniBand. RoCE always has one.", "DAPL_GLOBAL_ROUTING"},
    {"hop_limit", "255", number_syntax<&Options::hop_limit, 0, 255>,
     "The hop limit in the global route header.", "DAPL_HOP_LIMIT"},
    {"traffic_class", "auto", traffic_class_syntax,
     "The traffic class in the global route header, or 4 times the DSCP of UDP and TCP. auto takes "
     "the port's default_roce_tos on RoCE, else 0.",
     "DAPL_TCLASS"},
});

}  // namespace

std::string OptionSpec::variable() const { return "DAPPLE_" + to_upper_case(key); }

std::span<const OptionSpec> get_option_table() { return all_options; }

}  // namespace dapple
