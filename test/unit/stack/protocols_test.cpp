// The address exchange of raw UD endpoints, through the assembled protocols.
#include "stack/protocols.h"
#include <gtest/gtest.h>
#include <format>
#include "config/option_table.h"
#include "test/unit/recording_link.h"

namespace dapple::unit {
namespace {

/// An IA with one raw UD endpoint.
class UdNode final : public cm::EndpointCallbacks, public cm::Listener {
 public:
  static constexpr uint64_t qualifier = 7;

  UdNode(uint32_t port, const Time& now) : link{port}, scheduler{&now} {
    manager.listen(qualifier, *this);
  }

  bool on_request(cm::Connection& request) override {
    ++requests;
    pending_request = &request;
    return true;
  }
  EndpointQueues& queues() override { return queues_; }
  [[nodiscard]] uint32_t datagram_qpn() const override { return link.local_address().qpn + 100; }
  void on_established(cm::Connection& exchange, Bytes /*private_data*/) override {
    outcomes.push_back(std::format("QPN {}", exchange.remote_qpn()));
  }
  void on_ended(cm::Connection& /*exchange*/, cm::Outcome outcome, Bytes /*data*/) override {
    outcomes.emplace_back(outcome == cm::Outcome::peer_rejected ? "rejected" : "failed");
  }

  RecordingLink link;
  Scheduler scheduler;
  Counters counters;
  Random random{link.local_address().qpn};
  Options options = parse_configuration("", {}).value().options;
  Protocols protocols{{link, scheduler, counters, random, options}};
  cm::Manager& manager = protocols.manager;
  cm::Connection* pending_request = nullptr;
  int requests = 0;
  std::vector<std::string> outcomes;

 private:
  Regions regions_;
  EndpointQueues queues_{regions_};
};

/// One exchange of UD addresses, in which a fault hits the first message with a given opcode.
class Exchange {
 public:
  enum class PacketFault { lost, duplicated, delayed };

  Exchange(bool accepted, cm::CmOpcode faulty_opcode, PacketFault fault)
      : faulty_opcode_{faulty_opcode}, fault_{fault} {
    const Target target{Target::Kind::adapter, listener.link.local_address(), Fabric::udp};
    EXPECT_TRUE(active.manager.connect(active, target, UdNode::qualifier, Duration::max(), {}));
    for (const Time end = now + 3min; now < end; now += now < Time{} + 5s ? 1ms : 1s) {
      deliver_packets(active, listener);
      if (cm::Connection* request = std::exchange(listener.pending_request, nullptr)) {
        if (!accepted) request->reject({});
        EXPECT_TRUE(!accepted || request->accept(listener, {}));
      }
      deliver_packets(listener, active);
    }
  }

  Time now{};
  UdNode active{1, now};
  UdNode listener{2, now};
  bool is_fault_injected = false;

 private:
  void deliver_packets(UdNode& from, UdNode& to) {
    from.scheduler.run_pending_tasks();
    from.scheduler.run_timers();
    if (delayed_from_ == &from && now >= Time{} + 3s) {
      delayed_from_ = nullptr;
      from.link.sent.push_back(delayed_);
    }
    for (const Datagram& datagram : std::exchange(from.link.sent, {})) {
      const auto parsed = cm::parse(datagram, Fabric::udp);
      const bool is_faulty = parsed && parsed->message.get_opcode() == faulty_opcode_ &&
                             !std::exchange(is_fault_injected, true);
      if (is_faulty && fault_ != PacketFault::lost) {
        delayed_ = datagram;
        delayed_from_ = &from;
      }
      if (!is_faulty || fault_ == PacketFault::duplicated)
        to.protocols.demultiplexer.on_datagram(from.link.local_address(), datagram);
    }
  }

  cm::CmOpcode faulty_opcode_;
  PacketFault fault_;
  Datagram delayed_;
  const UdNode* delayed_from_ = nullptr;
};

TEST(UdExchange, HasOneOutcomeAtEachEndWhicheverMessageIsLostDuplicatedOrDelayed) {
  using enum cm::CmOpcode;
  using enum Exchange::PacketFault;
  using Outcomes = std::vector<std::string>;
  for (const cm::CmOpcode faulty_opcode : {req, rep, rtu, consumer_rej, provider_rej}) {
    for (const Exchange::PacketFault fault : {lost, duplicated, delayed}) {
      SCOPED_TRACE(testing::Message{} << "opcode " << static_cast<int>(faulty_opcode) << ", fault "
                                      << static_cast<int>(fault));
      const bool accepted = faulty_opcode != consumer_rej && faulty_opcode != provider_rej;
      const Exchange exchange{accepted, faulty_opcode, fault};
      EXPECT_TRUE(exchange.is_fault_injected);
      EXPECT_EQ(exchange.listener.requests, 1);
      EXPECT_EQ(exchange.active.outcomes, Outcomes{accepted ? "QPN 102" : "rejected"});
      EXPECT_EQ(exchange.listener.outcomes, accepted ? Outcomes{"QPN 101"} : Outcomes{});
      EXPECT_EQ(exchange.active.manager.get_connection_count() +
                    exchange.listener.manager.get_connection_count(),
                0U);
    }
  }
}

}  // namespace
}  // namespace dapple::unit
