// The log's state is the process's, so each test runs in a fresh one and checks its stderr.
#include "base/log.h"

#include <gtest/gtest.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <format>
#include <fstream>
#include <set>
#include <thread>

#include "device/port.h"

namespace dapple {
namespace {

/// `body` returns whether its own checks passed.
void expect_log(bool (*body)(), const std::string& expected_stderr) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(_exit(body() ? 0 : 1), testing::ExitedWithCode(0), "^" + expected_stderr + "$");
}

std::string make_line_pattern(std::string_view text) {
  return std::format("dapple\\[[^]]*] {}\n", text);
}

TEST(LogDeathTest, ALineCarriesHostPidAndRankAndNoControlCharacter) {
  expect_log(
      [] {
        setenv("OMPI_COMM_WORLD_RANK", "12", 1);
        errno = EDOM;
        log::warn("a{}b", "\n\x1b{}");
        log::info("below the default level");
        return errno == EDOM;
      },
      "dapple\\[[^:]+:[0-9]+ rank 12] warning: a\\\\x0a\\\\x1b\\{}b\n");
}

TEST(LogDeathTest, LevelOffWritesOnlyUnfilteredLines) {
  expect_log(
      [] {
        log::configure(log::Level::off, "");
        log::error("hidden");
        log::write_unfiltered("unfiltered");
        return true;
      },
      make_line_pattern("unfiltered"));
}

TEST(LogDeathTest, WarnOnceWritesEachLineOnce) {
  expect_log(
      [] {
        for (const char* text : {"a", "b", "a"}) log::warn_once(text);
        return true;
      },
      make_line_pattern("warning: a") + make_line_pattern("warning: b"));
}

TEST(LogDeathTest, RateLimitDropsAndCountsExcessLines) {
  expect_log(
      [] {
        for (int i = 0; i < 1000; ++i) log::error("x");
        std::this_thread::sleep_for(std::chrono::seconds{1});
        log::error("y");
        return true;
      },
      "(" + make_line_pattern("error: x[^\n]*") + "){80,90}" +
          make_line_pattern("error: y \\([0-9]+ earlier lines were dropped by the rate limit\\)"));
}

TEST(LogDeathTest, AClosedPipeRaisesNoSignal) {
  expect_log(
      [] {
        std::signal(SIGPIPE, SIG_DFL);
        std::array<int, 2> ends{};
        if (pipe(ends.data()) != 0) return false;
        dup2(ends[1], STDERR_FILENO);
        close(ends[0]);
        log::error("to a closed pipe");
        return true;
      },
      "");
}

TEST(LogDeathTest, IsNoCancellationPoint) {
  expect_log(
      [] {
        bool survived = false;
        std::thread{[&] {
          pthread_cancel(pthread_self());
          log::error("whole");
          pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
          survived = true;
        }}.join();
        return survived;
      },
      make_line_pattern("error: whole"));
}

TEST(LogDeathTest, AForkedChildGetsAFileOfItsOwn) {
  expect_log(
      [] {
        std::string directory = testing::TempDir() + "dapple-log-XXXXXX";
        if (mkdtemp(directory.data()) == nullptr) return false;
        log::configure(log::Level::warn, directory + "/log");
        log::warn("parent");
        if (fork() == 0) {
          log::warn("child");
          _exit(0);
        }
        wait(nullptr);
        std::set<std::string> line_suffixes;
        for (const auto& file : std::filesystem::directory_iterator{directory}) {
          std::string text;
          std::getline(std::ifstream{file.path()}, text, '\0');
          line_suffixes.insert(text.substr(text.find("] ")));
        }
        std::filesystem::remove_all(directory);
        return line_suffixes == std::set<std::string>{"] warning: child\n", "] warning: parent\n"};
      },
      "");
}

TEST(LogDeathTest, AnUnwritableFileLosesNoLine) {
  expect_log(
      [] {
        log::configure(log::Level::warn, "/dev/null/log");
        log::error("a");
        log::error("b");
        return true;
      },
      make_line_pattern("warning: cannot write the log to /dev/null/log[^\n]*") +
          make_line_pattern("error: a") + make_line_pattern("error: b"));
}

TEST(VerbsErrorDeathTest, StatesTheLockedMemoryLimitWhereItMayBeTheCause) {
  expect_log(
      [] {
        const rlimit limit{64 << 10, 64 << 10};
        constexpr uid_t nobody = 65534;
        if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) return false;
        // Root has no limit. Root of a user namespace has, and cannot become anyone else.
        if (geteuid() == 0 && setuid(nobody) != 0 && errno != EINVAL) return false;
        const Error error = make_verbs_error("cannot pin", ENOMEM).error();
        log::write_unfiltered(error.message);
        log::write_unfiltered(make_verbs_error("cannot pin", EMFILE).error().message);
        return error.code == dat_error(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY);
      },
      make_line_pattern("cannot pin: [^\n]*limit is 64 KiB; raise it with `ulimit -l[^\n]*") +
          make_line_pattern("cannot pin: Too many open files; raise `ulimit -n`"));
}

}  // namespace
}  // namespace dapple
