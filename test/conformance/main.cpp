#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "peer.h"

namespace {

constexpr const char* usage =
    "Checks a DAT 2.0 provider through libdat2. Run it in a network namespace of its own.\n"
    "  DAT_OVERRIDE       the registry file\n"
    "  DAPPLE_TEST_ENTRY  the entry in it to open\n"
    "  DAPPLE_TEST_PATH   optional: the data path that connections must take\n"
    "  DAPPLE_TEST_IP     optional: the IA's IPv4 address, where its IA address contains none\n"
    "  DAPPLE_TEST_LACKS  optional: features whose tests are skipped, separated by spaces:\n"
    "                     srq atomics pz-windows ep-windows long-sge-lists\n"
    "  DAPPLE_TEST_SMALL  optional: any value shrinks counts and sizes, for an emulator\n";

/// Every wait of a test is bounded, but a call into a faulty provider need not be.
class Watchdog : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    alarm(6 * conformance::test_timeout.count());
  }
};

}  // namespace

int main(int argc, char** argv) {
  using namespace conformance;
  const std::string_view first = argc > 1 ? argv[1] : "";
  if (first == "--peer" && argc == 4)
    return run_peer(Role(std::stoi(argv[2])), std::stoull(argv[3]));
  if (first == "--help") std::puts(usage);
  testing::InitGoogleTest(&argc, argv);
  if (first == "--help") return 0;
  if (argc > 1) {
    std::fprintf(stderr, "conformance-tests: unknown argument %s; try --help\n", argv[1]);
    return 2;
  }
  if (!GTEST_FLAG_GET(list_tests) &&
      (get_entry_name() == nullptr || std::getenv("DAT_OVERRIDE") == nullptr)) {
    std::fputs("conformance-tests: set DAT_OVERRIDE and DAPPLE_TEST_ENTRY; try --help\n", stderr);
    return 2;
  }
  testing::UnitTest::GetInstance()->listeners().Append(new Watchdog);
  return RUN_ALL_TESTS();
}
