# shellcheck shell=bash
# The protocols on a simulated network. See docs/simulation.md.
export targets=test/sim/simulation

host() { TIMEOUT=240 gtest simulation "$BUILD/test/sim/simulation"; }
