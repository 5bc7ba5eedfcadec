#pragma once

#include "base/counters.h"
#include "channel/channel.h"
#include "runtime/scheduler.h"

namespace dapple::soft {

/// What all engines of an IA share.
struct Context {
  Scheduler& scheduler;
  Counters& counters;
  AtomicUnit* atomics = nullptr;
};

}  // namespace dapple::soft
