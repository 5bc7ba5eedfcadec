#include "channel/soft/tcp/bulk_sender.h"

#include <algorithm>
#include <array>

#include "channel/soft/record_queue.h"

namespace dapple::tcp {
namespace {

// Two ranges for each of 64 extents.
constexpr size_t max_send_buffer_count = 128;
constexpr std::array<std::byte, max_padding_size> padding_bytes{};

/// On AMD Zen 3 the kernel's copy is three times slower when its target lies 1 to 31 bytes past its
/// source, modulo the page size. An idle socket's buffer starts on a page boundary, and malloc
/// starts a large block 16 bytes past one. Padding moves the payload within the socket's buffer, so
/// that neither the copy into it nor the one out of it has that distance.
uint16_t choose_padding_size(const soft::Extent& extent) {
  constexpr uint64_t page_size = 4096;
  constexpr uint64_t cache_line_size = 64;
  const auto is_slow = [](uint64_t source, uint64_t target) {
    return (target - source - 1) % page_size < 31;
  };
  const uint64_t source = extent.segments.front().addr;
  // An unknown target is seldom this far into a page.
  uint64_t size = 5 * cache_line_size + source % cache_line_size;
  while (is_slow(source, size) || is_slow(size, extent.target_address)) size += cache_line_size;
  return size;
}

}  // namespace

bool BulkSender::reserve_extent() try {
  const size_t range_count = ranges_.size() + 1 + max_segment_count;
  if (ranges_.capacity() < range_count) ranges_.set_capacity(2 * range_count);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

bool BulkSender::write_extent(const soft::Extent& extent, uint32_t size, RailQueue& queue) {
  const uint16_t padding_size = choose_padding_size(extent);
  const ExtentRecord record{.kind = extent.kind,
                            .rail_index = queue.rail_index,
                            .padding_size = padding_size,
                            .channel_id = extent.channel_ids.remote,
                            .size = size};
  if (!host_.write_record(record)) return false;
  if (queue.get_unsent_size() == 0) queue.next_offset = end_offset_;
  queue.queued_size += padding_size + size;
  const auto add_range = [&](const Segment& memory, uint32_t channel_id) {
    end_offset_ += memory.length;
    ranges_.push_back(
        {memory, end_offset_, record_total_, channel_id, extent.kind, queue.rail_index});
  };
  add_range({reinterpret_cast<uintptr_t>(padding_bytes.data()), padding_size, 0}, 0);
  for (Segment segment : extent.segments) {
    segment.length = std::min(segment.length, size);
    size -= segment.length;
    if (segment.length != 0) add_range(segment, extent.channel_ids.local);
  }
  queue.end_offset = end_offset_;
  on_record_written(sizeof record);
  return true;
}

void BulkSender::on_record_written(size_t size) {
  record_total_ += soft::RecordQueue::record_overhead + size;
}

BulkSender::Ranges::iterator BulkSender::find_range(uint64_t offset) {
  return std::ranges::upper_bound(ranges_, offset, {}, &Range::end_offset);
}

Buffer BulkSender::get_bytes(const Range& range, uint64_t offset) {
  const Buffer memory{memory_at(range.memory.addr), range.memory.length};
  return memory.last(std::min<uint64_t>(memory.size(), range.end_offset - offset));
}

soft::SourceError BulkSender::check_source(const Range& range) {
  if (range.channel_id == 0) return soft::SourceError::none;
  soft::BulkChannel* channel = host_.find_channel(range.channel_id);
  return channel != nullptr ? channel->check_source(range.kind, range.memory)
                            : soft::SourceError::channel_closed;
}

BulkSender::SendResult BulkSender::send(RailQueue& queue, ByteStream& stream,
                                        uint64_t& payload_size) {
  while (queue.get_unsent_size() != 0) {
    const auto first = find_range(queue.next_offset);
    boost::container::static_vector<iovec, max_send_buffer_count> buffers;
    size_t total_size = 0;
    for (auto range = first; range != ranges_.end() && buffers.size() != max_send_buffer_count;
         ++range) {
      if (range->rail_index != queue.rail_index) continue;
      if (check_source(*range) != soft::SourceError::none) break;
      const Buffer bytes = get_bytes(*range, queue.next_offset);
      buffers.push_back({bytes.data(), bytes.size()});
      total_size += bytes.size();
    }
    // The connection cannot skip bytes. After a reset, a cancel record can.
    if (buffers.empty()) return SendResult::failed;
    const std::optional<size_t> sent_size = stream.send({buffers.data(), buffers.size()});
    if (!sent_size) return SendResult::failed;
    const uint64_t sent_total = queue.sent_size + *sent_size;
    for (auto range = first; queue.sent_size != sent_total; ++range) {
      if (range->rail_index != queue.rail_index) continue;
      const size_t unsent_size = get_bytes(*range, queue.next_offset).size();
      const uint64_t size = std::min<uint64_t>(unsent_size, sent_total - queue.sent_size);
      if (range->channel_id != 0) payload_size += size;
      queue.sent_size += size;
      queue.next_offset = range->end_offset - unsent_size + size;
    }
    if (*sent_size != total_size) return SendResult::blocked;
  }
  return SendResult::done;
}

bool BulkSender::on_closed(RailQueue& queue) {
  const uint64_t end_offset = std::exchange(queue, {.rail_index = queue.rail_index}).end_offset;
  if (end_offset <= std::max(confirmed_offset_, retransmit_end_)) return false;
  retransmit_end_ = end_offset_;
  return true;
}

void BulkSender::retransmit() {
  while (is_retransmitting()) {
    const Range& range = *find_range(retransmit_offset_);
    const Bytes bytes = get_bytes(range, retransmit_offset_);
    if (const soft::SourceError error = check_source(range); error != soft::SourceError::none) {
      const auto size = static_cast<uint32_t>(bytes.size());
      if (!host_.write_record(
              CancelRecord{.error = error, .offset = retransmit_offset_, .size = size})) {
        return;
      }
      retransmit_offset_ += size;
      continue;
    }
    const Buffer buffer = host_.reserve_record(sizeof(PayloadRecord) + bytes.size());
    if (buffer.empty()) return;
    const size_t size = std::min(bytes.size(), buffer.size() - sizeof(PayloadRecord));
    store(buffer.data(), PayloadRecord{.offset = retransmit_offset_});
    copy_bytes(buffer.data() + sizeof(PayloadRecord), bytes.data(), size);
    host_.commit_record(sizeof(PayloadRecord) + size);
    retransmit_offset_ += size;
  }
}

bool BulkSender::on_confirmed(uint64_t offset) {
  if (offset < confirmed_offset_ || offset > end_offset_) return false;
  confirmed_offset_ = offset;
  retransmit_offset_ = std::max(retransmit_offset_, offset);
  ranges_.erase_begin(find_range(offset) - ranges_.begin());
  return true;
}

}  // namespace dapple::tcp
