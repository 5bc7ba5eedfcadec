#include "runtime/thread.h"

#include <gtest/gtest.h>

#include <csignal>

namespace dapple::unit {
namespace {

TEST(StartThread, BlocksSignalsOnTheNewThreadOnly) {
  struct MaskReader {
    void read_mask() { pthread_sigmask(SIG_SETMASK, nullptr, &mask); }
    sigset_t mask{};
  } reader;
  const auto thread = start_thread<&MaskReader::read_mask>(&reader, 512 << 10);
  ASSERT_TRUE(thread);
  pthread_join(*thread, nullptr);
  EXPECT_EQ(sigismember(&reader.mask, SIGUSR1), 1);
  reader.read_mask();
  EXPECT_EQ(sigismember(&reader.mask, SIGUSR1), 0);
}

}  // namespace
}  // namespace dapple::unit
