# shellcheck shell=bash
# Formatting, static analysis and the direction of includes.
export targets='' packages="clang-22 clang-format-22 clang-tidy-22 shellcheck pkgconf libmpich-dev"
readonly SOURCE_DIRECTORIES=(provider dat_compat tools bench examples test scripts .ci)

# Includes point down this list only.
readonly LAYERS=(dat_compat diagnostics objects stack cm channel resource link device runtime address config base)

background() {
  export JOBS=2 TIMEOUT=1200
  local unit
  check clang-format check_format
  check shellcheck run_shellcheck
  check "includes point down the layers" check_layers "$TOP"
  check "the layer check detects an upward include" check_detects_upward_include
  check "the common headers precompile" precompile_headers
  check "clang-tidy detects a fault in a unit's file" check_tidy_detects_fault
  check "each source is in a unit" write_units "$LOGS/units"
  for unit in "$LOGS"/units/*; do spawn check "clang-tidy ${unit##*/}" run_tidy "$unit"; done
}

# list_sources REGEX: prints paths relative to the top of the tree.
list_sources() {
  (cd "$TOP" && find "${SOURCE_DIRECTORIES[@]}" -type f | grep -E "$1" | sort)
}

check_format() {
  cd "$TOP" || return
  list_sources '\.(c|cpp|h)$' | xargs nice clang-format-22 --dry-run --Werror
}

run_shellcheck() {
  cd "$TOP" || return
  list_sources . | xargs grep -lE '^#(!.*sh$| shellcheck shell=)' | xargs nice shellcheck
}

# check_layers TREE
check_layers() {
  cd "$1" || return
  local layer above='' directory status=0
  for layer in "${LAYERS[@]}"; do
    directory=provider/$layer
    [[ $layer != dat_compat ]] || directory=$layer
    [[ -d $directory ]] || fail "$directory is missing"
    if grep -rnE "^#include \"(\.\./|(provider/)?(test|tools|bench$above)/)" "$directory"; then
      status=1
    fi
    above+="|$layer"
  done
  return "$status"
}

check_detects_upward_include() {
  mkdir -p dat_compat "${LAYERS[@]/#/provider/}"
  echo '#include "base/log.h"' >provider/link/down.h
  check_layers "$PWD"
  echo '#include "cm/wire.h"' >provider/link/up.h
  ! check_layers "$PWD"
}

# Parsing headers costs more than checking the project's code, so clang-tidy runs on the build's
# generated units. The C++ sources outside them are checked as one unit for each directory. A C
# file, or one of a directory's several programs, is a unit by itself.
is_standalone() {
  [[ $1 != */main.cpp ]] || return 1
  [[ $1 == *.c ]] || grep -qE '^(int main\(|.*LLVMFuzzerTestOneInput)' "$TOP/$1"
}

# write_units DIRECTORY: writes a file there for each unit. Every source is in at least one.
write_units() {
  local generated_units unit file
  rm -rf "$1" && mkdir -p "$1"
  generated_units=$(make -s --no-print-directory -C "$BUILD" V=1 list-units | grep '\.cpp$')
  for unit in $generated_units; do
    cp "$BUILD/$unit" "$1/${unit//\//-}"
  done
  for file in $(list_sources '\.(c|cpp)$' | grep -vxFf <(cut -d '"' -f 2 "$1"/*)); do
    unit=${file%/*}.cpp
    if is_standalone "$file"; then unit=$file; fi
    echo "#include \"$file\"" >>"$1/${unit//\//-}"
  done
}

# These would take two thirds of each unit's time. The compilers check that no include is missing.
precompile_headers() {
  local flags
  cd "$BUILD" || return
  mapfile -t flags < <(make -s -o Makefile preprocessor-flags)
  printf '#include <%s>\n' algorithm atomic chrono deque expected filesystem format functional \
    future list map memory print ranges set thread unordered_map vector boost/circular_buffer.hpp \
    boost/endian.hpp boost/intrusive/{list,set}.hpp >"$LOGS/common.h"
  nice clang++-22 -x c++-header -std=c++23 -fpch-instantiate-templates "${flags[@]}" \
    "$LOGS/common.h" -o "$LOGS/common.pch"
}

# run_tidy UNIT
run_tidy() {
  local name=${1##*/} flags language=(-std=c++23 -include-pch "$LOGS/common.pch")
  [[ $name != *.c ]] || language=(-std=gnu23)
  # Users compile these themselves, with whatever compiler their image has.
  [[ $name != @(examples-*|test-mpi-mpi_check.c|test-mpi-overlap.c|test-mpi-patterns.c|test-mpi-peer_memory.c) ]] || language=(-std=gnu99)
  [[ $name != test-mpi-* ]] || language+=(-isystem "$(pkg-config --variable=includedir mpich)")
  cd "$BUILD" || return
  mapfile -t flags < <(make -s -o Makefile preprocessor-flags)
  nice -n 19 clang-tidy-22 --quiet --config-file="$TOP/.clang-tidy" \
    --header-filter="/($(IFS='|' && echo "${SOURCE_DIRECTORIES[*]}"))/" "$1" -- \
    "${language[@]}" "${flags[@]}"
}

check_tidy_detects_fault() {
  mkdir provider
  echo 'int* get_pointer() { return 0; }' >provider/fault.cpp
  echo "#include \"$PWD/provider/fault.cpp\"" >unit.cpp
  if (run_tidy "$PWD/unit.cpp") >output 2>&1; then fail "clang-tidy reported no error"; fi
  grep 'fault.cpp.*modernize-use-nullptr' output
}
