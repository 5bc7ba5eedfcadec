#pragma once

#include <list>
#include <optional>

#include "diagnostics/status_scan.h"

namespace dapple {

/// Serves dapple-top and dapple-info --pid, by the protocol of base/status_protocol.h. If the
/// socket cannot be created, the IA works without it.
class StatusServer {
 public:
  StatusServer(Ia& ia, ScanState& scan_state);

 private:
  struct Client {
    Client(StatusServer& owner, FileDescriptor accepted_socket);
    void on_request();

    StatusServer& server;
    FileDescriptor socket;
    FdHandler handler;
    std::optional<StatusScan> scan;
  };

  void accept_client();
  void resume_accepting();

  Ia& ia_;
  ScanState& scan_state_;
  FileDescriptor listener_;
  FileDescriptor socket_file_;  ///< Clients connect to it through /proc.
  FdHandler listener_handler_;
  Timer resume_timer_{Callback::to<&StatusServer::resume_accepting>(this)};
  std::list<Client> clients_;  ///< The least recently active comes first.
};

}  // namespace dapple
