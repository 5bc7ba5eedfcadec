// Makes records and mutations from a fuzzer's input.
#pragma once

#include <vector>

#include "channel/channel.h"
#include "channel/soft/record.h"
#include "test/fuzz/targets.h"

namespace dapple::fuzz {

/// Changes a few bytes, near the front as often as anywhere.
inline void mutate_bytes(Input& input, Buffer bytes) {
  for (int count = input.ConsumeIntegralInRange(1, 4); count != 0 && !bytes.empty(); --count) {
    const size_t max_offset =
        input.ConsumeBool() ? bytes.size() : std::min<size_t>(bytes.size(), 160);
    bytes[input.ConsumeIntegralInRange<size_t>(0, max_offset - 1)] ^=
        std::byte{input.ConsumeIntegral<uint8_t>()};
  }
}

/// Returns a record with the ids of `header`, whose destination is at or near `target`.
inline std::vector<std::byte> forge_record(Input& input, soft::RecordHeader header,
                                           const soft::RemoteAddress& target) {
  const auto draw_byte = [&](uint8_t max_value) {
    return input.ConsumeIntegralInRange<uint8_t>(0, max_value);
  };
  header.type = static_cast<soft::RecordType>(draw_byte(9));
  header.flags = draw_byte(1) * soft::flag_shared_receives;
  header.ack.executed += draw_byte(3);
  header.ack.credit += draw_byte(3);
  std::vector<std::byte> record(soft::RecordHeader::size);
  header.write(record.data());
  const auto append = [&](Bytes bytes) { record.insert(record.end(), bytes.begin(), bytes.end()); };
  const soft::RemoteAddress destination{target.key, target.address + draw_byte(255)};
  if (header.type == soft::RecordType::write) append(bytes_of(destination));
  if (header.type == soft::RecordType::request)
    append(bytes_of(soft::RequestHeader{destination, draw_byte(10), draw_byte(255), 0}));
  if (header.type == soft::RecordType::close && draw_byte(3) != 0) {
    append(bytes_of(soft::CloseBody{draw_byte(1), draw_byte(15)}));
    return record;
  }
  record.resize(record.size() + draw_byte(200), std::byte{0x5a});
  if (draw_byte(3) == 3) mutate_bytes(input, record);
  if (draw_byte(15) == 15) record.resize(1 + draw_byte(record.size() - 1));
  return record;
}

}  // namespace dapple::fuzz
