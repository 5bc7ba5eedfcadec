#include "tools/info/child.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <format>
#include <print>

#include "base/error.h"
#include "base/strings.h"
#include "tools/info/dat_library.h"
#include "tools/info/report.h"

namespace dapple::info {
namespace {

[[noreturn]] void run_child_body(int output, unsigned seconds, const std::function<int()>& body) {
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  std::signal(SIGALRM, SIG_DFL);
  alarm(seconds);
  int status = 1;
  try {
    status = body();
  } catch (const std::exception& error) {
    std::println("{}", error.what());
  }
  std::fflush(stdout);
  _exit(status);
}

}  // namespace

ChildResult run_in_child(unsigned seconds, const std::function<int()>& body) {
  const int output = create_anonymous_file();
  std::fflush(stdout);
  // If our parent has left this signal ignored, no exit status could be collected.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child == 0) run_child_body(output, seconds, body);
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) {
    tool::fail("cannot run a child process: {}", get_errno_text(errno));
  }

  ChildResult outcome;
  if (WIFEXITED(status)) {
    outcome.status = WEXITSTATUS(status);
  } else if (WTERMSIG(status) == SIGALRM) {
    outcome.termination_cause = std::format("did not finish in {} s", seconds);
  } else {
    outcome.termination_cause = std::format("crashed ({})", strsignal(WTERMSIG(status)));
  }
  std::string text(1 << 16, '\0');
  text.resize(std::max<ssize_t>(0, pread(output, text.data(), text.size(), 0)));
  close(output);
  for (const std::string_view line : split_words(text, "\n")) {
    outcome.output.emplace_back(trim_whitespace(line));
  }
  return outcome;
}

}  // namespace dapple::info
