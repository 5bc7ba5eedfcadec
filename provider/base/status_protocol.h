// How dapple-info --pid and dapple-top query a running IA.
//
// Each IA listens on a Unix SOCK_SEQPACKET socket whose file it has unlinked and keeps open. The
// only way to it is therefore /proc/PID/fd/N. The kernel opens that to the same user and root
// alone, from any network or mount namespace, and nothing is left behind when the process dies.
//
// A client sends a request of one byte for each message, so the IA works in short steps and never
// blocks. A message contains zero or more whole lines. A line is a kind and fields, separated by
// tabs. A field is NAME=NUMBER or NAME:TEXT, and is omitted when unknown. The line "end" comes
// last. Clients ignore unknown kinds and names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/log.h"

namespace dapple::status {

/// The socket's file has this in its name.
inline constexpr std::string_view socket_name = "/dapple-status-";

/// The first request decides whether the response has a line for each connection.
inline constexpr char request_peers = 'p';
inline constexpr char request_connections = 'c';

/// An IA ends a message once it has this many bytes, which take about 0.2 ms to write.
inline constexpr size_t message_flush_size = 24 << 10;
/// This leaves space for the last line, and is below the default size of a Unix socket's buffer.
inline constexpr size_t max_message_size = 64 << 10;
inline constexpr size_t max_text_length = 256;

/// Adds one line to a message.
class LineWriter {
 public:
  LineWriter(std::string& message, std::string_view kind) : message_{message} {
    if (!message_.empty()) message_ += '\n';
    message_ += kind;
  }

  LineWriter& add_number(std::string_view name, std::optional<int64_t> value) {
    if (value) start_field(name, '=') += std::to_string(*value);
    return *this;
  }
  LineWriter& add_text(std::string_view name, std::string_view value) {
    if (!value.empty())
      start_field(name, ':') += log::escape_control_characters(value.substr(0, max_text_length));
    return *this;
  }

 private:
  std::string& start_field(std::string_view name, char separator) {
    return message_.append(1, '\t').append(name).append(1, separator);
  }

  std::string& message_;
};

}  // namespace dapple::status
