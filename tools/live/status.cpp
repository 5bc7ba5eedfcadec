#include "tools/live/status.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <list>

#include "base/clock.h"
#include "base/file_descriptor.h"
#include "base/status_protocol.h"
#include "base/strings.h"

namespace dapple::live {
namespace {

// This stays well under the default limit of 1,024 descriptors.
constexpr size_t max_concurrent_query_count = 256;
// An IA with the most endpoints and peers that it may have needs fewer messages than this.
constexpr size_t max_message_count = 16 << 10;

/// The requests to one IA, and its response so far.
class StatusQuery {
 public:
  StatusQuery(ProcessStatus& owner, const std::string& path, char request, Duration timeout)
      : owner_{owner}, request_{request}, timeout_{timeout} {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    ucred listener{};
    socklen_t size = sizeof listener;
    if (connect(fd(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
      fail(errno == EAGAIN ? std::string{timeout_text}
                           : "cannot be queried: " + get_errno_text(errno));
    } else if (getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &listener, &size) != 0 ||
               listener.pid != owner.process.pid) {
      fail("has bound the status socket of another process");
    } else {
      send_request();
    }
  }

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] bool is_finished() const { return !socket_; }

  /// Reads the next message if it has arrived, or fails if the timeout has expired.
  void advance(std::string& buffer) {
    const ssize_t size = recv(fd(), buffer.data(), buffer.size(), 0);
    if (size < 0 && errno == EAGAIN) {
      if (Clock::now() > deadline_) fail(std::string{timeout_text});
      return;
    }
    if (size <= 0) return fail("closed the status socket early; it may have closed the IA");
    if (++message_count_ > max_message_count) return fail("sends a response that does not end");
    for (const std::string_view line : split_words({buffer.data(), size_t(size)}, "\n")) {
      if (line == "end") {
        owner_.ias.push_back(std::move(status_));
        socket_ = {};
        return;
      }
      parse_line(line);
    }
    send_request();
  }

 private:
  static constexpr std::string_view timeout_text =
      "does not respond; it may be frozen, short of descriptors, or busy in a CNO's agent";

  /// A request that cannot be sent ends in a timeout.
  void send_request() {
    send(fd(), &request_, 1, MSG_NOSIGNAL);
    deadline_ = Clock::now() + timeout_;
  }

  void parse_line(std::string_view line) {
    const std::string_view kind = line.substr(0, line.find('\t'));
    const std::string_view fields = line.substr(kind.size());
    if (kind == "ia") status_.ia = StatusLine{fields};
    if (kind == "setting") status_.settings.emplace_back(fields);
    if (kind == "counter") status_.counters.emplace_back(fields);
    if (kind == "peer") status_.peers.emplace_back(fields);
    if (kind == "connection") status_.connections.emplace_back(fields);
  }

  void fail(std::string error) {
    owner_.error = std::move(error);
    socket_ = {};
  }

  ProcessStatus& owner_;
  char request_;
  Duration timeout_;
  FileDescriptor socket_{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  Time deadline_{};
  size_t message_count_ = 0;
  IaStatus status_;
};

void wait_until_fewer_than(size_t limit, std::list<StatusQuery>& queries, std::string& buffer) {
  constexpr int poll_timeout_ms = 50;
  for (;;) {
    queries.remove_if([](const StatusQuery& each) { return each.is_finished(); });
    if (queries.size() < limit) return;
    std::vector<pollfd> poll_fds;
    poll_fds.reserve(queries.size());
    for (const StatusQuery& each : queries) poll_fds.push_back({each.fd(), POLLIN, 0});
    poll(poll_fds.data(), poll_fds.size(), poll_timeout_ms);
    for (StatusQuery& each : queries) each.advance(buffer);
  }
}

}  // namespace

StatusLine::StatusLine(std::string_view fields) : fields_{fields} {}

info::Cell StatusLine::get_cell(std::string_view name) const {
  for (size_t tab = fields_.find('\t'); tab != std::string::npos;
       tab = fields_.find('\t', tab + 1)) {
    std::string_view field = std::string_view{fields_}.substr(tab + 1);
    if (!field.starts_with(name)) continue;
    field = field.substr(name.size(), field.find('\t') - name.size());
    if (field.starts_with(':'))
      return log::escape_control_characters(field.substr(1, 4 * status::max_text_length));
    const auto value = field.starts_with('=') ? parse_integer(field.substr(1)) : std::nullopt;
    // With these bounds, differences of reported values cannot overflow.
    if (value && *value >= 0) return std::min(*value, int64_t{1} << 56);
  }
  return {};
}

std::string StatusLine::get_text(std::string_view name) const {
  info::Cell value = get_cell(name);
  auto* text = std::get_if<std::string>(&value);
  return text != nullptr ? std::move(*text) : "";
}

int64_t StatusLine::get_number(std::string_view name) const {
  const info::Cell value = get_cell(name);
  const auto* number = std::get_if<int64_t>(&value);
  return number != nullptr ? *number : 0;
}

std::vector<ProcessStatus> query_status(std::vector<Process> processes, Depth depth,
                                        std::chrono::milliseconds timeout) {
  std::vector<ProcessStatus> all;
  all.reserve(processes.size());
  for (Process& process : processes) all.push_back({std::move(process)});

  const char request = depth == Depth::peers ? status::request_peers : status::request_connections;
  std::string buffer(status::max_message_size, '\0');
  std::list<StatusQuery> queries;
  for (ProcessStatus& each : all) {
    if (each.process.stopped) continue;
    for (const std::string& path : each.process.sockets) {
      wait_until_fewer_than(max_concurrent_query_count, queries, buffer);
      queries.emplace_back(each, path, request, timeout);
    }
  }
  wait_until_fewer_than(1, queries, buffer);
  // Responses arrive in any order, and a stable order is easier to read.
  for (ProcessStatus& each : all) {
    std::ranges::sort(each.ias, {},
                      [](const IaStatus& status) { return status.ia.get_text("address"); });
  }
  return all;
}

}  // namespace dapple::live
