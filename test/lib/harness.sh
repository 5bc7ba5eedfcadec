# shellcheck shell=bash
# The helpers that suites are written with. A suite is test/suites/NAME.sh:
#
#   targets="libdapple.la tools/dapple-info"    # what make must build first
#   host() { check "lists lo" in_netns 1500 on_path udp lists lo; }
#   guest() { check "lists rxe0" on_path rc lists rxe0; }    # in the Soft-RoCE guest
#   background() { ...; }    # CPU-bound checks, in parallel with the other two
#   lists() { expect_output "$1" "$BUILD/tools/dapple-info"; }
#
# A check runs in a new shell that has read the suite again, under `set -euo pipefail`, in an
# empty directory of its own. It sees its arguments and the environment, but not its caller's locals.
# Wrappers (on_path, in_netns, with_loss, ...) take a command or function, so they chain.

TOP=$(cd "${BASH_SOURCE[0]%/*}/../.." && pwd)
export TOP BUILD=${BUILD:-$TOP/build}
export LIBRARY=${LIBRARY:-$BUILD/.libs/libdapple.so.2}
readonly CALL=$TOP/test/lib/call SKIP_STATUS=77

# shellcheck source=test/lib/checks.sh
source "$TOP/test/lib/checks.sh"
# shellcheck source=test/lib/network.sh
source "$TOP/test/lib/network.sh"
# shellcheck source=test/lib/programs.sh
source "$TOP/test/lib/programs.sh"
# shellcheck source=test/lib/ofa-tools.sh
source "$TOP/test/lib/ofa-tools.sh"
