// The socket through which tools inspect an IA, with readers that stall or send invalid requests.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <filesystem>
#include <list>

#include "base/status_protocol.h"
#include "fixture.h"

namespace conformance {
namespace {

namespace status = dapple::status;

/// A connection to the one IA that this process has open.
class StatusReader {
 public:
  StatusReader() {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    for (const auto& link : std::filesystem::directory_iterator{"/proc/self/fd"}) {
      std::error_code error;
      if (read_symlink(link, error).string().find(status::socket_name) == std::string::npos)
        continue;
      link.path().string().copy(address.sun_path, sizeof address.sun_path - 1);
    }
    if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
      fail_test("cannot connect to the status socket");
    }
  }
  StatusReader(const StatusReader&) = delete;
  StatusReader& operator=(const StatusReader&) = delete;
  ~StatusReader() { close(socket_); }

  void send_request(std::string_view text) const {
    send(socket_, text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }
  /// The next message. Empty if the IA has closed the socket.
  std::string receive_message() const {
    pollfd poll_fd{socket_, POLLIN, 0};
    if (poll(&poll_fd, 1, test_timeout_us / 1000) != 1)
      fail_test("no message from the status socket within the test timeout");
    std::string message(2 * status::max_message_size, '\0');
    message.resize(std::max<ssize_t>(recv(socket_, message.data(), message.size(), 0), 0));
    return message;
  }
  std::string request_connections() const {
    send_request({&status::request_connections, 1});
    return receive_message();
  }

 private:
  int socket_ = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
};

int count_connections(const std::string& message) {
  int count = 0;
  for (size_t at = 0; (at = message.find("connection\tpeer:", at)) != std::string::npos; ++at)
    ++count;
  return count;
}

/// An IA that is connected to itself.
class Inspection : public testing::Test {
 protected:
  Inspection() {
    if (adapter.get_named_attribute("DAPPLE_LINK") == "UDP") pair_count = 600;
    for (int i = 0; i < pair_count; ++i) {
      const Endpoint active = endpoints.emplace_back(adapter.create_endpoint_like(client_ep));
      active.connect(listener.address, listener.qualifier);
      accept_connection(listener, active,
                        endpoints.emplace_back(adapter.create_endpoint_like(server_ep)));
    }
  }

  /// Reads the rest of a status report, and returns how many connections that lists.
  static int count_remaining_connections(const StatusReader& reader) {
    int count = 0;
    for (std::string message; !message.ends_with("\nend\n") && message != "end\n";) {
      message = reader.request_connections();
      if (message.empty()) fail_test("the IA has closed the status socket");
      EXPECT_LE(message.size(), status::max_message_size);
      count += count_connections(message);
    }
    return count;
  }

  int pair_count = 2;
  Adapter adapter;
  Listener listener = adapter.listen();
  Endpoint client_ep = adapter.create_endpoint();
  Endpoint server_ep = adapter.create_endpoint();
  std::vector<Endpoint> endpoints;
};

TEST_F(Inspection, ProceedsInBatchesAndToleratesFreedEndpoints) {
  if (pair_count == 2) GTEST_SKIP() << "so many queue pairs take too long on an emulated device";
  EXPECT_EQ(count_remaining_connections(StatusReader{}), 2 * pair_count);

  const StatusReader reader;
  const int first = count_connections(reader.request_connections());
  EXPECT_GT(first, 0);
  EXPECT_LE(first, 512);
  expect_message_delivered(endpoints[0], endpoints[1]);
  for (size_t i = 0; i + 2 < endpoints.size(); ++i) assert_success(dat_ep_free(endpoints[i]));
  EXPECT_EQ(count_remaining_connections(reader), 2);
}

TEST_F(Inspection, IsNotBlockedByReadersThatStallFloodOrSendInvalidRequests) {
  std::list<StatusReader> stalled(30);
  for (int i = 0; i < 1000; ++i) stalled.back().send_request({&status::request_connections, 1});
  for (const std::string& invalid_request :
       {std::string{"?"}, std::string{}, std::string(9000, 'c')}) {
    const StatusReader reader;
    reader.send_request(invalid_request);
    EXPECT_EQ(reader.receive_message(), "");
  }
  expect_message_delivered(endpoints[0], endpoints[1]);
  EXPECT_EQ(stalled.front().receive_message(), "") << "the IA keeps a descriptor for every reader";
  EXPECT_EQ(count_remaining_connections(StatusReader{}), 2 * pair_count);
}

}  // namespace
}  // namespace conformance
