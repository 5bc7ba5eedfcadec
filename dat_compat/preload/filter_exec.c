// The loader prints an error in each process whose LD_PRELOAD names a missing file. So a process
// that can no longer read the stubs, after entering a container or changing its root or user,
// removes them from LD_PRELOAD when it calls exec. Everything here may run in the child of a vfork.
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include "dat_compat/preload/libraries.h"

typedef int Exec(const char* file, char* const arguments[], char* const environment[]);
typedef int ExecInherited(const char* file, char* const arguments[]);

static const char assignment_prefix[] = "LD_PRELOAD=";
enum { assignment_prefix_length = sizeof assignment_prefix - 1 };

static struct {
  Exec *execve, *execvpe;
  ExecInherited *execv, *execvp;
} next;

/// dlsym is not async-signal-safe, so it runs at start-up. An earlier constructor may call exec.
[[gnu::constructor]] static void find_next_functions(void) {
  if (next.execvp != nullptr) return;
  next.execve = dlsym(RTLD_NEXT, "execve");
  next.execvpe = dlsym(RTLD_NEXT, "execvpe");
  next.execv = dlsym(RTLD_NEXT, "execv");
  next.execvp = dlsym(RTLD_NEXT, "execvp");
}

/// Whether an item of LD_PRELOAD is a stub of this installation, by path or by file name.
static bool is_own_stub(const char* item) {
  static const char file_prefix[] = "libdapple-preload-";
  return strncmp(item, file_prefix, sizeof file_prefix - 1) == 0 ||
         strncmp(item, get_stub_path(), get_installation_length() + strlen("/preload/")) == 0;
}

/// Copies an LD_PRELOAD assignment without the stubs. Returns whether any item remains.
static bool copy_other_items(const char* assignment, char* output) {
  char* const items = mempcpy(output, assignment, assignment_prefix_length);
  char* end = items;
  for (const char* item = assignment + assignment_prefix_length; *item != '\0';) {
    const size_t length = strcspn(item, ": ");
    if (length != 0 && !is_own_stub(item)) {
      if (end != items) *end++ = ':';
      end = mempcpy(end, item, length);
    }
    item += length + (item[length] != '\0');
  }
  *end = '\0';
  return end != items;
}

static int exec_without_stubs(Exec* exec, const char* file, char* const arguments[],
                              char* const environment[]) {
  size_t count = 0;
  const char* preload = nullptr;
  for (; environment != nullptr && environment[count] != nullptr; ++count) {
    if (strncmp(environment[count], assignment_prefix, assignment_prefix_length) == 0) {
      preload = environment[count];
    }
  }
  if (preload == nullptr) return exec(file, arguments, environment);

  char other_items[strlen(preload) + 1];
  char* filtered[count + 1];
  char** end = filtered;
  for (size_t i = 0; i < count; ++i) {
    if (environment[i] != preload) *end++ = environment[i];
  }
  if (copy_other_items(preload, other_items)) *end++ = other_items;
  *end = nullptr;
  return exec(file, arguments, filtered);
}

static bool is_stub_readable(void) { return access(get_stub_path(), R_OK) == 0; }

int execve(const char* path, char* const argv[], char* const envp[]) {
  find_next_functions();
  return is_stub_readable() ? next.execve(path, argv, envp)
                            : exec_without_stubs(next.execve, path, argv, envp);
}

int execvpe(const char* file, char* const argv[], char* const envp[]) {
  find_next_functions();
  return is_stub_readable() ? next.execvpe(file, argv, envp)
                            : exec_without_stubs(next.execvpe, file, argv, envp);
}

int execv(const char* path, char* const argv[]) {
  find_next_functions();
  return is_stub_readable() ? next.execv(path, argv)
                            : exec_without_stubs(next.execve, path, argv, environ);
}

int execvp(const char* file, char* const argv[]) {
  find_next_functions();
  return is_stub_readable() ? next.execvp(file, argv)
                            : exec_without_stubs(next.execvpe, file, argv, environ);
}
