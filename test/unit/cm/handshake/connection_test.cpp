// The states of the handshake.
#include "test/unit/cm/two_ias.h"

namespace dapple::unit::handshake {
namespace {

/// The passive side has accepted, and its channel has yet to open.
class DeferredChannel : public TwoIas {
 protected:
  void SetUp() override {
    start_pair();
    active->deferred_path.enabled = true;
    active->connect(*listener, 10s);
    run_for();
    ASSERT_TRUE(listener->connection->accept(*listener, {}));
  }
  void reach_rep_received() {
    listener->deferred_path.finish();
    run_for();
    ASSERT_EQ(active->state(), "confirming");
  }
  const Result<void> no_route = fail(DAT_INVALID_ADDRESS, DAT_NO_SUBTYPE, "no route");
};

TEST_F(DeferredChannel, DelaysTheReplyAndThenTheRtu) {
  run_for(3s);
  EXPECT_EQ(listener->state(), "accepting");
  EXPECT_GT(count(CmOpcode::mra), 0);
  EXPECT_EQ(count(CmOpcode::rep), 0);
  reach_rep_received();
  run_for(3s);
  EXPECT_GT(count(CmOpcode::rep), 1);
  EXPECT_FALSE(active->established || listener->established);
  active->deferred_path.finish();
  run_for();
  EXPECT_TRUE(active->established && listener->established);
}

TEST_F(DeferredChannel, ThatFailsOnThePassiveSideEndsBothSides) {
  listener->deferred_path.finish(no_route);
  run_for();
  EXPECT_EQ(active->outcome, Outcome::provider_rejected);
  EXPECT_EQ(listener->outcome, Outcome::accept_failed);
}

TEST_F(DeferredChannel, ThatFailsOnTheActiveSideEndsBothSides) {
  reach_rep_received();
  active->deferred_path.finish(no_route);
  run_for();
  EXPECT_EQ(active->outcome, Outcome::unreachable);
  EXPECT_EQ(listener->outcome, Outcome::accept_failed);
}

TEST_F(DeferredChannel, IsCancelledWhenTheActiveSideTimesOut) {
  run_for(11s);
  EXPECT_EQ(active->outcome, Outcome::timed_out);
  EXPECT_EQ(listener->outcome, Outcome::accept_failed);
  EXPECT_EQ(listener->deferred_path.waiting, nullptr);
}

TEST_F(DeferredChannel, IsCancelledByADisconnect) {
  listener->connection->disconnect(/*graceful=*/true);
  run_for();
  EXPECT_EQ(listener->outcome, Outcome::disconnected);
  EXPECT_EQ(active->outcome, Outcome::provider_rejected);
  EXPECT_EQ(listener->deferred_path.waiting, nullptr);
}

TEST_F(DeferredChannel, KeepsTheConnectTimeout) {
  reach_rep_received();
  run_for(11s);
  EXPECT_EQ(active->outcome, Outcome::timed_out);
  EXPECT_EQ(listener->outcome, Outcome::accept_failed);
  EXPECT_EQ(active->deferred_path.waiting, nullptr);
}

TEST_F(TwoIas, KeepAnAcknowledgedRequestWhileTheListenerAcknowledgesOthers) {
  start_pair();
  active->connect(*listener);
  const uint32_t starved_id = active->connection->id();
  active->connect(*listener);
  run_for(2s);
  mutate_packet = [&](Packet& sent) {
    if (sent.is(CmOpcode::req) && sent.parsed()->message.source_id == starved_id)
      sent.bytes.clear();
  };
  run_for(200s);
  EXPECT_EQ(active->outcome, std::nullopt);

  mutate_packet = [](Packet& sent) { sent.bytes.clear(); };
  run_for(55s);
  EXPECT_EQ(active->outcome, std::nullopt);
  run_for(15s);
  EXPECT_EQ(active->outcome, Outcome::unreachable);
  EXPECT_EQ(active->protocols().manager.get_connection_count(), 0);
}

TEST_F(TwoIas, ExchangeTheirProcessIdentities) {
  start_pair();
  establish();
  for (const auto& [end, pid] : {std::pair{active, 4002U}, {listener, 4001U}}) {
    const cm::ProcessIdentity& identity = end->connection->peer()->identity;
    EXPECT_EQ(identity.host_name(), "node");
    EXPECT_EQ(identity.pid, pid);
    EXPECT_EQ(identity.rank, 0U);
  }
  const cm::ProcessIdentity long_name{
      cm::ProcessIdentity::shorten_host_name("hpc-compute-node-017.example.org")};
  EXPECT_EQ(long_name.host_name(), "~ompute-node-017");
}

TEST_F(TwoIas, ReportAConnectStatusWithoutWaitingForTheConsumer) {
  start_pair();
  active->options.is_connect_failure_fatal = true;
  active->connect(*listener);
  cm::ConnectStatus status;
  active->connection->set_connect_status(status);
  EXPECT_TRUE(status.is_pending);
  run_for();
  EXPECT_FALSE(status.is_pending || status.has_failed);
  EXPECT_EQ(count(CmOpcode::req), 1);
}

TEST_F(TwoIas, ReportAFailedConnectStatusIfNothingListensOrResponds) {
  for (const bool has_ia : {false, true}) {
    active = &start(4001);
    if (has_ia) start(4003);
    active->connect({Target::Kind::adapter, {active->local_address().ip, 4003}, Fabric::udp});
    cm::ConnectStatus status;
    active->connection->set_connect_status(status);
    run_for(has_ia ? 2s : 70s);
    EXPECT_FALSE(status.is_pending);
    EXPECT_TRUE(status.has_failed);
  }
}

}  // namespace
}  // namespace dapple::unit::handshake
