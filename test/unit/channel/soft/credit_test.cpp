#include "channel/soft/credit.h"

#include <gtest/gtest.h>

namespace dapple::unit {
namespace {

/// A sender whose message numbers wrap, in 24 bits and in 32, after two.
class SenderCredit : public testing::Test {
 protected:
  /// Writes a whole request in one record, if that is allowed.
  bool send(uint32_t length, Op op = Op::send) {
    if (credit.get_max_record_size(needs_receive(op), uncredited_bytes) < length) return false;
    requests.next().op = op;
    requests.next().length = length;
    credit.on_record(requests.tail(), op, true, length, uncredited_bytes);
    requests.push();
    return true;
  }
  void give_credit(uint32_t message_count) {
    credit.on_ack((first + message_count) & 0xffffff, requests, uncredited_bytes);
  }

  static constexpr uint32_t first = UINT32_MAX - 1;
  WorkQueue requests{1024, 1};
  soft::Credit credit{first};
  size_t uncredited_bytes = 0;
};

TEST_F(SenderCredit, CoversOneMessageOfAnySizeForEachReceive) {
  give_credit(3);
  give_credit(1);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(send(1 << 30) && send(1 << 30, Op::write));
  EXPECT_EQ(uncredited_bytes, 0U);
  EXPECT_FALSE(send(1 << 30));
}

TEST_F(SenderCredit, AllowsABoundedAmountWithoutCreditAndMoreAsCreditArrives) {
  constexpr uint32_t length = 1024 - soft::request_overhead_bytes;
  uint32_t sent_count = 0;
  while (sent_count < 1000 && send(length, sent_count % 2 == 0 ? Op::send : Op::write))
    ++sent_count;
  EXPECT_EQ(sent_count, soft::max_uncredited_bytes_per_channel / 1024);
  give_credit(3);
  EXPECT_EQ(uncredited_bytes, (sent_count - 6) * 1024)
      << "each message frees the write behind it too";
  EXPECT_TRUE(send(length));
  give_credit(100);
  EXPECT_EQ(uncredited_bytes, 0U);
}

TEST_F(SenderCredit, RequestsCreditWithOneShortRecordAtThePipesLimit) {
  uncredited_bytes = soft::max_uncredited_bytes_per_pipe;
  EXPECT_EQ(credit.get_max_record_size(true, uncredited_bytes), soft::min_fragment_size);
  EXPECT_TRUE(send(8));
  EXPECT_EQ(credit.get_max_record_size(true, uncredited_bytes), 0U);
  credit.on_close(uncredited_bytes);
  EXPECT_EQ(uncredited_bytes, soft::max_uncredited_bytes_per_pipe);
}

}  // namespace
}  // namespace dapple::unit
