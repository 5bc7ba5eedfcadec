#pragma once

#include <memory>

#include "cm/lookup/lookup.h"
#include "device/port.h"
#include "runtime/progress.h"

namespace dapple::cm {

/// Returns this process's user id outside its user namespace. Rootless containers that share a
/// network would otherwise all be user 0.
uint32_t get_host_user_id();

/// The sockets behind a Lookup.
///
/// Abstract Unix sockets record the claims, and carry queries within a host. A qualifier has two
/// names: one for each user, and a shared one that the first listener of any user takes.
///
/// Between hosts, each listener responds on a UDP port that is derived from its qualifier. With
/// `ports` an IA binds only one port for all purposes, so that lookups leave the others for data.
class LookupSockets final : public LookupTransport {
 public:
  /// All references but `settings` must outlive it.
  LookupSockets(Progress& progress, const Port& port, Link& link, const Lookup::Settings& settings,
                const Options& options, Counters& counters);
  ~LookupSockets();

  ClaimResult claim(uint64_t qualifier, Sharing sharing) override;
  void release(uint64_t qualifier) override { claims_.erase(qualifier); }
  bool is_claimed_by(uint32_t user, uint64_t qualifier) override;

  bool send_local_query(const Ip& host, uint64_t qualifier, Bytes query) override;
  Result<TransportAddress> open_query_socket() override;
  void send_query(const TransportAddress& to, Bytes query) override;
  void close_query_sockets() override;

 private:
  class UdpPort;
  class LocalPort;

  // `on_readable` shares the ownership of its socket, since a client may cancel its query during
  // that call.
  struct Claim {
    FileDescriptor shared_name;
    std::shared_ptr<LocalPort> local;
    std::shared_ptr<UdpPort> udp;
  };

  /// Whether lookups travel through the IA's data port.
  [[nodiscard]] bool uses_link() const { return ports_ && link_.fabric() == Fabric::udp; }
  Result<std::shared_ptr<UdpPort>> open_udp(std::optional<PortRange> ports);
  Result<std::shared_ptr<UdpPort>> get_port_in_range();
  std::shared_ptr<UdpPort> get_port_for_qualifier(uint64_t qualifier);
  std::shared_ptr<LocalPort> open_local(std::string_view name);

  Progress& progress_;
  const Port& port_;
  Link& link_;
  const Options& options_;
  Counters& counters_;
  uint32_t user_;
  std::optional<PortRange> ports_;
  std::unordered_map<uint64_t, Claim> claims_;
  std::unordered_map<uint16_t, std::weak_ptr<UdpPort>> by_port_number_;
  std::weak_ptr<UdpPort> in_range_;
  std::shared_ptr<UdpPort> udp_query_socket_;
  std::shared_ptr<LocalPort> local_query_socket_;
};

}  // namespace dapple::cm
