#include "channel/soft/shm/session.h"

namespace dapple::shm {

void Session::read_records() {
  const auto deliver = [this](Bytes record) {
    if (soft::RecordHeader::parse_type(record) != soft::RecordType::datagram) [[likely]] {
      return engine_.on_record(record);
    }
    observer_.on_datagram(record.subspan(1));
    return true;
  };
  ReadResult result{};
  uint32_t batch_count = 0;
  do {
    result = pipe_.read(deliver);
    engine_.end_batch();
  } while (result == ReadResult::byte_limit_reached && ++batch_count < max_batch_count);
  if (result == ReadResult::corrupt) [[unlikely]] {
    observer_.on_corrupt();
  }
}

bool Session::send_datagram(Bytes datagram) {
  const size_t size = 1 + datagram.size();
  const bool is_sent = pipe_.write(size, 0, [&](Buffer buffer) -> size_t {
    if (buffer.size() < size) return 0;
    pipe_.copy(&buffer[1], datagram.data(), datagram.size());
    buffer[0] = static_cast<std::byte>(soft::RecordType::datagram);
    return size;
  });
  pipe_.flush();
  return is_sent;
}

void Session::read_remaining() {
  // A process that has inherited the rings could go on writing.
  for (size_t count = 0; count < ring_size / line_size && pipe_.has_record(); ++count)
    read_records();
  pipe_.acks().poll(pipe_.acks().get_awaited_mask());
}

}  // namespace dapple::shm
