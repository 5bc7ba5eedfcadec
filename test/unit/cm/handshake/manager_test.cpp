// The checks of a request before it reaches a listener.
#include "test/unit/cm/two_ias.h"

namespace dapple::unit::handshake {
namespace {

TEST_F(TwoIas, OfAnotherWireVersionAreRejectedAtOnce) {
  for (const uint8_t version : {0, cm::wire_version + 1}) {
    start_pair();
    mutate_packet = [&](Packet& sent) {
      sent.bytes.at(offsetof(cm::Message, dapple_version)) = std::byte{version};
    };
    active->connect(*listener);
    run_for();
    EXPECT_EQ(active->outcome, Outcome::provider_rejected);
    EXPECT_EQ(listener->requests, 0);
  }
}

TEST_F(TwoIas, RejectARequestForTheSameAddressOnAnotherHost) {
  for (const bool is_own_address : {false, true}) {
    for (const uint16_t tag : {uint16_t{0}, host_tag, uint16_t{host_tag + 1}}) {
      SCOPED_TRACE(testing::Message{} << "own address " << is_own_address << ", tag " << tag);
      start_pair();
      Node& source = is_own_address ? *listener : *active;
      TransportAddress address = listener->local_address();
      address.host_tag = tag;
      source.connect({Target::Kind::adapter, address, Fabric::udp});
      run_for();
      const bool is_duplicate = tag == host_tag + 1;
      EXPECT_EQ(listener->requests, is_duplicate ? 0 : 1);
      EXPECT_EQ(source.outcome == Outcome::provider_rejected, is_duplicate);
    }
  }
}

}  // namespace
}  // namespace dapple::unit::handshake
