// FUZZ_TARGET picks the target. They share one program, which is quicker to build than five.
#include <map>

#include "test/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace dapple::fuzz;
  static const auto target = [] {
    const std::map<std::string, void (*)(Input&)> targets{{"handshake", fuzz_handshake_packets},
                                                          {"data", fuzz_data_packets},
                                                          {"ring", fuzz_ring_contents},
                                                          {"address", fuzz_addresses},
                                                          {"tcp", fuzz_tcp_bytes}};
    const char* name = std::getenv("FUZZ_TARGET");
    const auto found = targets.find(name != nullptr ? name : "");
    require(found != targets.end(), "FUZZ_TARGET is handshake, data, ring, address or tcp");
    return found->second;
  }();
  Input input{data, size};
  target(input);
  return 0;
}
