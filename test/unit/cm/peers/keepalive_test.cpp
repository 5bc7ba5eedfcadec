// When a peer is declared dead, and how many probes that takes. Times are virtual.
#include "cm/peers/peers.h"

#include <gtest/gtest.h>

#include <deque>

namespace dapple::unit {
namespace {

Options make_options(uint32_t keepalive_seconds) {
  Options options;
  options.keepalive_seconds = keepalive_seconds;
  return options;
}

/// An IA with one idle connection. Its packets reach the other at once.
class IdleIa final : public Link, private cm::PeerObserver {
 public:
  enum class Condition { running, stopped, dead };

  IdleIa(Scheduler& scheduler, uint32_t address, Fabric fabric, uint32_t keepalive_seconds)
      : random_{address},
        peers{*this, scheduler, counters_, random_, make_options(keepalive_seconds)},
        scheduler_{scheduler} {
    local_address_ = {Ip::from_v4(address), 4000};
    fabric_ = fabric;
    mtu_ = 1472;
  }

  void connect_to(IdleIa& other) {
    other_ = &other;
    cm::Peer& peer = peers.find_or_create(other.local_address());
    peers.pair(peer, other.peers.find_or_create(local_address()).local_id, mtu_);
    peer.observers.push_back(*this);
    ++peer.keepalive_user_count;
  }

  void send(const TransportAddress& /*to*/, Bytes datagram, size_t /*size*/) override {
    if (condition != Condition::running) return;
    ++sent;
    outbox_.emplace_back(datagram.begin(), datagram.end());
    scheduler_.post_task(deliver_);
  }
  [[nodiscard]] uint32_t capacity(size_t /*size*/) const override { return 64; }

 private:
  void on_peer_lost(LossReason /*loss*/) override { loss_time = scheduler_.now(); }

  void deliver() {
    for (const auto& datagram : std::exchange(outbox_, {})) {
      const Time now = scheduler_.now();
      if (other_->condition == Condition::dead || now < other_->rejects_until) {
        // Linux's limit on ICMP errors, with its first burst used up.
        if (now < next_icmp_error_time_ || fabric_ != Fabric::udp) continue;
        next_icmp_error_time_ = std::max(next_icmp_error_time_, now - icmp_error_burst * 1s) + 1s;
        peers.on_port_closed(other_->local_address());
      } else if (other_->condition == Condition::running) {
        other_->peers.receive(local_address(), datagram);
      }
    }
  }

  Counters counters_;
  Random random_;

 public:
  cm::Peers peers;
  Condition condition = Condition::running;
  Time rejects_until{};  ///< Until then, its firewall responds with "port unreachable".
  int icmp_error_burst = 5;
  Time loss_time = never;
  uint32_t sent = 0;

 private:
  Scheduler& scheduler_;
  IdleIa* other_ = nullptr;
  Time next_icmp_error_time_{};
  std::vector<std::vector<std::byte>> outbox_;
  Task deliver_{Callback::to<&IdleIa::deliver>(this)};
};

struct IaPair {
  explicit IaPair(Fabric fabric = Fabric::udp, uint32_t keepalive_seconds = 60)
      : client{scheduler, 1, fabric, keepalive_seconds},
        server{scheduler, 2, fabric, keepalive_seconds} {
    client.connect_to(server);
    server.connect_to(client);
  }
  void run_for(Duration duration) {
    const Time end = now + duration;
    while (scheduler.next_deadline() <= end) {
      now = std::max(now, scheduler.next_deadline());
      scheduler.run_timers();
    }
    now = end;
  }
  void make_local_peers(bool has_server_ended) {
    const cm::Peers::LocalPeerQueries host{
        [](const TransportAddress&) { return true; },
        [=](const TransportAddress&) { return has_server_ended; }};
    client.peers.set_local_peer_queries(host);
    server.peers.set_local_peer_queries(host);
  }

  Time now{1h};
  Scheduler scheduler{&now};
  IdleIa client;
  IdleIa server;
};

/// Calls `test` at each moment of the keep-alive's cycle, and from the side of either peer.
void run_at_every_phase(auto test) {
  for (Duration phase = 8s; phase < 12s + 200ms; phase += 70ms) {
    for (const bool swapped : {false, true}) {
      IaPair pair;
      pair.run_for(phase);
      SCOPED_TRACE(phase / 1ms);
      test(pair, swapped ? pair.server : pair.client, swapped ? pair.client : pair.server);
    }
  }
}

TEST(IdlePeer, IsReportedWithin5SecondsOfClosingItsPort) {
  run_at_every_phase([](IaPair& pair, IdleIa& survivor, IdleIa& faulty_ia) {
    faulty_ia.condition = IdleIa::Condition::dead;
    pair.run_for(4900ms);
    EXPECT_NE(survivor.loss_time, never);
  });
}

TEST(IdlePeer, SurvivesAFirewallThatRejectsForHalfASecond) {
  run_at_every_phase([](IaPair& pair, IdleIa& survivor, IdleIa& faulty_ia) {
    faulty_ia.rejects_until = pair.now + 500ms;
    pair.run_for(20s);
    EXPECT_EQ(survivor.loss_time, never);
  });
}

TEST(StoppedPeer, SurvivesOccasionalFirewallRejectsAndIsReportedOnceDead) {
  run_at_every_phase([](IaPair& pair, IdleIa& survivor, IdleIa& faulty_ia) {
    faulty_ia.condition = IdleIa::Condition::stopped;
    for (int reload = 0; reload < 4; ++reload) {
      pair.run_for(11s);
      faulty_ia.rejects_until = pair.now + 1500ms;
    }
    pair.run_for(10s);
    EXPECT_EQ(survivor.loss_time, never);
    faulty_ia.condition = IdleIa::Condition::dead;
    pair.run_for(4900ms);
    EXPECT_NE(survivor.loss_time, never);
  });
}

TEST(StoppedPeer, IsReportedOnlyAfterTheWholeTimeoutHoweverLongItWasIdle) {
  for (const auto& [fabric, is_local] :
       {std::pair{Fabric::udp, false}, {Fabric::udp, true}, {Fabric::roce, false}}) {
    for (const uint32_t keepalive_seconds : {2, 60}) {
      const Duration timeout = keepalive_seconds * 1s;
      for (Duration idle_time = 5s; idle_time < 5s + timeout; idle_time += timeout / 23) {
        SCOPED_TRACE(testing::Message{} << keepalive_seconds << " s, idle for " << idle_time / 1ms
                                        << " ms");
        IaPair pair{fabric, keepalive_seconds};
        if (is_local) pair.make_local_peers(false);
        pair.run_for(idle_time);
        pair.server.condition = IdleIa::Condition::stopped;
        pair.run_for(timeout - 1ms);
        EXPECT_EQ(pair.client.loss_time, never);
        pair.run_for(timeout / (is_local ? 3 : 15) + 400ms);
        EXPECT_NE(pair.client.loss_time, never);
      }
    }
  }
}

TEST(LocalPeer, ThatHangsUpIsDeadOnlyIfItsProcessHasEnded) {
  for (const bool ended : {false, true}) {
    IaPair pair{Fabric::roce};
    pair.make_local_peers(ended);
    pair.server.condition = ended ? IdleIa::Condition::dead : IdleIa::Condition::stopped;
    pair.client.peers.on_local_peer_hang_up(pair.server.local_address());
    pair.run_for(ended ? 900ms : 50s);
    EXPECT_EQ(pair.client.loss_time != never, ended);
  }
}

TEST(IdlePeers, SendTheMinimumProbesForTheDocumentedTimeouts) {
  const auto count_packets_per_minute = [](IaPair& pair) {
    pair.run_for(10min + 1s);
    EXPECT_EQ(pair.client.loss_time, never);
    return std::max(pair.client.sent, pair.server.sent) / 10;
  };
  IaPair over_udp;
  EXPECT_EQ(count_packets_per_minute(over_udp), 15U);
  IaPair over_verbs{Fabric::roce};
  EXPECT_EQ(count_packets_per_minute(over_verbs), 15U);
  IaPair on_one_host;
  on_one_host.make_local_peers(false);
  EXPECT_EQ(count_packets_per_minute(on_one_host), 3U);
}

}  // namespace
}  // namespace dapple::unit
