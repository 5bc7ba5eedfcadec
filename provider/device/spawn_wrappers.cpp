#include "device/spawn_wrappers.h"

#include <gnu/libc-version.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <span>

#include "base/bytes.h"
#include "base/no_cancel.h"
#include "base/scope_exit.h"
#include "device/import_redirection.h"

namespace dapple {
namespace {

// The program's fork handlers and signal handlers may run on it too.
constexpr size_t temporary_stack_size = 1 << 20;

/// Runs `action` on a stack that no registration covers. The caller's frames do not change
/// meanwhile, so a snapshot of them is exact.
template <class Action>
void run_on_temporary_stack(Action action) {
  void* stack = mmap(nullptr, temporary_stack_size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return action();
  const CancelDisableGuard no_cancel;
  ucontext_t caller{};
  ucontext_t callee{};
  getcontext(&callee);
  callee.uc_stack = {stack, 0, temporary_stack_size};
  callee.uc_link = &caller;
  // makecontext passes only int arguments.
  void (*const entry)(uint32_t, uint32_t) = [](uint32_t high, uint32_t low) {
    (*reinterpret_cast<Action*>(memory_at(uint64_t{high} << 32 | low)))();
  };
  const uint64_t address = reinterpret_cast<uintptr_t>(&action);
  makecontext(&callee, reinterpret_cast<void (*)()>(entry), 2, static_cast<uint32_t>(address >> 32),
              static_cast<uint32_t>(address));
  swapcontext(&caller, &callee);
  munmap(stack, temporary_stack_size);
}

/// `Id` distinguishes functions that have the same signature.
template <int Id, class Return, class... Args>
ImportRedirection wrap_with_temporary_stack(const char* name) {
  static const auto original =
      reinterpret_cast<Return (*)(Args...)>(find_function_definition(name));
  Return (*const wrapper)(Args...) = [](Args... args) {
    Return result{};
    run_on_temporary_stack([&] { result = original(args...); });
    return result;
  };
  return {name, reinterpret_cast<void*>(original), reinterpret_cast<void*>(wrapper)};
}

template <int Id>
ImportRedirection wrap_posix_spawn(const char* name) {
  return wrap_with_temporary_stack<Id, int, pid_t*, const char*, const posix_spawn_file_actions_t*,
                                   const posix_spawnattr_t*, char* const*, char* const*>(name);
}

/// `system`, with a child that shares the caller's memory until it has executed the shell.
///
/// POSIX has it ignore SIGINT and SIGQUIT until the command ends. Dapple changes no signal action,
/// so this blocks them in the calling thread, and discards those that have arrived.
int run_shell_command(const char* command) {
  if (command == nullptr) return run_shell_command("exit 0") == 0 ? 1 : 0;
  sigset_t blocked;
  sigset_t saved_mask;
  sigemptyset(&blocked);
  for (const int number : {SIGCHLD, SIGINT, SIGQUIT}) sigaddset(&blocked, number);
  pthread_sigmask(SIG_BLOCK, &blocked, &saved_mask);
  const ScopeExit restore_mask{[&] {
    const CancelDisableGuard no_cancel;
    const int error = errno;
    sigdelset(&blocked, SIGCHLD);
    const timespec no_wait{};
    while (sigtimedwait(&blocked, nullptr, &no_wait) > 0) continue;
    pthread_sigmask(SIG_SETMASK, &saved_mask, nullptr);
    errno = error;
  }};

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &saved_mask);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_USEVFORK | POSIX_SPAWN_SETSIGMASK);
  const std::array<const char*, 4> arguments{"sh", "-c", command, nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, "/bin/sh", nullptr, &attributes,
                                const_cast<char* const*>(arguments.data()), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    errno = error;
    return W_EXITCODE(127, 0);
  }

  bool is_cancelled = true;
  const ScopeExit kill_if_cancelled{[&] {
    if (!is_cancelled) return;
    kill(child, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  }};
  int status = 0;
  const bool has_status = TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child;
  is_cancelled = false;
  return has_status ? status : -1;
}

}  // namespace

void install_spawn_wrappers() {
  const CancelDisableGuard no_cancel;
  static const std::array redirections{
      wrap_with_temporary_stack<0, pid_t>("fork"),
      wrap_with_temporary_stack<1, FILE*, const char*, const char*>("popen"),
      wrap_posix_spawn<2>("posix_spawn"), wrap_posix_spawn<3>("posix_spawnp"),
      ImportRedirection{"system", find_function_definition("system"),
                        reinterpret_cast<void*>(run_shell_command)}};
  // From glibc 2.29, `system` itself uses vfork.
  const bool keeps_system = strverscmp(gnu_get_libc_version(), "2.29") >= 0;
  redirect_imports(std::span{redirections}.first(redirections.size() - (keeps_system ? 1 : 0)));
}

}  // namespace dapple
