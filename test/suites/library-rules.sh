# shellcheck shell=bash
# The rules for a library in another program's process, as far as they are observable from outside.
export targets="libdapple.la test/system/plain-host"

host() {
  check "exports only its entry points" check_exports
  check "needs no libstdc++" assert_not_listed 'NEEDED.*libstdc\+\+' readelf -d
  check "needs no newer libgcc_s than RHEL 7's" assert_not_listed 'GCC_([5-9]|[1-9][0-9])\.' objdump -T
  check "needs no libibverbs" assert_not_listed 'NEEDED.*libibverbs' readelf -d
  check "needs no libsodium" assert_not_listed 'NEEDED.*libsodium' readelf -d
  check "stays loaded after dlclose" expect_output NODELETE readelf -d "$LIBRARY"
  check "makes no over-aligned allocation" assert_not_imported 'aligned_alloc|.*align_val_t.*'
  check "cannot exit or install a handler" assert_not_imported '_?exit|quick_exit|signal|sigaction'
  check "needs no cross-process copy, which containers deny" assert_not_imported 'process_vm_(read|write)v'
  check "cannot print on stdout" assert_not_imported 'stdout|puts|putchar|(__)?v?printf(_chk)?'
  check "has no floating-point arithmetic" check_no_floating_point
  check "a failed open prints nothing on stdout" with_entry no-such-device check_failed_open_output
  check_in_c_program shm
  check_in_c_program udp
}

guest() { check_in_c_program rc; }

check_in_c_program() {
  local rule
  for rule in leaves-nothing leaves-signals closes-on-exec survives-fork preserves-fp-environment; do
    check "$1: $rule, with libdat2 loaded privately" "$1" check_rule "$rule"
  done
}

check_rule() {
  "$BUILD/test/system/plain-host" "$1" >stdout
  [[ ! -s stdout ]] || fail "stdout has: $(<stdout)"
}

check_failed_open_output() {
  if "$BUILD/test/system/plain-host" leaves-nothing >stdout 2>stderr; then fail "it opened"; fi
  grep no-such-device stderr
  [[ ! -s stdout ]] || fail "stdout has: $(<stdout)"
}

# A floating-point instruction can trap, or set an exception flag, in the caller's environment.
# libstdc++'s own functions are exempt: it formats floating-point values only if it is given one,
# and its hash tables compute exact results at the default load factor.
check_no_floating_point() {
  objdump -d --no-show-raw-insn "$LIBRARY" | awk '
    /^[0-9a-f]+ </ { symbol = $2; is_provider = symbol ~ /dapple|<dat_|<dapl_/; count += is_provider }
    # SSE and AVX; then x87, AArch64 and POWER. Moves cannot raise an exception.
    is_provider && ($2 ~ /^v?(cvt|(add|sub|mul|div|sqrt|min|max|round|u?comi)[sp][sd]$|ldmxcsr)/ ||
                    $2 ~ /^([su]cvtf|fi?(add|sub|mul|div|sqrt|u?com|cmp|cvt|cfid|ctid|ist|ldcw))/) {
      print symbol, $2
      found = 1
    }
    END { exit found || count < 100 }'
}

check_exports() {
  nm -D --defined-only "$LIBRARY" | awk '$2 != "A" { sub(/@.*/, ""); print $3 }' | sort |
    diff - <(printf '%s\n' dapl_extensions dat_provider_fini dat_provider_init)
}

assert_not_imported() { assert_not_listed " ($1)(@|$)" nm -D --undefined-only; }

# assert_not_listed REGEX COMMAND...
assert_not_listed() {
  "${@:2}" "$LIBRARY" >listing
  ! grep -E "$1" listing
}
