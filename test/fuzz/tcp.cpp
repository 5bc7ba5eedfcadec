// The bytes of a TCP connection: a hello, and then a tunnel's frames, split into reads at random.
#include "link/datagram_tunnel.h"
#include "test/fuzz/targets.h"

namespace dapple::fuzz {
namespace {

/// Returns `bytes` in reads of `read_size`, and then ends.
class ReplayStream final : public ByteStream, public ByteStream::Handler {
 public:
  ReplayStream(Bytes bytes, size_t read_size) : bytes_{bytes}, read_size_{read_size} {}

  std::optional<size_t> send(std::span<const iovec> /*buffers*/) override { return 0; }
  std::optional<size_t> receive(std::span<const iovec> buffers) override {
    if (bytes_.empty()) return {};
    const size_t size = std::min({read_size_, bytes_.size(), buffers[0].iov_len});
    std::memcpy(buffers[0].iov_base, bytes_.data(), size);
    bytes_ = bytes_.subspan(size);
    return size;
  }
  void set_interest(Interest /*interest*/, Handler& /*handler*/) override {}
  [[nodiscard]] Stats get_stats() const override { return {}; }
  [[nodiscard]] Backlog get_backlog() const override { return {}; }
  bool on_stream_ready() override { return false; }

 private:
  Bytes bytes_;
  size_t read_size_;
};

}  // namespace

void fuzz_tcp_bytes(Input& input) {
  const auto hello_bytes = input.ConsumeBytes<std::byte>(sizeof(TcpHello));
  if (const auto hello = parse_tcp_hello(hello_bytes)) {
    require(std::ranges::equal(bytes_of(*hello), hello_bytes), "a hello has one encoding");
  }

  const auto read_size = input.ConsumeIntegralInRange<size_t>(1, 64);
  const auto bytes = input.ConsumeRemainingBytes<std::byte>();
  auto stream = std::make_unique<ReplayStream>(bytes, read_size);
  DatagramTunnel tunnel{*stream};
  tunnel.open(std::move(stream));
  static DatagramTunnel::ReceiveBuffer buffer;
  Bytes expected = bytes;
  while (tunnel.transfer(buffer)) {
    for (const TunnelFrame& frame : buffer.frames) {
      const auto expected_frame = take_tunnel_frame(expected);
      require(expected_frame && std::ranges::equal(frame.datagrams, expected_frame->datagrams),
              "a tunnel returns the valid frames, however the reads split them");
      require(frame.segment_size != 0 || frame.datagrams.empty(), "a datagram is not empty");
    }
  }
  require(tunnel.has_invalid_frame() || !take_tunnel_frame(expected),
          "a tunnel returns every frame");
}

}  // namespace dapple::fuzz
