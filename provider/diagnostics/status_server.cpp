#include "diagnostics/status_server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "base/format.h"
#include "base/no_cancel.h"
#include "base/status_protocol.h"

namespace dapple {
namespace {

// Each client takes one of the program's file descriptors.
constexpr size_t max_status_client_count = 8;
constexpr Duration accept_retry_interval = 2s;
// Covers the time between two samples of dapple-top.
constexpr Duration wait_sampling_time = 60s;

/// Binds `socket` to a file that only its owner may use, and returns the file, unlinked.
FileDescriptor bind_to_unlinked_file(const FileDescriptor& socket, std::string_view directory,
                                     uint64_t id) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::format_to_n(address.sun_path, sizeof address.sun_path - 1, "{}{}{:x}", directory,
                   status::socket_name, id);
  if (fchmod(socket.get(), S_IRUSR | S_IWUSR) != 0 ||
      bind(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    return {};
  }
  FileDescriptor file{open(address.sun_path, O_PATH | O_NOFOLLOW | O_CLOEXEC)};
  unlink(address.sun_path);
  return file;
}

}  // namespace

StatusServer::StatusServer(Ia& ia, ScanState& scan_state)
    : ia_{ia},
      scan_state_{scan_state},
      listener_handler_{ia.progress(), Callback::to<&StatusServer::accept_client>(this)} {
  FileDescriptor listener{socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  FileDescriptor file;
  for (const char* directory : {"/dev/shm", "/tmp", "/var/tmp"}) {
    if (listener.is_within_fd_budget() && !file) {
      file = bind_to_unlinked_file(listener, directory, ia_.stack().random()());
    }
  }
  if (!file || listen(listener.get(), max_status_client_count) != 0 ||
      !listener_handler_.start(listener.get())) {
    log::info(
        "dapple-top cannot see {}: too few file descriptors are free, or /dev/shm, /tmp and "
        "/var/tmp are read-only",
        scan_state_.entry_name);
    return;
  }
  listener_ = std::move(listener);
  socket_file_ = std::move(file);
}

void StatusServer::accept_client() {
  const CancelDisableGuard no_cancel;
  FileDescriptor accepted{accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
  if (!accepted) {
    if (errno == EAGAIN) return;
    // Without a free file descriptor the listener stays readable, and would keep a core busy.
    listener_handler_.stop();
    ia_.progress().scheduler().schedule_timer(resume_timer_, Clock::now() + accept_retry_interval);
    return;
  }
  if (clients_.size() == max_status_client_count) clients_.pop_front();
  // The client joins the list only once its handler runs, since nothing else would remove it.
  std::list<Client> new_clients;
  Client& client = new_clients.emplace_back(*this, std::move(accepted));
  if (client.handler.start(client.socket.get())) clients_.splice(clients_.end(), new_clients);
}

void StatusServer::resume_accepting() {
  // The timer is set first, since `start` can throw.
  ia_.progress().scheduler().schedule_timer(resume_timer_, Clock::now() + accept_retry_interval);
  if (listener_handler_.start(listener_.get())) resume_timer_.cancel();
}

StatusServer::Client::Client(StatusServer& owner, FileDescriptor accepted_socket)
    : server{owner},
      socket{std::move(accepted_socket)},
      handler{owner.ia_.progress(), Callback::to<&Client::on_request>(this)} {}

void StatusServer::Client::on_request() {
  const CancelDisableGuard no_cancel;
  char request = 0;
  const ssize_t size = recv(socket.get(), &request, 1, MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return;

  // This client is destroyed on return, unless it is moved back to the server's list below.
  std::list<Client>& clients = server.clients_;
  std::list<Client> self;
  self.splice(self.end(), clients,
              std::ranges::find(clients, this, [](const Client& client) { return &client; }));
  if (size != 1 || (request != status::request_peers && request != status::request_connections)) {
    return;
  }
  if (!scan) {
    server.scan_state_.wait_sampler.sample_until(Clock::now() + wait_sampling_time);
    scan.emplace(server.ia_, server.scan_state_,
                 request == status::request_peers ? StatusScan::Listing::peers
                                                  : StatusScan::Listing::connections);
  }
  const std::string message = scan->run_step() + '\n';
  // The socket is full only if the client sends requests without reading the responses.
  const bool is_sent = send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL) > 0;
  if (is_sent && !scan->is_finished()) clients.splice(clients.end(), self);
}

}  // namespace dapple
