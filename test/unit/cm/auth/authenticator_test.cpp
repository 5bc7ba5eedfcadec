// Job keys and cookies in handshakes, pings and lookups.
#include "test/unit/cm/two_ias.h"

namespace dapple::unit::handshake {
namespace {

TEST_F(TwoIas, WithTheSameKeyConnectPingAndLookUp) {
  start_pair({'a'}, {'a'});
  EXPECT_EQ(ping().value().mismatch, std::nullopt);
  establish();
  EXPECT_EQ(count(CmOpcode::challenge), 1);
  active->connect_by_ip();
  run_for();
  EXPECT_EQ(listener->requests, 2);
  EXPECT_EQ(count(CmOpcode::challenge), 1) << "the cookie serves the second connection too";
}

TEST_F(TwoIas, WithAnotherKeyOrNoneAreRejected) {
  const std::vector<std::tuple<NodeSettings, NodeSettings, Mismatch>> cases{
      {{'a'}, {'b'}, Mismatch::different_keys},
      {{'a'}, {}, Mismatch::peer_has_no_key},
      {{}, {'a'}, Mismatch::local_has_no_key}};
  for (const auto& [active_settings, passive_settings, mismatch] : cases) {
    network.listening_users.clear();
    start_pair(active_settings, passive_settings);
    EXPECT_EQ(ping().value().mismatch, mismatch);
    active->connect(*listener);
    run_for();
    EXPECT_EQ(std::exchange(active->outcome, {}), Outcome::provider_rejected);
    recorded.clear();
    active->connect_by_ip();
    run_for();
    EXPECT_EQ(active->outcome, Outcome::provider_rejected);
    EXPECT_EQ(count(CmOpcode::req), 0) << "the lookup does not disclose the address";
    EXPECT_EQ(listener->requests, 0);
    EXPECT_EQ(listener->protocols().peers.size(), 0U);
  }
}

TEST_F(TwoIas, WithAKeyDetectAChangeToAnyByteOfARequest) {
  start_pair({'a'}, {'a'});
  establish();
  const Packet signed_request = *std::ranges::find_if(recorded, [](const Packet& sent) {
    return sent.is(CmOpcode::req) && !sent.parsed()->signed_content.empty();
  });
  recorded.clear();
  for (size_t i = 0; i < signed_request.bytes.size(); ++i) {
    network.wire.push_back(signed_request);
    network.wire.back().bytes[i] ^= std::byte{0x10};
  }
  run_for();
  EXPECT_EQ(listener->requests, 1);
  EXPECT_EQ(count(CmOpcode::mra) + count(CmOpcode::rep), 0);
}

TEST_F(TwoIas, WithAKeyRejectAReplayedRequest) {
  start_pair({'a'}, {'a'});
  establish();
  EXPECT_EQ(replay_requests(), 0) << "while the connection lasts";
  EXPECT_EQ(replay_requests(TransportAddress{active->local_address().ip, 4003}), 0)
      << "from another address";
  active->connection->disconnect(/*graceful=*/false);
  run_for();
  recorded.resize(8);
  EXPECT_EQ(replay_requests(), 0) << "once it has ended";
  run_for(2 * cm::TimeWait::linger);
  recorded.resize(8);
  EXPECT_EQ(replay_requests(), 0) << "once its time-wait has expired";
}

TEST_F(TwoIas, WithAKeyRejectARequestForAnEarlierProcess) {
  for (const std::optional<char> secret : {std::optional<char>{}, {'a'}}) {
    recorded.clear();
    start_pair({secret}, {secret});
    establish();
    start_pair({secret}, {secret});
    EXPECT_EQ(replay_requests(), secret ? 0 : 1);
  }
}

TEST_F(TwoIas, WithAKeyRenewAnExpiredCookie) {
  start_pair({'a'}, {'a'});
  establish();
  run_for(2 * cm::CmAuthenticator::cookie_lifetime);
  active->connect(*listener);
  run_for();
  EXPECT_EQ(listener->requests, 2);
  EXPECT_EQ(count(CmOpcode::challenge), 2);
}

TEST_F(TwoIas, WithAKeySendAnUnauthenticatedPeerNoMoreThanItHasSent) {
  start_pair({'b'}, {'a'});
  ping();
  active->connect(*listener);
  run_for();
  active->connect_by_ip();
  run_for();
  size_t request_size = 0;
  int response_count = 0;
  for (const Packet& sent : recorded) {
    if (sent.to == listener->local_address()) request_size = sent.bytes.size();
    if (sent.from != listener->local_address()) continue;
    EXPECT_LE(sent.bytes.size(), request_size);
    ++response_count;
  }
  EXPECT_EQ(response_count, 3);
}

}  // namespace
}  // namespace dapple::unit::handshake
