// One GoogleTest for each outcome that the `gtest` helper of test/lib/checks.sh must classify.
#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

TEST(Sample, Passes) { SUCCEED(); }
TEST(Sample, Skips) { GTEST_SKIP() << "sample reason"; }
TEST(Sample, Fails) { FAIL() << "sample failure"; }
TEST(Sample, Crashes) { std::raise(SIGKILL); }
TEST(Sample, Hangs) { pause(); }
TEST(Sample, Exits) { std::_Exit(EXIT_SUCCESS); }
TEST(Sample, FailsAtExit) {
  std::atexit([] { std::_Exit(EXIT_FAILURE); });
}
