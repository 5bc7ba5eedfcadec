// IAs and connections on the hosts of the device model.
#pragma once

#include <dlfcn.h>

#include "controls.h"
#include "test/conformance/fixture.h"

namespace device_model {

using namespace conformance;

inline Controls& get_controls() {
  static void* const library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL);
  static auto* const controls = static_cast<Controls*>(dlsym(library, "device_model_controls"));
  if (controls == nullptr) fail_test("this libibverbs is not the device model's");
  return *controls;
}

/// Sets a control, and resets it on destruction.
template <class T>
class ScopedControl {
 public:
  ScopedControl(std::atomic<T>& control, T value) : control_{control} { control = value; }
  ScopedControl(const ScopedControl&) = delete;
  ScopedControl& operator=(const ScopedControl&) = delete;
  ~ScopedControl() { control_ = T{}; }

 private:
  std::atomic<T>& control_;
};

/// An IA on one of the device model's hosts.
struct Rank {
  static Adapter open(int host) {
    const ScopedEnvironmentVariable host_setting{"DEVICE_MODEL_HOST", std::to_string(host).c_str()};
    return Adapter{};
  }
  explicit Rank(int host) : adapter{open(host)} {}

  Adapter adapter;
  Listener listener = adapter.listen();
  Region memory = adapter.allocate_region(64 * kib);
};

struct Link {
  Link(const Rank& from, const Rank& to) : Link{from, to, to.adapter.address} {}
  Link(const Rank& from, const Rank& to, const Address& address)
      : client{from.adapter.create_endpoint()}, server{to.adapter.create_endpoint()} {
    client.connect(address, to.listener.qualifier);
    accept_connection(to.listener, client, server);
  }
  void expect_traffic(CallSite call_site = {}) const {
    expect_message_delivered(client, server, call_site);
    expect_message_delivered(server, client, call_site);
  }

  Endpoint client;
  Endpoint server;
};

}  // namespace device_model
