#include "channel/soft/tcp/bulk_receiver.h"

#include <algorithm>
#include <array>

namespace dapple::tcp {
namespace {

uint64_t get_stream_size(const ExtentRecord& extent) {
  return uint64_t{extent.padding_size} + extent.size;
}

}  // namespace

bool BulkReceiver::on_extent(Bytes record) {
  const auto extent = parse_record<ExtentRecord>(record);
  if (!extent || extent->kind > soft::PayloadKind::reply || extent->rail_index >= max_rail_count ||
      extent->padding_size > max_padding_size || extent->size == 0 ||
      extent->size > soft::max_extent_size) {
    return false;
  }
  end_offset_ += get_stream_size(*extent);
  return queue_record(record);
}

bool BulkReceiver::queue_record(Bytes record) try {
  if (queue_.get_byte_count() >= max_deferred_bytes) return false;
  queue_.push(record);
  return true;
} catch (const std::bad_alloc&) {
  log_out_of_memory();
  return false;
}

BulkReceiver::Placement BulkReceiver::read_into_target(auto read) {
  const ExtentRecord extent = get_extent();
  const uint64_t received_size = offset_ - extent_offset_;
  const size_t padding_size =
      extent.padding_size - std::min<uint64_t>(extent.padding_size, received_size);
  const uint32_t payload_size = get_stream_size(extent) - received_size - padding_size;

  std::array<std::byte, 4 * max_padding_size> discarded;  // NOLINT(*-member-init)
  soft::IoVectors buffers;
  if (padding_size != 0) buffers.push_back({discarded.data(), padding_size});
  soft::BulkChannel* channel = host_.find_channel(extent.channel_id);
  const bool has_target =
      channel != nullptr && channel->map_target(extent.kind, payload_size, buffers);
  for (size_t rest = has_target ? 0 : payload_size;
       rest != 0 && buffers.size() != buffers.capacity();) {
    buffers.push_back({discarded.data(), std::min(rest, discarded.size())});
    rest -= buffers.back().iov_len;
  }

  const size_t size = read(std::span<const iovec>{buffers.data(), buffers.size()});
  const size_t placed_size = has_target ? size - std::min(size, padding_size) : 0;
  if (placed_size != 0) channel->on_payload_placed(extent.kind, placed_size);
  return {size, placed_size};
}

bool BulkReceiver::advance(size_t size) {
  offset_ += size;
  if (offset_ - extent_offset_ != get_stream_size(get_extent())) return false;
  extent_offset_ = offset_;
  for (queue_.pop(); !queue_.empty() && !is_bulk_record(queue_.front()); queue_.pop()) {
    host_.deliver_record(queue_.front());
  }
  return true;
}

BulkReceiver::ReceiveResult BulkReceiver::receive(ByteStream& stream, uint64_t& payload_size) {
  bool is_open = true;
  const Placement placement = read_into_target([&](std::span<const iovec> buffers) {
    const std::optional<size_t> size = stream.receive(buffers);
    is_open = size.has_value();
    return size.value_or(0);
  });
  if (!is_open) return ReceiveResult::failed;
  payload_size += placement.payload_size;
  return advance(placement.size) ? ReceiveResult::extent_complete : ReceiveResult::blocked;
}

std::optional<size_t> BulkReceiver::count_duplicates(uint64_t offset, size_t size) const {
  if (offset > offset_ || offset + size > retransmit_end_) return std::nullopt;
  if (offset + size <= offset_) return size;
  if (offset + size > extent_offset_ + get_stream_size(get_extent())) return std::nullopt;
  return offset_ - offset;
}

bool BulkReceiver::on_payload(Bytes record) {
  if (record.size() <= sizeof(PayloadRecord)) return false;
  Bytes bytes = record.subspan(sizeof(PayloadRecord));
  const auto duplicate_size =
      count_duplicates(load<PayloadRecord>(record.data()).offset, bytes.size());
  if (!duplicate_size) return false;
  bytes = bytes.subspan(*duplicate_size);
  const auto copy = [&](std::span<const iovec> buffers) {
    const size_t initial_size = bytes.size();
    for (const iovec& buffer : buffers) {
      const size_t size = std::min(bytes.size(), buffer.iov_len);
      copy_bytes(static_cast<std::byte*>(buffer.iov_base), bytes.data(), size);
      bytes = bytes.subspan(size);
    }
    return initial_size - bytes.size();
  };
  while (!bytes.empty()) advance(read_into_target(copy).size);
  return true;
}

bool BulkReceiver::on_cancel(Bytes record) {
  const auto cancel = parse_record<CancelRecord>(record);
  const auto duplicate_size =
      cancel ? count_duplicates(cancel->offset, cancel->size) : std::nullopt;
  if (!duplicate_size) return false;
  if (*duplicate_size == cancel->size) return true;
  const ExtentRecord extent = get_extent();
  if (soft::BulkChannel* channel = host_.find_channel(extent.channel_id)) {
    channel->on_payload_cancelled(extent.kind, cancel->error);
  }
  advance(cancel->size - *duplicate_size);
  return true;
}

void BulkReceiver::discard_all() {
  queue_ = {};
  extent_offset_ = offset_ = end_offset_;
}

void BulkReceiver::shrink() {
  if (queue_.empty()) queue_ = {};
}

}  // namespace dapple::tcp
