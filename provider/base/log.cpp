// The log keeps no lock and no descriptor between lines, so a fork can happen at any moment and
// closing the last IA leaves nothing open.
#include "base/log.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <format>
#include <utility>

#include "base/error.h"
#include "base/launcher.h"

namespace dapple::log {
namespace {

/// A token bucket: admits `burst` lines at once, and then one per `interval`.
class RateLimiter {
 public:
  constexpr RateLimiter(int64_t burst, std::chrono::nanoseconds interval)
      : burst_{burst}, interval_{interval.count()} {}

  /// Returns whether a line may be written now, and if so counts it.
  bool try_acquire() {
    const int64_t now =
        std::chrono::nanoseconds{std::chrono::steady_clock::now().time_since_epoch()}.count();
    int64_t refill_time = refill_time_.load();
    int64_t next = 0;
    do {
      next = std::max(refill_time, now) + interval_;
      if (next - now > burst_ * interval_) return false;
    } while (!refill_time_.compare_exchange_weak(refill_time, next));
    return true;
  }

  std::atomic<uint64_t> dropped_count{0};

 private:
  int64_t burst_;
  int64_t interval_;
  std::atomic<int64_t> refill_time_{0};
};

/// A log file. It is never freed, as another thread may be writing to it, so each distinct path is
/// stored only once.
struct LogFile {
  std::string path;
  LogFile* next;
};

constexpr int64_t rank_not_read = -2;
constexpr int64_t no_rank = -1;

constinit std::atomic<Level> threshold{Level::warn};
constinit std::atomic<const LogFile*> destination{nullptr};
constinit std::atomic<LogFile*> known_destinations{nullptr};
constinit std::atomic<bool> is_file_failure_logged{false};
constinit std::atomic<int64_t> cached_rank{rank_not_read};
// A burst of errors and warnings fills about two screens. A burst of info and debug lines, which
// the user has enabled, covers the start of a large job.
constinit RateLimiter warning_limiter{80, std::chrono::seconds{1}};
constinit RateLimiter verbose_limiter{10'000, std::chrono::milliseconds{1}};
// The hashes of the lines that `warn_once` has written. Once it is full, new warnings repeat.
constinit std::array<std::atomic<size_t>, 64> warning_hashes{};

/// Blocks SIGPIPE and SIGXFSZ, disables cancellation and preserves errno during a log write.
class SignalBlockGuard {
 public:
  SignalBlockGuard() {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : write_signals) sigaddset(&blocked, signal);
    pthread_sigmask(SIG_BLOCK, &blocked, &mask_);
    sigpending(&pending_);
  }
  SignalBlockGuard(const SignalBlockGuard&) = delete;
  SignalBlockGuard& operator=(const SignalBlockGuard&) = delete;
  ~SignalBlockGuard() {
    pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
    pthread_setcancelstate(cancel_state_, nullptr);
    errno = errno_;
  }

  /// Consumes the signal that a write raised with `error`, unless it was already pending.
  void discard_signal_for(int error) const {
    const int signal = error == EPIPE ? SIGPIPE : SIGXFSZ;
    if ((error != EPIPE && error != EFBIG) || sigismember(&pending_, signal) == 1) return;
    sigset_t raised;
    sigemptyset(&raised);
    sigaddset(&raised, signal);
    const timespec zero_timeout{};
    sigtimedwait(&raised, nullptr, &zero_timeout);
  }

 private:
  static constexpr std::array write_signals{SIGPIPE, SIGXFSZ};
  int errno_ = errno;
  int cancel_state_{};
  sigset_t mask_{};
  sigset_t pending_{};
};

/// Returns 0 or an errno.
int write_all(int descriptor, std::string_view bytes, const SignalBlockGuard& guard) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (const int error = errno; error != EINTR) {
      guard.discard_signal_for(error);
      return error;
    }
  }
  return 0;
}

int append_to_file(const std::string& path, std::string_view line, const SignalBlockGuard& guard) {
  // The name is predictable and may be in a shared directory, so follow no link and wait on no
  // FIFO.
  const int file = ::open(
      path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
  if (file < 0) return errno;
  const int error = write_all(file, line, guard);
  ::close(file);
  return error;
}

/// The rank is read on a caller's thread and cached, since getenv on Dapple's thread would race
/// with the program's setenv.
int64_t read_rank() {
  const auto rank = get_launcher_rank();
  return cached_rank = rank ? int64_t{*rank} : no_rank;
}

std::string format_line(std::string_view host, std::string_view label, std::string_view text) {
  const int64_t rank = cached_rank == rank_not_read ? read_rank() : cached_rank.load();
  const std::string rank_text = rank == no_rank ? "" : std::format(" rank {}", rank);
  return escape_control_characters(
             std::format("dapple[{}:{}{}] {}{}", host, getpid(), rank_text, label, text)) +
         '\n';
}

void emit_line(std::string_view label, std::string_view text) {
  const SignalBlockGuard guard;
  utsname system{};
  uname(&system);
  const std::string_view host = system.nodename;
  const std::string line = format_line(host, label, text);
  if (const LogFile* file = destination) {
    const std::string path = std::format("{}.{}.{}", file->path, host, getpid());
    const int error = append_to_file(path, line, guard);
    if (error == 0) return;
    if (!is_file_failure_logged.exchange(true)) {
      const auto warning_text = std::format("cannot write the log to {}: {}; using stderr instead",
                                            path, get_errno_text(error));
      write_all(STDERR_FILENO, format_line(host, "warning: ", warning_text), guard);
    }
  }
  write_all(STDERR_FILENO, line, guard);
}

const LogFile* find_or_add_log_file(std::string_view path) {
  if (path.empty()) return nullptr;
  const std::string absolute = std::filesystem::absolute(path);  // The program may chdir later.
  for (const LogFile* known = known_destinations; known != nullptr; known = known->next) {
    if (known->path == absolute) return known;
  }
  auto* added = new LogFile{absolute, known_destinations};
  while (!known_destinations.compare_exchange_weak(added->next, added)) {
  }
  return added;
}

}  // namespace

bool enabled(Level level) noexcept {
  return level != Level::off && level <= threshold.load(std::memory_order_relaxed);
}

void write(Level level, std::string_view text, std::format_args args) noexcept try {
  static constexpr std::array labels{"", "error: ", "warning: ", "info: ", "debug: "};
  RateLimiter& limiter = level <= Level::warn ? warning_limiter : verbose_limiter;
  if (!limiter.try_acquire()) {
    ++limiter.dropped_count;
    return;
  }
  std::string line = std::vformat(text, args);
  if (const uint64_t dropped_count = limiter.dropped_count.exchange(0)) {
    line += std::format(" ({} earlier lines were dropped by the rate limit)", dropped_count);
  }
  emit_line(labels.at(std::to_underlying(level)), line);
} catch (const std::exception&) {
  return;  // Out of memory: the line is lost, and the program goes on.
}

void warn_once(std::string_view line) noexcept {
  if (!enabled(Level::warn)) return;
  const size_t hash = std::hash<std::string_view>{}(line) | 1;
  for (auto& slot : warning_hashes) {
    size_t stored_hash = 0;
    if (slot.compare_exchange_strong(stored_hash, hash)) break;
    if (stored_hash == hash) return;
  }
  warn("{}", line);
}

void write_unfiltered(std::string_view line) noexcept try {
  emit_line("", line);
} catch (const std::exception&) {
  return;
}

void configure(Level level, std::string_view path) noexcept try {
  threshold = level;
  read_rank();
  destination = find_or_add_log_file(path);
} catch (const std::exception& exception) {
  warn("cannot log to {}: {}", path, exception.what());
}

std::string escape_control_characters(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    // U+0080 to U+009F are controls too.
    if (byte == 0xc2 && i + 1 < text.size() && (static_cast<uint8_t>(text[i + 1]) & 0xe0) == 0x80) {
      result += std::format("\\xc2\\x{:02x}", static_cast<uint8_t>(text[++i]));
    } else if (byte < 0x20 || byte == 0x7f) {
      result += std::format("\\x{:02x}", byte);
    } else {
      result += text[i];
    }
  }
  return result;
}

}  // namespace dapple::log
