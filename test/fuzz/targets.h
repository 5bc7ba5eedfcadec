#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <string>

namespace dapple::fuzz {

using Input = FuzzedDataProvider;

void fuzz_handshake_packets(Input& input);
void fuzz_data_packets(Input& input);
void fuzz_ring_contents(Input& input);
void fuzz_addresses(Input& input);
void fuzz_tcp_bytes(Input& input);

inline void require(bool condition, const std::string& property) {
  if (condition) return;
  std::fprintf(stderr, "violated property: %s\n", property.c_str());
  std::abort();
}

}  // namespace dapple::fuzz
