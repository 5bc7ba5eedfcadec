# shellcheck shell=bash
# What the scripts in this directory share.

TOP=$(cd "${BASH_SOURCE[0]%/*}/.." && pwd)
BUILD=$(realpath -m "${BUILD:-$TOP/build}")
export TOP BUILD PATH=$PATH:/usr/sbin:/sbin

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

# Handles --help (which prints the script's opening comment) and --version; rejects anything else.
handle_other_argument() {
  case $1 in
    -h | --help) exec sed -n '2,/^[^#]/s/^# \?//p' "$0" ;;
    --version) exec "$TOP/scripts/version" ;;
    *) die "unknown argument ${1@Q}; see --help" ;;
  esac
}

# configure_in DIRECTORY [ARGUMENT...]: unless it has a Makefile; make detects later changes itself.
configure_in() {
  [[ ! -f $1/Makefile ]] || return 0
  [[ -x $TOP/configure ]] || (cd "$TOP" && mkdir -p m4 && autoreconf -i >/dev/null)
  mkdir -p "$1"
  (cd "$1" && "$TOP/configure" --quiet CXXFLAGS="${CXXFLAGS:--O2}" COLD_CXXFLAGS="${COLD_CXXFLAGS--O0}" "${@:2}")
}

# make_in DIRECTORY [TARGET...]: on every core, unless MAKEFLAGS is set. Transparent huge pages
# avoid most of the compiler's page faults.
make_in() {
  GLIBC_TUNABLES=${GLIBC_TUNABLES-glibc.malloc.hugetlb=1} MAKEFLAGS=${MAKEFLAGS--j$(nproc)} \
    make --no-print-directory -s -C "$@"
}
