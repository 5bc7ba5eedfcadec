// How the two sides of a dtest tool find each other, and what OFA's tools of that name expect.
#pragma once

#include <chrono>
#include <functional>

#include "tools/support/command_line.h"
#include "tools/support/objects.h"
#include "tools/support/socket.h"

namespace dapple::tool {

/// The flags that all three tools have.
struct CommonSettings {
  std::string provider;
  std::string host;
  std::uint32_t qpn = 0;
  std::uint16_t lid = 0;
  std::uint16_t exchange_port = 15828;
  std::chrono::seconds timeout{120};
  bool server = false;
  bool verbose = false;

  /// With `has_q_without_value`, a -q that has no value is allowed and sets it.
  void declare_flags(CommandLine& line, bool* has_q_without_value = nullptr);
  [[nodiscard]] std::string get_provider_name() const;
};

/// Opens the IA and learns the peer's address, over TCP or from -q and -l.
class AddressExchange {
 public:
  /// With `mutual`, the client also sends its address to the server.
  explicit AddressExchange(const CommonSettings& common, bool mutual = false);

  [[nodiscard]] bool is_client() const { return is_client_; }
  [[nodiscard]] const Adapter& adapter() const { return adapter_; }
  /// In a server, known after wait_for_client().
  [[nodiscard]] const Address& peer() const { return peer_->address; }

  /// Sends the local address to a client that connects over TCP, and returns the first connection
  /// request.
  ConnectionRequest wait_for_client(const EventQueue& requests, bool datagram);

 private:
  std::string find_provider();
  void send_peer_info();
  void receive_peer_info();

  const CommonSettings& common_;
  bool is_client_;
  bool mutual_;
  std::optional<Socket> socket_;
  std::optional<PeerInfo> peer_;
  Adapter adapter_;
};

void print_attributes(std::span<const DAT_NAMED_ATTR> attributes);

/// Simulates a slow consumer, to exercise a provider's retransmissions.
void delay_accept(std::chrono::seconds delay);

/// dtest and dtestcm connect with 48 ascending bytes, and accept with each one higher.
std::vector<std::uint8_t> make_request_data();
std::vector<std::uint8_t> make_reply_data();
/// Providers may pad private data, so only the expected length is compared.
void verify_private_data(ConstBytes actual, ConstBytes expected);

/// A region is announced as a DAT_RMR_TRIPLET with big-endian fields.
constexpr std::size_t region_message_size = sizeof(DAT_RMR_TRIPLET);
void encode_region(const DAT_RMR_TRIPLET& region, Bytes message);
DAT_RMR_TRIPLET decode_region(ConstBytes message);

/// Prints how long `phase` took, under its name.
void run_timed(const char* name, const std::function<void()>& phase);

}  // namespace dapple::tool
