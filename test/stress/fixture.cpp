#include "test/stress/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <format>
#include <fstream>
#include <thread>

#include "dat_compat/include/dapple.h"

namespace dapple::stress {
namespace {

constexpr uid_t other_user_id = 12345;

void check_errno(long result, const char* call) {
  require(result >= 0, "{}: {}", call, get_errno_text());
}

long count_directory_entries(const char* path) {
  DIR* directory = opendir(path);
  require(directory != nullptr, "cannot read {}: {}", path, get_errno_text());
  long count = 0;
  while (const dirent* entry = readdir(directory)) count += entry->d_name[0] != '.' ? 1 : 0;
  closedir(directory);
  return count;
}

void deny_system_call(int call) {
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  check_errno(seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), call, 0), "seccomp_rule_add");
  check_errno(seccomp_load(filter), "seccomp_load");
  seccomp_release(filter);
}

}  // namespace

void sleep_for(Seconds duration) { std::this_thread::sleep_for(duration); }

void* map_shared(std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(memory != MAP_FAILED, "mmap: {}", get_errno_text());
  return memory;
}

Barrier::Barrier(int process_count) {
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&barrier_, &attributes, process_count);
}

pid_t ChildProcesses::start(const std::function<void()>& work) {
  std::fflush(nullptr);
  const pid_t child = fork();
  check_errno(child, "fork");
  if (child != 0) return *running_pids_.insert(child).first;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work();
    check_teardown();
  } catch (const std::exception& error) {
    print_error(std::format("process {}: {}", getpid(), error.what()));
    std::_Exit(EXIT_FAILURE);
  }
  std::exit(EXIT_SUCCESS);
}

void ChildProcesses::kill(pid_t child) {
  int status = 0;
  check_errno(::kill(child, SIGKILL), "kill");
  waitpid(child, &status, 0);
  running_pids_.erase(child);
  require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL,
          "process {} had exited before the SIGKILL", child);
}

void ChildProcesses::stop(pid_t child) {
  check_errno(::kill(child, SIGSTOP), "kill");
  check_errno(waitpid(child, nullptr, WUNTRACED), "waitpid");
}

void ChildProcesses::resume_if_stopped(pid_t child, Seconds delay) {
  siginfo_t info{};
  if (waitid(P_PID, child, &info, WSTOPPED | WNOHANG) != 0 || info.si_pid == 0) return;
  sleep_for(delay);
  check_errno(::kill(child, SIGCONT), "kill");
}

bool ChildProcesses::reap(int flags) {
  int status = 0;
  const pid_t child = waitpid(-1, &status, flags);
  if (child <= 0) return false;
  running_pids_.erase(child);
  require(!WIFSIGNALED(status), "process {} died: {}", child, strsignal(WTERMSIG(status)));
  require(status == 0, "process {} failed", child);
  return true;
}

void ChildProcesses::join(std::size_t max_running_count) {
  while (running_pids_.size() > max_running_count)
    require(reap(0), "waitpid: {}", get_errno_text());
}

double ChildProcesses::wait_until(std::string_view description,
                                  const std::function<bool()>& condition, Seconds timeout) {
  const auto start = Clock::now();
  for (bool is_expired = false; !condition();
       is_expired = get_seconds_since(start) > timeout.count()) {
    require(!is_expired, "timed out after {} s waiting for {}", timeout.count(), description);
    reap(WNOHANG);
    sleep_for(2ms);
  }
  return get_seconds_since(start);
}

void run_isolated(const std::function<void()>& work) {
  if (!settings.remote_netns.empty()) {
    check_errno(setns(open(settings.remote_netns.c_str(), O_RDONLY | O_CLOEXEC), CLONE_NEWNET),
                "setns");
  }
  const std::string& confinement = settings.confinement;
  if (confinement == "user") {
    open_ia(settings.entry);  // Loads the provider, which the other user may be unable to read.
    check_errno(setuid(other_user_id), "setuid");
  } else if (confinement == "namespaces" || confinement == "unmapped") {
    const uid_t user = geteuid();
    check_errno(unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS), "unshare");
    if (confinement == "namespaces") {
      std::ofstream map{"/proc/self/uid_map"};
      require(!(map << std::format("1000 {} 1", user) << std::flush).fail(), "cannot map a user");
    }
    ChildProcesses grandchildren;
    grandchildren.start(work);
    return grandchildren.join();
  } else if (confinement == "no-memfd") {
    deny_system_call(SCMP_SYS(memfd_create));
  } else if (confinement == "no-membarrier") {
    deny_system_call(SCMP_SYS(membarrier));
  } else {
    require(confinement.empty(), "there is no confinement '{}'", confinement);
  }
  work();
}

Node::Node()
    : adapter{settings.entry},
      events{adapter, 4096,
             static_cast<DAT_EVD_FLAGS>(DAT_EVD_CR_FLAG | DAT_EVD_CONNECTION_FLAG |
                                        DAT_EVD_DTO_FLAG | DAT_EVD_SOFTWARE_FLAG)} {}

bool Node::try_wait(DAT_EVENT& event, Seconds timeout) const {
  DAT_COUNT remaining_count = 0;
  const DAT_RETURN code = dat_evd_wait(events.get(), static_cast<DAT_TIMEOUT>(timeout / 1us), 1,
                                       &event, &remaining_count);
  if (DAT_GET_TYPE(code) == DAT_TIMEOUT_EXPIRED) return false;
  if (DAT_GET_SUBTYPE(code) == DAT_INVALID_STATE_EVD_WAITER) return false;
  check(code, "dat_evd_wait");
  return true;
}

DAT_EVENT Node::wait_for_event() const {
  DAT_EVENT event{};
  require(try_wait(event, get_hang_timeout()), "no event for {} s", get_hang_timeout().count());
  return event;
}

DAT_EVENT Node::expect(int event_number) const {
  const DAT_EVENT event = wait_for_event();
  require_event(event, event_number);
  return event;
}

void Node::expect_no_event() const {
  DAT_EVENT event{};
  if (try_wait(event, 200ms)) fail("unexpected event {}", get_event_name(event.event_number));
}

Endpoint Node::create_endpoint(int depth) const {
  return {adapter, events, events, events, {depth, depth, 1, 4, mib}};
}

std::uint64_t Node::get_counter(std::string_view name) const {
  std::array<DAPPLE_COUNTER, 128> all{};
  int count = 0;
  check(dapple_query_counters(adapter.ia(), all.data(), all.size(), &count),
        "dapple_query_counters");
  for (const DAPPLE_COUNTER& counter : all) {
    if (counter.name != nullptr && counter.name == name) return counter.value;
  }
  fail("there is no counter {}", name);
}

void require_data_path(DAT_EP_HANDLE endpoint) {
  if (settings.path.empty()) return;
  DAT_EP_PARAM details{};
  check(dat_ep_query(endpoint, DAT_EP_FIELD_ALL, &details), "dat_ep_query");
  require(details.ep_attr.ep_provider_specific_count == 1, "an endpoint names no data path");
  const char* path = details.ep_attr.ep_provider_specific->value;
  require(path == settings.path, "a connection uses the data path {} instead of {}", path,
          settings.path);
}

void connect_pair(const Node& client, const Endpoint& active, const Node& listener,
                  const Endpoint& passive) {
  active.connect(listener.adapter.address(), qualifier);
  passive.accept({listener.wait_for_event(), false});
  client.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  listener.expect(DAT_CONNECTION_EVENT_ESTABLISHED);
  require_data_path(active.get());
}

Address get_loopback_address() {
  const sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  return Address{reinterpret_cast<const sockaddr*>(&address)};
}

std::uint64_t parse_private_data(ConstBytes data) {
  std::uint64_t number = 0;
  require(data.size() == sizeof number, "the private data has {} bytes instead of 8", data.size());
  std::memcpy(&number, data.data(), sizeof number);
  return number;
}

Socket make_socket(int family, int type, int protocol) {
  const int fd = socket(family, type, protocol);
  check_errno(fd, "socket");
  return Socket{fd};
}

bool is_readable(const Socket& socket, std::chrono::milliseconds timeout) {
  pollfd request{socket.get_fd(), POLLIN, 0};
  return poll(&request, 1, static_cast<int>(timeout.count())) > 0;
}

Packet receive_packet(const Socket& socket) {
  std::array<std::uint8_t, 65536> buffer;
  const long size = recv(socket.get_fd(), buffer.data(), buffer.size(), 0);
  check_errno(size, "recv");
  return {buffer.begin(), buffer.begin() + size};
}

void set_fd_limit(long count) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = count;
  check_errno(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

ResourceUsage ResourceUsage::measure() {
  return {count_directory_entries("/proc/self/fd"), count_directory_entries("/proc/self/task")};
}

void ResourceUsage::require_unchanged(std::string_view when) const {
  const auto is_equal = [this](ResourceUsage other) {
    return other.fd_count == fd_count && other.thread_count == thread_count;
  };
  for (int waits = 0; waits < 20'000 && !is_equal(measure()); ++waits) sleep_for(1ms);
  const ResourceUsage after = measure();
  require(is_equal(after), "{}: {} descriptors and {} threads became {} and {}", when, fd_count,
          thread_count, after.fd_count, after.thread_count);
}

long get_resident_bytes() {
  long size = 0;
  long resident = 0;
  std::ifstream{"/proc/self/statm"} >> size >> resident;
  require(resident != 0, "cannot read /proc/self/statm");
  return resident * getpagesize();
}

long get_resident_ring_bytes() {
  std::ifstream maps{"/proc/self/smaps"};
  long total = 0;
  bool in_ring = false;
  for (std::string line; std::getline(maps, line);) {
    in_ring |= line.contains("memfd:dapple");
    if (line.starts_with("Rss:") && std::exchange(in_ring, false)) {
      total += std::stol(line.substr(4)) * 1024;
    }
  }
  return total;
}

double get_cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

}  // namespace dapple::stress
