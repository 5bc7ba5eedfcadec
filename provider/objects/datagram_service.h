#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cm/handshake/connection.h"

namespace dapple {

class Ep;

/// The counterpart of a connection for an endpoint of the raw UD extension: a queue pair that is
/// always open, and any number of exchanges, which are handshakes that only swap addresses. Its
/// endpoint owns it, and every call needs the IA's lock.
class DatagramService final : public cm::EndpointCallbacks, private Channel::Observer {
 public:
  explicit DatagramService(Ep& endpoint) : endpoint_{endpoint} {}
  DatagramService(const DatagramService&) = delete;
  DatagramService& operator=(const DatagramService&) = delete;
  ~DatagramService();

  /// Must succeed before any other call.
  Result<void> open();
  Channel& channel() { return *channel_; }

  /// Tracks an exchange that the consumer has started or accepted. It ends in an event.
  void begin(cm::Connection& exchange);
  Result<void> free_exchange(DAT_CONTEXT context);
  /// Returns the index of a consumer's address handle in the AddressHandleTable, or nothing if it
  /// is invalid.
  [[nodiscard]] std::optional<uint64_t> find_handle_index(const DAT_IB_ADDR_HANDLE* address) const;
  Result<void> free_address_handle(const DAT_IB_ADDR_HANDLE* address);

 private:
  void post_event(int number, DAT_IB_EXT_TYPE kind, const cm::Connection& exchange,
                  Bytes private_data);
  void post_failure(const cm::Connection& exchange);

  EndpointQueues& queues() override;
  [[nodiscard]] uint32_t datagram_qpn() const override { return qpn_; }
  void on_established(cm::Connection& exchange, Bytes private_data) override;
  void on_ended(cm::Connection& exchange, cm::Outcome outcome, Bytes private_data) override;
  // The channel has no peer, so it can only break.
  void on_peer_ready() override {}
  void on_drained() override {}
  void on_peer_closed() override {}
  void on_broken() override;

  Ep& endpoint_;
  uint32_t qpn_ = 0;
  std::unordered_map<uint32_t, cm::Connection*> exchanges_;
  /// The private data of events, by their context.
  std::unordered_map<uint64_t, std::vector<std::byte>> private_data_;
  uint64_t last_context_ = 0;
  std::unique_ptr<Channel> channel_;
};

}  // namespace dapple
