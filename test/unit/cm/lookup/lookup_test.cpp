// Finding a listener by IP address and qualifier.
#include "test/unit/cm/two_ias.h"

namespace dapple::unit::handshake {
namespace {

TEST_F(TwoIas, FindTheirOwnUsersListenerFirst) {
  // The first user's listener has the port that is queried first.
  for (const auto& [user, expected_request_count] : {std::pair{1001U, 1}, {1002U, 0}}) {
    network.listening_users.clear();
    Node& first = start(4003, {.user = 1000});
    first.listen();
    start_pair({.user = user}, {.user = 1001});
    active->connect_by_ip();
    run_for();
    EXPECT_EQ(listener->requests, expected_request_count);
    EXPECT_EQ(first.requests, 1 - expected_request_count);
  }
}

TEST_F(TwoIas, ShareOneLookupAmongManyConnectsAndRetransmitItOnce) {
  constexpr int connect_count = 500;
  start_pair();
  for (int i = 0; i < connect_count; ++i) active->connect_by_ip();
  EXPECT_LT(std::exchange(network.wire, {}).size(), 100U);
  run_for(100ms);
  EXPECT_EQ(listener->requests, connect_count);
}

}  // namespace
}  // namespace dapple::unit::handshake
