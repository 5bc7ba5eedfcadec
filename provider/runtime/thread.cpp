#include "runtime/thread.h"

#include <link.h>

#include <csignal>
#include <span>

#include "runtime/thread_limits.h"

namespace dapple {
namespace {

/// The thread-local storage of all loaded objects, in bytes. glibc takes it from each stack.
size_t get_tls_size() {
  size_t total_size = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*info_size*/, void* sum) {
        for (const auto& segment : std::span{object->dlpi_phdr, object->dlpi_phnum}) {
          if (segment.p_type == PT_TLS) *static_cast<size_t*>(sum) += segment.p_memsz;
        }
        return 0;
      },
      &total_size);
  return total_size;
}

}  // namespace

Result<pthread_t> start_thread(void* (*entry)(void*), void* argument, size_t stack_size) {
  stack_size += get_tls_size();
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size);
  // The new thread inherits the signal mask of its creator.
  sigset_t all_signals;
  sigset_t previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, entry, argument);
  pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
  pthread_attr_destroy(&attributes);
  if (error == 0) return thread;
  return fail(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE,
              "cannot start a thread with a stack of {} KiB: {}; {}", stack_size >> 10,
              get_errno_text(error), describe_thread_limit(stack_size));
}

}  // namespace dapple
