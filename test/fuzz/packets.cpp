// Two simulated hosts exchange traffic, and the input mutates their datagrams. These have valid
// ids, so the mutations pass the first checks.
#include "test/fuzz/mutation.h"
#include "test/sim/cluster.h"

namespace dapple::fuzz {
namespace {

class PacketMutator {
 public:
  PacketMutator(Input& input, bool handshake) : input_{input}, handshake_{handshake} {
    cluster_.allows_forgery = true;
    if (handshake && input.ConsumeBool()) cluster_.key.emplace(bytes_of(handshake));
    cluster_.packet_filter = [this](sim::Datagram& datagram) { return mutate(datagram); };
    cluster_.start_host(0, {.mtu = 512});
    cluster_.start_host(1, {.mtu = 512}, /*srq_depth=*/2);
    for (const uint32_t address : {0, 1}) count_forged_requests(cluster_.host(address));
  }

  void connect(uint32_t from, const sim::ConnectionConfig& connection_config) {
    cluster_.connect(from, 1 - from, connection_config);
  }

  /// Mutations can leave a connection waiting indefinitely, so its consumer has to close it.
  void run() {
    cluster_.run_for(50ms);
    cluster_.packet_filter = nullptr;
    for (sim::TestConnection& each : cluster_.connections()) {
      for (sim::Endpoint* end : {&each.active, each.passive ? &*each.passive : nullptr}) {
        if (end == nullptr) continue;
        end->host.call_after(0us, [end] { end->close(sim::EndpointConfig::CloseMode::abrupt); });
        cluster_.schedule_after(3s, [end] { end->check_final_state(); });
      }
    }
    cluster_.run_for(3s);
    for (const sim::TestConnection& each : cluster_.connections()) {
      require(!cluster_.key || each.request_event_count <= 1,
              "a job key admits no copy of a request");
    }
    require(!cluster_.key || forged_requests_ == 0, "a job key admits no forged request");
    require(cluster_.failure().empty(), cluster_.failure());
  }

 private:
  enum class Mutation {
    pass,
    lose,
    mutate_bytes,
    resize,
    replay,
    reflect,
    replace,
    forge,
    kMaxValue = forge
  };

  /// The cluster accepts only a request whose private data is the index of a TestConnection.
  void count_forged_requests(sim::Host& host) {
    host.on_connection_request = [this,
                                  enqueue = host.on_connection_request](cm::Connection& request) {
      const bool taken = enqueue(request);
      forged_requests_ += taken ? 0 : 1;
      return taken;
    };
  }

  bool mutate(sim::Datagram& datagram) {
    std::vector<std::byte>& bytes = *datagram.bytes;
    if ((static_cast<PacketType>(bytes[0]) == PacketType::handshake) != handshake_) return true;
    if (input_.remaining_bytes() == 0) return true;
    seen_.push_back(datagram);
    const Mutation mutation = input_.ConsumeEnum<Mutation>();
    if (mutation == Mutation::replay || mutation == Mutation::reflect) {
      sim::Datagram copy = seen_[input_.ConsumeIntegralInRange<size_t>(0, seen_.size() - 1)];
      if (mutation == Mutation::reflect) std::swap(copy.from, copy.to);
      if (input_.ConsumeBool()) mutate_bytes(input_, *copy.bytes);
      cluster_.deliver_after(std::move(copy), input_.ConsumeIntegral<uint8_t>() * 10us);
    }
    if (mutation == Mutation::mutate_bytes) mutate_bytes(input_, bytes);
    if (mutation == Mutation::resize) bytes.resize(input_.ConsumeIntegralInRange<size_t>(0, 600));
    if (mutation == Mutation::replace)
      bytes = input_.ConsumeBytes<std::byte>(input_.ConsumeIntegral<uint8_t>());
    if (mutation == Mutation::forge) handshake_ ? forge_message(bytes) : forge_records(bytes);
    if (handshake_) require_safe_parse(bytes);
    return mutation != Mutation::lose;
  }

  /// The hosts are on UDP, which rejects OFA's messages, so this parses them as on InfiniBand too.
  static void require_safe_parse(Bytes bytes) {
    const auto parsed = cm::parse(bytes, Fabric::infiniband);
    require(!parsed || parsed->private_data.size() + sizeof(cm::Message) <= bytes.size(),
            "private data lies within its message");
  }

  void forge_message(std::vector<std::byte>& bytes) {
    auto message = load<cm::Message>(bytes.data());
    const auto step = input_.ConsumeIntegralInRange<uint16_t>(1, 9);
    // The numbers of Dapple's two opcodes do not follow those of OFA's seven.
    message.opcode = step <= 7 ? step : static_cast<uint16_t>(cm::CmOpcode::mra) + step - 8;
    if (input_.ConsumeBool()) {
      message.signing = static_cast<cm::Signing>(input_.ConsumeIntegralInRange(0, 2));
    }
    message.dapple.reason = static_cast<cm::Reason>(input_.ConsumeIntegralInRange(0, 8));
    store(bytes.data(), message);
  }

  void forge_records(std::vector<std::byte>& bytes) {
    constexpr size_t first = sizeof(rud::PacketHeader) + sizeof(rud::RecordSize);
    if (static_cast<PacketType>(bytes[0]) != PacketType::data) return;
    const Bytes genuine = Bytes{bytes}.subspan(first);
    const soft::RecordHeader header{soft::RecordHeader::parse_type(genuine), 0,
                                    soft::RecordHeader::parse_channel_id(genuine),
                                    soft::RecordHeader::parse_ack(genuine)};
    if (header.type == soft::RecordType::request || header.type == soft::RecordType::write) {
      const auto destination = load<soft::RemoteAddress>(&bytes[first + soft::RecordHeader::size]);
      if (destination.key != 0) target_ = destination;
    }
    bytes.resize(sizeof(rud::PacketHeader));
    for (int count = input_.ConsumeIntegralInRange(1, 2); count != 0; --count) {
      const auto record = forge_record(input_, header, target_);
      const rud::RecordSize size{static_cast<uint16_t>(record.size())};
      bytes.insert(bytes.end(), bytes_of(size).begin(), bytes_of(size).end());
      bytes.insert(bytes.end(), record.begin(), record.end());
    }
    auto packet = load<rud::PacketHeader>(bytes.data());
    packet.size = bytes.size();
    store(bytes.data(), packet);
  }

  Input& input_;
  bool handshake_;
  sim::Cluster cluster_{input_.ConsumeIntegral<uint8_t>(), 1024};
  std::vector<sim::Datagram> seen_;
  int forged_requests_ = 0;
  soft::RemoteAddress target_{};
};

}  // namespace

void fuzz_handshake_packets(Input& input) {
  using enum sim::EndpointConfig::CloseMode;
  PacketMutator mutator{input, /*handshake=*/true};
  mutator.connect(0, {.active = {.requests = 1, .depth = 1, .close_mode = graceful}});
  mutator.connect(1, {.response_delay = 5ms,
                      .active = {.depth = 1},
                      .passive = {.depth = 1, .close_mode = abrupt, .close_delay = 0us}});
  mutator.connect(0, {.timeout = 20ms, .response = sim::ConnectionConfig::Response::reject});
  mutator.run();
}

void fuzz_data_packets(Input& input) {
  PacketMutator mutator{input, /*handshake=*/false};
  const sim::EndpointConfig config{
      .requests = 8, .depth = 4, .receive_delay = 200us, .uses_srq = true};
  sim::ConnectionConfig connection_config{.active = config, .passive = config};
  connection_config.active.close_mode = sim::EndpointConfig::CloseMode::graceful;
  mutator.connect(0, connection_config);
  mutator.run();
}

}  // namespace dapple::fuzz
