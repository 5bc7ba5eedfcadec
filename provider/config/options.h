#pragma once

#include <cstdint>
#include <format>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/log.h"

namespace dapple {

enum class LinkChoice { automatic, verbs, udp, tcp };
enum class Fallback { none, automatic };
enum class DataMode { rc, rud };
enum class AddressForm { inet6, inet };

struct PortRange {
  uint16_t low;
  uint16_t high;
};

/// The settings of one IA, which never change once it is open. option_table.cpp has the default,
/// range and meaning of each.
struct Options {
  std::string
      selector;  ///< The entry's first word: auto, a device, an interface, an address or a subnet.
  uint32_t port{};  ///< The verbs port; 0 when none was given.
  std::string devices;
  Fallback fallback{};

  LinkChoice link{};
  DataMode mode{};
  AddressForm addr{};
  bool shm{};
  bool offload{};
  bool is_completion_buffered{};
  std::optional<uint32_t> gid;
  std::optional<PortRange> ports;
  std::string key_file;  ///< Empty for no job key.

  uint32_t keepalive_seconds{};
  uint32_t connect_seconds{};
  bool is_connect_failure_fatal{};
  uint32_t spin_microseconds{};

  // These go to an RDMA device's queue pairs, and OFA DAPL has a variable for each.
  uint32_t ack_timer{};
  uint32_t ack_retry{};
  uint32_t rnr_timer{};
  uint32_t rnr_retry{};
  uint32_t max_inline{};
  uint32_t wr_max{};  ///< 0 leaves the device's limit.
  uint32_t mtu{};     ///< In bytes; 0 sets no cap.
  uint32_t pkey{};    ///< 0 selects one from the port's table; see `find_pkey_index`.
  uint32_t sl{};
  bool global_routing{};
  uint32_t hop_limit{};
  uint32_t traffic_class{};
  bool is_traffic_class_auto{};  ///< `traffic_class` is 0, and RoCE follows the site's setting.
  bool fork_safe{};

  bool counters_at_close{};     ///< Also at exit, for an IA that is never closed.
  uint32_t counters_seconds{};  ///< 0 when counters are not printed at an interval.
  std::string stats_dir;        ///< Empty for no statistics file.
  log::Level log_level{};
  std::string log_file;
};

/// What an open returns for a word or value that is wrong.
inline constexpr DAT_RETURN invalid_setting_code =
    dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1);

/// Makes that error. The text must name the setting and the remedy.
template <class... Args>
std::unexpected<Error> make_config_error(std::format_string<Args...> text, Args&&... args) {
  return std::unexpected{
      Error{invalid_setting_code, std::format(text, std::forward<Args>(args)...)}};
}

/// Appends a description of the first non-ASCII character in `rejected_text`, which may look valid.
std::unexpected<Error> append_non_ascii_hint(Error error, std::string_view rejected_text);

/// Reads a registry entry's instance data, then the environment. Warns once of each variable that
/// is misspelt or clamped.
Result<Options> read_options(std::string_view instance_data);

}  // namespace dapple
