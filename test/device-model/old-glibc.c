// Preloaded, gives a program the `system` of glibc 2.17, which forks with a raw system call and so
// runs no fork handler.
#include <gnu/libc-version.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

const char* gnu_get_libc_version(void) { return "2.17"; }

int system(const char* command) {
  const pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
  if (child == 0) {
    execl("/bin/sh", "sh", "-c", command, nullptr);
    _exit(127);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}
