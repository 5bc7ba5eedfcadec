#pragma once

#include <array>
#include <boost/smart_ptr/intrusive_ptr.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "link/aligned_bytes.h"

namespace dapple::rud {

/// Buffers for packets in flight, shared by all peers of an IA. A large block contains one GSO
/// batch.
class PacketBufferPool {
 public:
  /// Fits a few short packets, so that a peer with little in flight uses little memory.
  static constexpr size_t small_size = 2048;
  /// The maximum payload of one UDP send, on IPv6 too.
  static constexpr size_t large_size = 65'487;

  struct Block {
    PacketBufferPool* pool;
    size_t size;
    AlignedBytes bytes;
    uint32_t reference_count = 0;

    friend void intrusive_ptr_add_ref(Block* block) { ++block->reference_count; }
    friend void intrusive_ptr_release(Block* block) { block->release(); }
    void release() {
      if (--reference_count == 0) pool->recycle(this);
    }
  };
  using Ref = boost::intrusive_ptr<Block>;

  PacketBufferPool() {
    for (auto& free_list : free_lists_) free_list.reserve(max_free_count);
  }

  /// Throws std::bad_alloc.
  Ref allocate(size_t size) {
    auto& free_list = free_lists_[size == large_size ? 1 : 0];
    if (free_list.empty()) {
      return new Block{this, size, AlignedBytes{size}};
    }
    Block* block = free_list.back().release();
    free_list.pop_back();
    return block;
  }

  /// Returns the blocks that are not in use to the allocator.
  void release_free_blocks() {
    for (auto& free_list : free_lists_) free_list.clear();
  }

 private:
  // Enough for a large window to need no allocation. The free lists contain at most 4 MiB.
  static constexpr size_t max_free_count = 64;

  void recycle(Block* block) {
    std::unique_ptr<Block> owned{block};
    auto& free_list = free_lists_[block->size == large_size ? 1 : 0];
    if (free_list.size() < max_free_count) free_list.push_back(std::move(owned));
  }

  std::array<std::vector<std::unique_ptr<Block>>, 2> free_lists_;
};

}  // namespace dapple::rud
