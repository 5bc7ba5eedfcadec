# shellcheck shell=bash
# The unit tests.
export targets=test/unit/unit-tests

host() { TIMEOUT=240 gtest unit-tests in_netns 65536 "$BUILD/test/unit/unit-tests"; }
