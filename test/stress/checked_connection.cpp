#include "test/stress/checked_connection.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

namespace dapple::stress {
namespace {

constexpr std::uint64_t receive_cookie_flag = std::uint64_t{1} << 63;
// A burst overfills a ring of 512 KiB, and leaves too little free space for a handshake message.
constexpr std::size_t burst_write_count = 1500;
constexpr std::size_t burst_write_size = 320;
// The writes of a burst cover this many bytes repeatedly.
constexpr std::size_t burst_range_size = 100 * burst_write_size;

std::minstd_rand make_generator(std::uint64_t seed) {
  return std::minstd_rand{static_cast<std::uint32_t>(seed * 0x9e3779b97f4a7c15 >> 32)};
}

ConstBytes to_bytes(const CheckedConnection::PrivateData& data) {
  return {reinterpret_cast<const std::uint8_t*>(&data), sizeof data};
}

}  // namespace

CheckedConnection::PrivateData CheckedConnection::parse(ConstBytes private_data) {
  PrivateData data{};
  require(private_data.size() == sizeof data, "the private data has {} bytes instead of {}",
          private_data.size(), sizeof data);
  std::memcpy(&data, private_data.data(), sizeof data);
  return data;
}

CheckedConnection::CheckedConnection(const Node& node, const TrafficConfig& config,
                                     SharedState& state, std::uint64_t seed, bool is_active)
    : config_{config},
      state_{state},
      seed_{seed},
      parameters_{get_parameters(config, seed)},
      is_active_{is_active},
      is_initiator_{is_active != parameters_.is_passive_side_initiator},
      buffer_{node.adapter, (slot_count + 1) * parameters_.max_size},
      endpoint_{node.adapter,
                node.events,
                node.events,
                node.events,
                {.receives = slot_count,
                 .requests = static_cast<int>(
                     slot_count * (config.churn_count != 0 ? burst_write_count + 1 : 4)),
                 .message_size = parameters_.max_size}} {
  fill_pattern(get_slot(slot_count, parameters_.max_size), seed);  // The source of the reads.
  while (receives_posted_ < slot_count) post_receive();
}

CheckedConnection::Parameters CheckedConnection::get_parameters(const TrafficConfig& config,
                                                                std::uint64_t seed) {
  if (config.churn_count == 0) return {.max_size = config.max_size};
  std::minstd_rand random = make_generator(~seed);
  // Most connections have small buffers, so that the time goes into traffic and handshakes.
  return {.max_size = random() % 16 == 0 ? config.max_size : 128 * kib,
          .operation_count = 1 + random() % 24,
          .is_passive_side_initiator = random() % 2 == 0,
          .closes_during_last_operation = random() % 4 == 0};
}

CheckedConnection::Operation CheckedConnection::get_operation(std::uint64_t number) const {
  const std::size_t max_size = parameters_.max_size;
  if (config_.uses_mtu_boundary_sizes) {
    // The maximum size, then 200 sizes around 1500 and 200 around 9000, each with three opcodes.
    const std::size_t step = number / 3 % 401;
    return {Opcode(number % 3), step == 0 ? max_size : (step <= 200 ? 1320 : 8620) + step};
  }
  std::minstd_rand random = make_generator(seed_ + number);
  if (config_.churn_count != 0 && random() % 12 == 0)
    return {Opcode::write_burst, burst_range_size};
  const auto opcode = Opcode(random() % 3);
  const std::size_t scale = config_.churn_count != 0 && random() % 4 == 0
                                ? max_size + 1
                                : std::size_t{2} << random() % std::bit_width(max_size);
  return {opcode, std::min<std::size_t>(random() % scale, max_size)};
}

Bytes CheckedConnection::get_slot(std::uint64_t slot, std::size_t size) const {
  return buffer_.bytes().subspan(slot * parameters_.max_size, size);
}

void CheckedConnection::connect(const Address& address) const {
  endpoint_.connect(address, qualifier, to_bytes({seed_, buffer_.remote()}));
}

void CheckedConnection::accept(const ConnectionRequest& request) {
  remote_memory_ = parse(request.data).memory;
  endpoint_.accept(request, to_bytes({seed_, buffer_.remote()}));
}

void CheckedConnection::on_established(const DAT_EVENT& event) {
  require(!std::exchange(is_established_, true), "a connection was established twice");
  require_data_path(endpoint_.get());
  if (is_active_) remote_memory_ = parse(get_private_data(event)).memory;
}

void CheckedConnection::on_completion(const DAT_DTO_COMPLETION_EVENT_DATA& completion) {
  const bool is_receive = (completion.user_cookie.as_64 & receive_cookie_flag) != 0;
  const std::uint64_t number = is_receive ? receives_completed_++ : requests_completed_++;
  require((completion.user_cookie.as_64 & ~receive_cookie_flag) == number,
          "cookie {:#x} completed instead of {}", completion.user_cookie.as_64, number);
  if (completion.status != DAT_DTO_SUCCESS) {
    is_closing_ = true;
  } else if (is_receive && !is_initiator_) {
    verify_arrival(number, completion.transfered_length);
  }
  if (!is_receive || is_closing_) return;
  post_receive();
  if (!is_initiator_) endpoint_.send({}, requests_posted_++);
}

bool CheckedConnection::advance(bool should_close) {
  if (!is_initiator_ || !is_established_ || is_closing_) return false;
  for (; verified_count_ < receives_completed_ &&
         requests_completed_ >= slot_end_request_[verified_count_ % slot_count];
       ++verified_count_) {
    const auto [opcode, size] = get_operation(verified_count_);
    if (opcode == Opcode::read)
      verify_pattern(get_slot(verified_count_ % slot_count, size), seed_, "a read");
    state_.verified_bytes += static_cast<long>(size);
  }
  bool has_started_burst = false;
  const std::uint64_t end = std::min(verified_count_ + slot_count, parameters_.operation_count);
  while (!should_close && started_count_ < end && state_.quota_bytes > 0) {
    has_started_burst |= get_operation(started_count_).opcode == Opcode::write_burst;
    start_operation();
  }

  const bool has_started_all = started_count_ == parameters_.operation_count;
  if (((should_close || has_started_all) && verified_count_ == started_count_) ||
      (has_started_all && parameters_.closes_during_last_operation)) {
    is_closing_ = true;
    endpoint_.disconnect();
  }
  return has_started_burst;
}

void CheckedConnection::post_receive() {
  const std::uint64_t number = receives_posted_++;
  const std::size_t max_size = parameters_.max_size;
  endpoint_.receive(buffer_.local(number % slot_count * max_size, is_initiator_ ? 0 : max_size),
                    number | receive_cookie_flag);
}

void CheckedConnection::start_operation() {
  const std::uint64_t number = started_count_++;
  const std::uint64_t slot = number % slot_count;
  const auto [opcode, size] = get_operation(number);
  state_.quota_bytes -= static_cast<long>(size);
  fill_pattern(get_slot(slot, size), seed_ + number + 1);
  const std::size_t offset = slot * parameters_.max_size;
  const auto get_remote = [&](std::size_t remote_offset, std::size_t length) {
    return DAT_RMR_TRIPLET{remote_memory_.virtual_address + remote_offset,
                           static_cast<DAT_SEG_LENGTH>(length), remote_memory_.rmr_context};
  };
  const DAT_LMR_TRIPLET local = buffer_.local(offset, size);
  if (opcode == Opcode::write) {
    endpoint_.write(local, get_remote(offset, size), requests_posted_++);
  } else if (opcode == Opcode::read) {
    endpoint_.read(local, get_remote(slot_count * parameters_.max_size, size), requests_posted_++);
  } else if (opcode == Opcode::write_burst) {
    for (std::size_t i = 0; i < burst_write_count; ++i) {
      const std::size_t start = offset + i * burst_write_size % size;
      endpoint_.write(buffer_.local(start, burst_write_size), get_remote(start, burst_write_size),
                      requests_posted_++);
    }
  }
  endpoint_.send(opcode == Opcode::send ? local : DAT_LMR_TRIPLET{}, requests_posted_++);
  slot_end_request_[slot] = requests_posted_;
}

void CheckedConnection::verify_arrival(std::uint64_t number, std::size_t length) const {
  const auto [opcode, size] = get_operation(number);
  const std::size_t expected_length = opcode == Opcode::send ? size : 0;
  require(length == expected_length, "message {} has {} bytes instead of {}", number, length,
          expected_length);
  if (opcode == Opcode::read) return;
  verify_pattern(get_slot(number % slot_count, size), seed_ + number + 1,
                 opcode == Opcode::send ? "a send" : "a write");
}

}  // namespace dapple::stress
