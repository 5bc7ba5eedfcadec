// Defines a stub's DAT functions. Each loads the real library at its first call, and passes its
// arguments on as machine words, so one definition serves the prototypes of both DAT versions.
// The including file defines `static enum DatVersion select_dat_version(void)`.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "dat_compat/functions.h"
#include "dat_compat/preload/libraries.h"

typedef uintptr_t Word;

#define REGISTER_PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f
#define REGISTER_ARGUMENTS a, b, c, d, e, f
/// dat_lmr_create has the longest argument list, of 13 words.
#define ALL_PARAMETERS REGISTER_PARAMETERS, Word g, Word h, Word i, Word j, Word k, Word l, Word m
#define ALL_ARGUMENTS REGISTER_ARGUMENTS, g, h, i, j, k, l, m

#define LOAD_TARGET(name)                                             \
  static void* _Atomic cached;                                        \
  void* target = atomic_load_explicit(&cached, memory_order_acquire); \
  if (target == nullptr) cached = target = load_dat_function(select_dat_version(), #name)

/// For a function whose arguments all fit in registers. It compiles to a test and a jump.
#define FORWARD_REGISTERS(name)                                             \
  uint32_t name(REGISTER_PARAMETERS) {                                      \
    LOAD_TARGET(name);                                                      \
    return ((uint32_t (*)(REGISTER_PARAMETERS))target)(REGISTER_ARGUMENTS); \
  }

/// The words beyond the real arguments belong to the caller's frame. The empty asm prevents a tail
/// call, which could write them.
#define FORWARD_ALL(name)                                                          \
  uint32_t name(ALL_PARAMETERS) {                                                  \
    LOAD_TARGET(name);                                                             \
    const uint32_t status = ((uint32_t (*)(ALL_PARAMETERS))target)(ALL_ARGUMENTS); \
    __asm__ volatile("");                                                          \
    return status;                                                                 \
  }

// By argument count. The CNO calls with a two-word argument have at most three arguments.
#define FORWARD_1 FORWARD_REGISTERS
#define FORWARD_2 FORWARD_REGISTERS
#define FORWARD_3 FORWARD_REGISTERS
#define FORWARD_4 FORWARD_REGISTERS
#define FORWARD_5 FORWARD_REGISTERS
#define FORWARD_6 FORWARD_REGISTERS
#define FORWARD_7 FORWARD_ALL
#define FORWARD_8 FORWARD_ALL
#define FORWARD_9 FORWARD_ALL
#define FORWARD_12 FORWARD_ALL

// By the last columns of DAPPLE_DAT_FUNCTIONS.
#define EXPORT_FORWARD(name, arity) FORWARD_##arity(dat_##name)
#define EXPORT_OWN EXPORT_FORWARD
#define EXPORT_NONE(name, arity)
