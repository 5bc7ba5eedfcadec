# shellcheck shell=bash
# How dapple-run gets Dapple into a DAT program, and that it changes nothing for other programs.
export targets="test/stage/dapple-run tools/dapple-info" packages="musl-tools"
[[ $(uname -m) != x86_64 ]] || packages+=" libc6-i386"
# shellcheck source=test/lib/own-libdat2.sh
source "$TOP/test/lib/own-libdat2.sh"

host() {
  local name
  for name in overrides_an_rpath redirects_dlopen survives_a_reset_of_either_variable \
    resolves_unversioned_lookups works_from_any_directory stubs_export_every_function \
    stubs_need_no_symbol_version loads_no_dat_library_elsewhere ignores_sanitized_programs \
    ignores_32_bit_programs ignores_musl_and_static_programs leaves_a_container_without_the_path \
    reports_real_limits_elsewhere check_reports_a_removed_environment; do
    check "${name//_/ }" "$name"
  done
}

find_staged() { find "$BUILD/test/stage" -name "$1" \( -type f -o -path '*/dapple/dat?/*' \); }

# Creates another DAT installation in ./old, whose libraries end a program that calls them.
create_old_libraries() {
  mkdir old
  echo 'void _exit(int); int dat_strerror(void) { _exit(9); } int dat_ia_openv;' >old.c
  local library
  for library in libdat2.so.2:DAT_2.0 libdat.so.1:DAT_1.2 libplugin.so:PLUGIN; do
    echo "${library#*:} { global: dat_*; };" >versions
    cc -shared -fPIC old.c -o "old/${library%:*}" -Wl,-soname,"${library%:*}",--version-script=versions
  done
  ln -s libdat2.so.2 old/libdat2.so
  echo 'int dat_strerror(int, char**, char**);
    int main(void) { char *type, *subtype; return dat_strerror(0, &type, &subtype); }' >program.c
}

overrides_an_rpath() {
  create_old_libraries
  local library flags
  for library in libdat2.so.2 libdat.so.1; do
    flags=("old/$library" "-Wl,-z,now,--disable-new-dtags,-rpath,$PWD/old")
    cc program.c "${flags[@]}" -o program
    [[ $(get_status ./program) == 9 ]]
    "${1:-$RUN}" ./program
    # Open MPI's transport is such a plugin.
    cc -shared -fPIC -Dmain=run_plugin program.c "${flags[@]}" -o plugin.so
    cc -x c -o plugin-host - <<<'#include <dlfcn.h>
      int main(void) { return ((int (*)(void))dlsym(dlopen("./plugin.so", RTLD_NOW), "run_plugin"))(); }'
    [[ $(get_status ./plugin-host) == 9 ]]
    "${1:-$RUN}" ./plugin-host
  done
}

redirects_dlopen() {
  create_old_libraries
  build_loader -Wl,--enable-new-dtags,-rpath,"$PWD/old"
  expect_output /dapple/ "$RUN" ./loader libdat2.so.2
  expect_output /dapple/ "$RUN" ./loader libdat.so.1
  # Other libraries are still found by the caller's own RUNPATH.
  expect_output /old/libplugin "$RUN" ./loader libplugin.so
  [[ $(uname -m) != ppc* ]] || skip_check "POWER has no redirection of other names"
  expect_output /dapple/dat2/ "$RUN" ./loader libdat2.so
  expect_output /dapple/dat2/ "$RUN" ./loader "$PWD/old/libdat2.so.2"
  expect_output /dapple/dat1/ "$RUN" ./loader old/libdat.so.1
}

survives_a_reset_of_either_variable() {
  create_old_libraries
  cc program.c old/libdat.so.1 -o program -Wl,--enable-new-dtags,-rpath,"$PWD/old"
  "$RUN" env LD_LIBRARY_PATH="$PWD/old" ./program
  "$RUN" env LD_PRELOAD= ./program
}

# The two versions number this subtype differently.
resolves_unversioned_lookups() {
  create_old_libraries
  cat >lookup.c <<'C'
#include <dlfcn.h>
#include <stdio.h>
int main(int argc, char** argv) {
  if (argc > 1 && !dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL)) return 2;
  const char *type, *subtype;
  int (*get_names)(int, const char**, const char**) = dlsym(RTLD_NEXT, "dat_strerror");
  return get_names(26, &type, &subtype) || puts(subtype) < 0;
}
C
  local library
  local -A expected=([libdat2.so.2]=DAT_INVALID_HANDLE_CSP [libdat.so.1]=DAT_INVALID_HANDLE1)
  cc -D_GNU_SOURCE lookup.c -o unlinked
  for library in "${!expected[@]}"; do
    cc -D_GNU_SOURCE lookup.c -o linked -Wl,--no-as-needed "old/$library"
    [[ $("$RUN" ./linked) == "${expected[$library]}" ]]
    [[ $("$RUN" ./unlinked "$library") == "${expected[$library]}" ]]
  done
}

works_from_any_directory() {
  local directory="it's a (new) café"
  cp -a "$BUILD/test/stage" "$directory"
  overrides_an_rpath "./$directory/dapple-run" 2>output
  assert_line_count 0 output
  mv "$directory" a:b
  expect_error "cannot take the ':'" a:b/dapple-run true
  mv a:b partial
  find partial -name libdat2.so.2 -delete
  expect_error 'libdat2.so.2 is missing' partial/dapple-run true
}

list_dat_exports() { nm -D --defined-only "$(find_staged "$1")" | grep -o 'dats\?_.*' | sort; }
stubs_export_every_function() {
  diff <(list_dat_exports libdat.so.1) <(list_dat_exports libdapple-preload-dat1.so)
  diff <(list_dat_exports libdat2.so.2) <(list_dat_exports libdapple-preload-dat2.so)
}

# A stub may be loaded in a container with an older glibc than that of the build.
stubs_need_no_symbol_version() {
  find_staged 'libdapple-preload-dat?.so' | xargs -d '\n' objdump -p >headers
  assert_matches 'NEEDED +libdl' headers
  ! grep -E 'NEEDED|GLIBC_|GCC_' headers | grep -v 'libdl\|GLIBC_2.2.5\|GLIBC_2.17'
}

loads_no_dat_library_elsewhere() {
  "$RUN" cat /proc/self/maps >maps
  assert_matches libdapple-preload maps
  ! grep -E 'libdat|libdapple\.so|libgcc|libstdc' maps
}

# assert_unaffected COMMAND...: it has the same output and status with and without dapple-run.
assert_unaffected() {
  { "$@" && echo 0 || echo $?; } >expected 2>&1
  { "$RUN" "$@" && echo 0 || echo $?; } >actual 2>&1
  diff expected actual
}

write_plain_program() { echo 'int puts(const char*); int main(void) { puts("ran"); return 7; }' >plain.c; }

ignores_sanitized_programs() {
  write_plain_program
  local flags
  for flags in -fsanitize=address '-fsanitize=address -static-libasan'; do
    # shellcheck disable=SC2086
    cc $flags plain.c -o plain
    ASAN_OPTIONS=detect_leaks=0 assert_unaffected ./plain
    assert_matches '^ran$' actual
  done
}

ignores_32_bit_programs() {
  [[ -f /lib32/libc.so.6 ]] || skip_check "this host has no 32-bit glibc"
  cc -m32 -w -nostdlib -no-pie -x c - -x none /lib32/libc.so.6 -o helper \
    -Wl,-dynamic-linker,/lib/ld-linux.so.2 <<<'void exit(int); void _start(void) { exit(7); }'
  [[ $(get_status ./helper) == 7 ]] || skip_check "this kernel runs no 32-bit program"
  assert_unaffected ./helper
}

ignores_musl_and_static_programs() {
  write_plain_program
  musl-gcc plain.c -o with-musl
  cc -static plain.c -o static
  assert_unaffected ./with-musl
  assert_unaffected ./static
  assert_matches '^7$' actual
}

# The mount hides the installation from the shell, as a container's root would.
leaves_a_container_without_the_path() {
  unshare -rm true || skip_check "this user may not create a mount namespace"
  # shellcheck disable=SC2016
  local script='mount -t tmpfs none "$0" && /bin/echo ran && env printenv LD_PRELOAD'
  assert_unaffected unshare -rm sh -c "$script" "$BUILD/test/stage"
  assert_matches '^ran$' actual
  LD_PRELOAD=libm.so.6 assert_unaffected unshare -rm bash -c "$script" "$BUILD/test/stage"
  assert_matches '^libm.so.6$' actual
}

reports_real_limits_elsewhere() {
  ulimit -l 64
  assert_unaffected bash -c 'ulimit -a; ulimit -Hl'
  assert_matches '^64$' actual
}

# The loader removes both variables in a set-group-ID program.
check_reports_a_removed_environment() {
  local finding='.findings[] | select(.subject == "environment")'
  local check=("$INFO" --check --registry /dev/null)
  assert_json "$finding | .status == \"ok\"" "$RUN" "${check[@]}"
  assert_json "$finding | .status == \"warning\"" "$RUN" env -u LD_PRELOAD "${check[@]}"
  assert_json "$finding | .status == \"error\" and (.message | contains(\"LD_PRELOAD\"))" \
    "$RUN" env -u LD_PRELOAD -u LD_LIBRARY_PATH "${check[@]}"
  assert_json "$finding | .status == \"error\"" "$RUN" timeout 20 env -i "${check[@]}"
  assert_json "[$finding] == []" "${check[@]}"
}
