#pragma once

#include <unordered_map>

#include "channel/soft/context.h"
#include "channel/soft/output_scheduler.h"

namespace dapple::soft {

/// What the channels of one pipe share.
template <Pipe P>
struct PipeState {
  PipeState(P& shared_pipe, const Context& ia_context)
      : pipe{shared_pipe}, output{shared_pipe, ia_context.scheduler}, context{ia_context} {}

  P& pipe;
  OutputScheduler<P> output;
  uint32_t completed_total = 0;  ///< Requests that the peer has acknowledged. It wraps.
  size_t uncredited_bytes = 0;   ///< Sent to the peer without credit.
  size_t unexpected_bytes = 0;   ///< Received without credit, and buffered here.
  Context context;
};

/// The open channels of one pipe by their local id. A channel adds and removes itself.
template <class ChannelType>
struct ChannelTable {
  [[nodiscard]] ChannelType* find(uint32_t id) const {
    const auto entry = by_id.find(id);
    return entry != by_id.end() ? entry->second : nullptr;
  }
  void remove(uint32_t id, const ChannelType& channel) {
    by_id.erase(id);
    if (current == &channel) current = nullptr;
  }

  ChannelType* current = nullptr;  ///< The one that had the last record.
  std::unordered_map<uint32_t, ChannelType*> by_id;
};

}  // namespace dapple::soft
