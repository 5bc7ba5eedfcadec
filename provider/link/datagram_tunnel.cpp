#include "link/datagram_tunnel.h"

#include <algorithm>

namespace dapple {
namespace {

iovec to_iovec(Bytes bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

}  // namespace

void DatagramTunnel::open(std::unique_ptr<ByteStream> stream) {
  stream_ = std::move(stream);
  update_interest();
}

void DatagramTunnel::update_interest() {
  if (!stream_) return;
  stream_->set_interest({.receive = true, .send = !unsent_.empty() || has_truncated_frame_},
                        handler_);
}

bool DatagramTunnel::send(Bytes datagrams, size_t segment_size) {
  if (unsent_.size() >= max_queued_bytes || has_truncated_frame_) return false;
  const TunnelFrameHeader header{
      static_cast<uint16_t>(datagrams.size()),
      static_cast<uint16_t>(datagrams.empty() ? segment_size
                                              : std::min(segment_size, datagrams.size()))};
  const size_t frame_size = sizeof header + datagrams.size();
  size_t sent_size = 0;
  if (stream_ && unsent_.empty()) {
    // The frame is dropped if the connection has ended. `transfer` reports that once it has read
    // all that arrived before.
    const std::array buffers{to_iovec(bytes_of(header)), to_iovec(datagrams)};
    sent_size = stream_->send(buffers).value_or(frame_size);
  }
  const size_t queued_size = unsent_.size();
  bool is_accepted = true;
  try {
    const size_t header_part = std::min(sent_size, sizeof header);
    unsent_.append_range(bytes_of(header).subspan(header_part));
    unsent_.append_range(datagrams.subspan(sent_size - header_part));
  } catch (const std::bad_alloc&) {
    unsent_.resize(queued_size);
    has_truncated_frame_ = sent_size != 0;
    is_accepted = false;
  }
  update_interest();
  return is_accepted;
}

bool DatagramTunnel::transfer(ReceiveBuffer& buffer) try {
  buffer.frames.clear();
  if (has_truncated_frame_) return false;
  if (!unsent_.empty()) {
    const size_t size = stream_->send(std::array{to_iovec(unsent_)}).value_or(unsent_.size());
    unsent_.erase(unsent_.begin(), unsent_.begin() + static_cast<ptrdiff_t>(size));
    if (unsent_.empty()) unsent_.shrink_to_fit();
  }
  const Buffer bytes{buffer.bytes};
  const auto size = stream_->receive(std::array{to_iovec(bytes.subspan(incomplete_frame_.size()))});
  if (!size) return false;
  update_interest();
  if (*size == 0) return true;

  std::ranges::copy(incomplete_frame_, bytes.begin());
  Bytes rest = bytes.first(incomplete_frame_.size() + *size);
  auto frame = take_tunnel_frame(rest);
  for (; frame; frame = take_tunnel_frame(rest)) buffer.frames.push_back(*frame);
  has_invalid_frame_ = frame.error() == FrameError::invalid;
  incomplete_frame_ = std::vector(rest.begin(), rest.end());
  return !has_invalid_frame_;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace dapple
