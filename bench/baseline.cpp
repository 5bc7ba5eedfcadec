// baseline: measures a hardware or kernel mechanism without any library, between two pinned
// processes. Prints microseconds per message.
#include <netinet/udp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>
#include <print>
#include <vector>

#include "base/linux.h"
#include "channel/soft/shm/adaptive_copier.h"
#include "tools/support/command_line.h"
#include "tools/support/failure.h"
#include "tools/support/processes.h"
#include "tools/support/socket.h"
#include "tools/support/watchdog.h"

namespace {

using namespace dapple::tool;
using dapple::shm::StoreType;
using std::uint64_t;

long check_syscall(long result, const char* call) {
  if (result < 0) fail("{} failed: {}", call, get_errno_text());
  return result;
}

/// A monotonic counter, alone in the pair of cache lines that processors fetch together.
struct alignas(128) Counter {
  std::atomic<uint64_t> value;

  void publish(uint64_t next) { value.store(next, std::memory_order_release); }
  uint64_t wait_until_at_least(uint64_t min_value) const {
    for (;;) {
      if (const uint64_t seen = value.load(std::memory_order_acquire); seen >= min_value)
        return seen;
    }
  }
};

struct SmallSlot {
  std::atomic<uint64_t> number;
  uint64_t payload;
};

struct Shared {
  Counter from_client;
  Counter from_server;
  std::array<SmallSlot, 4096> slots;
  alignas(4096) std::array<std::array<std::byte, 32768>, 16> chunks;
};

Socket make_loopback_socket(int type, sockaddr_in& address) {
  Socket result{static_cast<int>(check_syscall(socket(AF_INET, type, 0), "socket"))};
  address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  check_syscall(bind(result.get_fd(), reinterpret_cast<sockaddr*>(&address), length), "bind");
  check_syscall(getsockname(result.get_fd(), reinterpret_cast<sockaddr*>(&address), &length),
                "getsockname");
  return result;
}

void connect_to(const Socket& socket, const sockaddr_in& address) {
  check_syscall(
      connect(socket.get_fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
      "connect");
}

/// Made before the fork. Each mechanism is one function that both sides run, and that returns in
/// the client once the server has everything.
class Baseline {
 public:
  static constexpr int max_connection_count = 512;

  explicit Baseline(std::size_t size)
      : size_{size},
        memory_(size + 2 * batch_size),
        datagrams_{make_loopback_socket(SOCK_DGRAM, addresses_[0]),
                   make_loopback_socket(SOCK_DGRAM, addresses_[1])},
        listener_{make_loopback_socket(SOCK_STREAM, addresses_[2])} {
    void* page =
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) fail("mmap failed: {}", get_errno_text());
    shared_ = new (page) Shared{};
    connect_to(datagrams_[0], addresses_[1]);
    connect_to(datagrams_[1], addresses_[0]);
    check_syscall(listen(listener_.get_fd(), max_connection_count), "listen");
  }

  void set_side(bool client, pid_t peer) {
    is_client_ = client;
    peer_ = peer;
    // Writing gives this process its own pages.
    std::ranges::fill(memory_, client ? 'c' : 's');
    void* start = memory_.data();
    std::size_t buffer_size = memory_.size();
    buffer_ = static_cast<char*>(std::align(4096, size_ + batch_size, start, buffer_size));
  }

  void run_line(uint64_t count) {
    for (uint64_t i = 0; i < count; i += 2) {
      ++completed_count_;
      if (!is_client_) get_remote_counter().wait_until_at_least(completed_count_);
      get_local_counter().publish(completed_count_);
      if (is_client_) get_remote_counter().wait_until_at_least(completed_count_);
    }
  }

  void run_ring(uint64_t count) {
    auto& slots = shared_->slots;
    const uint64_t last = completed_count_ + count;
    if (is_client_) {
      for (uint64_t next = completed_count_ + 1, consumed = completed_count_; next <= last;
           ++next) {
        if (next - consumed > slots.size())
          consumed = get_remote_counter().wait_until_at_least(next - slots.size());
        slots[next % slots.size()].payload = next;
        slots[next % slots.size()].number.store(next, std::memory_order_release);
      }
      get_remote_counter().wait_until_at_least(last);
    } else {
      for (uint64_t next = completed_count_ + 1; next <= last; ++next) {
        const SmallSlot& slot = slots[next % slots.size()];
        while (slot.number.load(std::memory_order_acquire) != next) {
        }
        if (slot.payload != next) fail("the ring delivered a wrong message");
        if (next % (slots.size() / 4) == 0 || next == last) get_local_counter().publish(next);
      }
    }
    completed_count_ = last;
  }

  template <StoreType store_type>
  void run_copy_ring(uint64_t count) {
    auto& chunks = shared_->chunks;
    for (uint64_t i = 0, seen = 0; i < count; ++i) {
      for (std::size_t offset = 0; offset < size_; offset += chunks[0].size()) {
        const std::size_t length = std::min(chunks[0].size(), size_ - offset);
        std::byte* chunk = chunks[completed_count_++ % chunks.size()].data();
        auto* local_bytes = reinterpret_cast<std::byte*>(buffer_ + offset);
        const uint64_t required_count =
            is_client_ ? completed_count_ - std::min<uint64_t>(completed_count_, chunks.size())
                       : completed_count_;
        if (seen < required_count) seen = get_remote_counter().wait_until_at_least(required_count);
        if (is_client_) {
          dapple::shm::copy_with_store_type(store_type, chunk, local_bytes, length);
        } else {
          std::memcpy(local_bytes, chunk, length);
        }
        get_local_counter().publish(completed_count_);
      }
    }
    get_remote_counter().wait_until_at_least(completed_count_);
  }

  void run_copy_kernel(uint64_t count) {
    for (uint64_t i = 0; is_client_ && i < count; ++i) copy_with_kernel(0, size_);
  }

  void run_copy_halves(uint64_t count) {
    for (uint64_t i = 0; i < count; ++i) {
      copy_with_kernel(is_client_ ? 0 : size_ / 2, is_client_ ? size_ / 2 : size_ - size_ / 2);
      wait_for_peer();
    }
  }

  void run_udp(uint64_t count) {
    for (uint64_t i = 0; i < count; i += 2) {
      if (!is_client_) receive(buffer_);
      check_syscall(send(get_local_socket(), buffer_, size_, 0), "send");
      if (is_client_) receive(buffer_);
    }
  }

  /// A stream of full GSO batches. Credit goes through shared memory, so it costs the kernel
  /// nothing.
  void run_gso(uint64_t count) {
    set_option(SOL_UDP, is_client_ ? UDP_SEGMENT : UDP_GRO, is_client_ ? segment_size : 1);
    set_option(SOL_SOCKET, SO_RCVBUF, 4 << 20);
    int receive_buffer_size = 0;
    socklen_t length = sizeof receive_buffer_size;
    check_syscall(
        getsockopt(get_local_socket(), SOL_SOCKET, SO_RCVBUF, &receive_buffer_size, &length),
        "getsockopt");
    // The kernel charges each packet's truesize, not its payload, to the buffer.
    const uint64_t window =
        std::clamp<uint64_t>(receive_buffer_size / 4, batch_size, 16 * batch_size);

    const uint64_t last = completed_count_ + count * size_;
    while (completed_count_ < last) {
      char* position = buffer_ + completed_count_ % size_ / batch_size * batch_size;
      if (is_client_) {
        get_remote_counter().wait_until_at_least(completed_count_ + batch_size -
                                                 std::min(completed_count_ + batch_size, window));
        const std::size_t size = std::min<uint64_t>(batch_size, last - completed_count_);
        completed_count_ += check_syscall(send(get_local_socket(), position, size, 0), "send");
      } else {
        get_local_counter().publish(completed_count_ += receive(position));
      }
    }
    if (is_client_) get_remote_counter().wait_until_at_least(last);
  }

  /// A stream on one connection, with a system call for each message.
  void run_tcp(uint64_t count) {
    if (!bulk_stream_) bulk_stream_ = open_stream();
    const int fd = bulk_stream_->get_fd();
    // The kernel's copy is slow on some processors if both buffers have nearly the same page
    // offset.
    char* const message = buffer_ + (is_client_ ? 1000 : 3000);
    for (uint64_t offset = 0; offset < count * size_;) {
      const std::size_t start = offset % size_;
      const auto size = is_client_ ? send(fd, message + start, size_ - start, MSG_DONTWAIT)
                                   : recv(fd, message + start, size_ - start, MSG_DONTWAIT);
      if (size >= 0 || errno != EAGAIN) offset += check_syscall(size, "a transfer on TCP");
    }
    wait_for_peer();
  }

  /// Closing is not timed, as in dapple-perf.
  void run_tcp_connect(uint64_t count) {
    for (uint64_t i = 0; i < count; ++i) streams_.push_back(open_stream());
    wait_for_peer();
  }

  /// A reset leaves no TIME_WAIT behind to use up the ports.
  void reset_streams() {
    const linger no_linger{1, 0};
    for (const Socket& stream : streams_) {
      setsockopt(stream.get_fd(), SOL_SOCKET, SO_LINGER, &no_linger, sizeof no_linger);
    }
    streams_.clear();
  }

 private:
  static constexpr int segment_size = 1472;
  static constexpr std::size_t batch_size = std::size_t{44} * segment_size;

  Counter& get_local_counter() { return is_client_ ? shared_->from_client : shared_->from_server; }
  Counter& get_remote_counter() { return is_client_ ? shared_->from_server : shared_->from_client; }
  [[nodiscard]] int get_local_socket() const { return datagrams_[is_client_ ? 0 : 1].get_fd(); }

  void wait_for_peer() {
    get_local_counter().publish(++completed_count_);
    get_remote_counter().wait_until_at_least(completed_count_);
  }

  [[nodiscard]] Socket open_stream() const {
    const int fd =
        is_client_ ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener_.get_fd(), nullptr, nullptr);
    Socket stream{static_cast<int>(check_syscall(fd, "making a TCP socket"))};
    if (is_client_) connect_to(stream, addresses_[2]);
    return stream;
  }

  void set_option(int level, int option, int value) const {
    check_syscall(setsockopt(get_local_socket(), level, option, &value, sizeof value),
                  "setsockopt");
  }

  std::size_t receive(char* position) const {
    for (;;) {
      const auto length = recv(get_local_socket(), position, batch_size, MSG_DONTWAIT);
      if (length >= 0 || errno != EAGAIN) return check_syscall(length, "recv");
    }
  }

  // The fork left the buffer at the same address on both sides.
  void copy_with_kernel(std::size_t start, std::size_t length) const {
    const iovec part{buffer_ + start, length};
    const auto copy = is_client_ ? process_vm_writev : process_vm_readv;
    if (check_syscall(copy(peer_, &part, 1, &part, 1, 0), "process_vm_*") !=
        static_cast<long>(length)) {
      fail("the kernel copied only part of a message");
    }
  }

  std::size_t size_;
  std::vector<char> memory_;
  std::array<sockaddr_in, 3> addresses_{};
  std::array<Socket, 2> datagrams_;
  Socket listener_;
  std::vector<Socket> streams_;
  std::optional<Socket> bulk_stream_;
  Shared* shared_ = nullptr;
  char* buffer_ = nullptr;
  bool is_client_ = false;
  pid_t peer_ = 0;
  uint64_t completed_count_ = 0;
};

using Mechanism = void (Baseline::*)(uint64_t);

Mechanism find_mechanism(const std::string& name) {
  const std::map<std::string, Mechanism> mechanisms{
      {"line", &Baseline::run_line},
      {"ring", &Baseline::run_ring},
      {"copy-ring", &Baseline::run_copy_ring<StoreType::cached>},
      {"copy-stream", &Baseline::run_copy_ring<StoreType::streaming>},
      {"copy-kernel", &Baseline::run_copy_kernel},
      {"copy-halves", &Baseline::run_copy_halves},
      {"udp", &Baseline::run_udp},
      {"gso", &Baseline::run_gso},
      {"tcp", &Baseline::run_tcp},
      {"connect", &Baseline::run_tcp_connect}};
  if (!mechanisms.contains(name)) fail<UsageError>("--mechanism has no choice '{}'", name);
  return mechanisms.at(name);
}

void measure(Baseline& baseline, Mechanism mechanism, std::chrono::milliseconds time,
             const Socket& control, bool client) {
  watchdog::start(std::chrono::seconds{10});
  watchdog::begin("measuring");

  // The client's count starts a round, and the server echoes it when it is ready.
  const auto exchange_count = [&](uint64_t count) {
    const std::span bytes{reinterpret_cast<char*>(&count), sizeof count};
    if (!client) control.read(bytes);
    control.write(bytes);
    if (client) control.read(bytes);
    return count;
  };

  // Rounds double as a warm-up; those of full length are measured.
  const uint64_t max_round_size =
      mechanism == &Baseline::run_tcp_connect ? Baseline::max_connection_count : 1 << 30;
  std::chrono::duration<double, std::micro> total{};
  uint64_t messages = 0;
  for (uint64_t count = 2; (count = exchange_count(total < time ? count : 0)) != 0;
       watchdog::step()) {
    const auto start = std::chrono::steady_clock::now();
    (baseline.*mechanism)(count);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    baseline.reset_streams();
    if (messages == 0 && (count < 64 || elapsed < time / 8) && count < max_round_size) {
      count *= 2;
    } else {
      total += elapsed;
      messages += count;
    }
  }
  if (client) std::println("{:.6g}", total.count() / static_cast<double>(messages));
}

void run(Mechanism mechanism, std::size_t size, std::chrono::milliseconds time) {
  Baseline baseline{size};
  const std::vector<int> cpus = get_default_cpus();
  run_with_peer([&](const Socket& control, pid_t peer, bool client) {
    pin_to_cpu(client ? cpus.front() : cpus.back());
    baseline.set_side(client, peer);
    measure(baseline, mechanism, time, control, client);
  });
}

}  // namespace

int main(int argc, char** argv) {
  std::string name = "line";
  std::size_t size = 8;
  std::chrono::milliseconds time{500};
  CommandLine line{
      "[OPTION]...\nPrints the microseconds that a baseline mechanism takes per message, one way."};
  line.add_text("mechanism,m", "NAME", name,
                "line (default), ring, copy-ring, copy-stream, copy-kernel, copy-halves, udp, gso, "
                "tcp or connect");
  line.add_number("size,b", size, 1, 64 << 20,
                  "bytes per message, for the copies, udp, gso and tcp (8)");
  line.add_number("time", time, 1, 10'000, "milliseconds to measure (500)");
  return line.run(argc, argv, [&] { run(find_mechanism(name), size, time); });
}
