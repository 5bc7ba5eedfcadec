// Parsing and building handshake messages.
#include <gtest/gtest.h>

#include "cm/message.h"

namespace dapple::unit {
namespace {

using cm::CmOpcode;

struct Handshake {
  Handshake() {
    message.version = cm::ucm_version;
    message.opcode = static_cast<uint16_t>(CmOpcode::req);
    message.source_id = 1;
  }
  static Handshake make_dapple_request() {
    Handshake made;
    made.message.dapple.magic = cm::Extension::expected_magic;
    made.message.dapple_version = cm::wire_version;
    made.message.dapple.source_session = 1;
    return made;
  }
  [[nodiscard]] std::optional<cm::ParsedMessage> parse(ptrdiff_t data_size, Fabric fabric) const {
    return cm::parse(bytes_of(*this).first(sizeof message + data_size), fabric);
  }

  cm::Message message{};
  std::array<std::byte, 256> data{};
};

TEST(Message, FromDappleMustContainExactlyItsPrivateDataSize) {
  Handshake sent = Handshake::make_dapple_request();
  sent.message.private_data_size = 10;
  EXPECT_EQ(sent.parse(10, Fabric::udp).value().private_data.size(), 10U);
  for (const int size : {-1, 0, 9, 11}) EXPECT_FALSE(sent.parse(size, Fabric::udp));
}

TEST(Message, ContainsNoMorePrivateDataThanItsFabricAllows) {
  Handshake sent = Handshake::make_dapple_request();
  for (const Fabric fabric : {Fabric::udp, Fabric::roce, Fabric::infiniband}) {
    for (const size_t excess : {0, 1}) {
      sent.message.private_data_size = cm::max_private_data_size(fabric) + excess;
      EXPECT_EQ(sent.parse(sent.message.private_data_size, fabric).has_value(), excess == 0);
    }
  }
}

TEST(Message, NeedsAKnownVersionAndOpcode) {
  for (uint16_t number = 0; number < 300; ++number) {
    Handshake version = Handshake::make_dapple_request();
    Handshake opcode = version;
    version.message.version = opcode.message.opcode = number;
    EXPECT_EQ(version.parse(0, Fabric::udp).has_value(), number >= 6 && number <= 9);
    EXPECT_EQ(opcode.parse(0, Fabric::udp).has_value(),
              (number >= 1 && number <= 7) || number == 0x80 || number == 0x81);
  }
}

TEST(Message, ThatIsARequestNeedsItsIds) {
  Handshake no_session = Handshake::make_dapple_request();
  Handshake no_id = no_session;
  no_session.message.dapple.source_session = no_id.message.source_id = 0;
  EXPECT_FALSE(no_session.parse(0, Fabric::udp));
  EXPECT_FALSE(no_id.parse(0, Fabric::udp));
}

TEST(Message, FromOfaHasItsStaleSizeClampedAndItsAlternateAddressesIgnored) {
  Handshake sent;
  sent.message.private_data_size = 60;
  sent.message.dapple.source_session = 7;
  for (const size_t size : {0, 20, 68}) {
    const cm::ParsedMessage parsed = sent.parse(size, Fabric::infiniband).value();
    EXPECT_EQ(parsed.private_data.size(), std::min<size_t>(size, 60));
    EXPECT_EQ(parsed.message.dapple.source_session, 0U);
  }
}

TEST(Message, FromOfaComesOnlyOverInfinibandAndIsNeverAnMra) {
  Handshake sent;
  EXPECT_FALSE(sent.parse(0, Fabric::udp));
  EXPECT_FALSE(sent.parse(0, Fabric::roce));
  sent.message.opcode = static_cast<uint16_t>(CmOpcode::mra);
  EXPECT_FALSE(sent.parse(0, Fabric::infiniband));
}

TEST(Message, HasAResponseWithItsEndsSwapped) {
  cm::Message request = Handshake{}.message;
  request.source_port = 2;
  request.target_port = 3;
  request.source_qpn = 4;
  const cm::Message response =
      cm::make_response(request, CmOpcode::provider_rej, cm::Reason::busy, {{}, 5, 6});
  EXPECT_TRUE(cm::parse(bytes_of(response), Fabric::infiniband));
  EXPECT_EQ(
      (std::array<uint32_t, 6>{response.target_id, response.target_port, response.source_port,
                               response.target_qpn, response.source_qpn, response.source.lid}),
      (std::array<uint32_t, 6>{1, 2, 3, 4, 5, 6}));
}

}  // namespace
}  // namespace dapple::unit
