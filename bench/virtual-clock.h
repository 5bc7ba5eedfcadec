// Linked into a program, replaces its libraries' monotonic clock with one that the program
// advances. Timers then fire after the same operations in every run, however slow valgrind is.
#pragma once

#include <stdint.h>

extern _Thread_local long clock_read_count;

void advance_clock(int64_t nanoseconds);
