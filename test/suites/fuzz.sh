# shellcheck shell=bash
# A short seeded run of each fuzzer. See docs/simulation.md for longer ones.
export packages="clang-22 libclang-rt-22-dev"
export targets=

background() {
  local target
  if [[ ! -f $(clang++-22 -print-file-name="libclang_rt.fuzzer-$(uname -m).a" 2>/dev/null) ]]; then
    skip "the fuzzers" "install clang-22 and libclang-rt-22-dev"
    return
  fi
  rm -rf "$BUILD/fuzz"
  # Optimising would take longer than these runs.
  OPTIMIZATION=-O0 TIMEOUT=1500 check "the fuzzers build" nice -n 19 "$TOP/test/fuzz/run" build
  for target in handshake:1000 data:1000 ring:3000 address:20000 tcp:20000 options:3000; do
    TIMEOUT=300 check "${target%:*}" expect_output "^Done ${target#*:} runs" \
      nice -n 19 "$TOP/test/fuzz/run" "${target%:*}" -seed=1 "-runs=${target#*:}"
  done
}
