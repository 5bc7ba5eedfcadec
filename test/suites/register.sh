# shellcheck shell=bash
# dapple-register.
export packages="dapl2-utils"
export targets=tools/dapple-register

host() {
  local name
  for name in writes_the_shipped_entries round_trips_any_text changes_nothing_twice \
    moves_entries_to_the_top keeps_edited_entries adds_an_entry_that_libdat_would_skip \
    keeps_mode_and_links keeps_owner quotes_the_library_path follows_dat_override \
    concurrent_runs_add_once failed_write_changes_nothing rejects_bad_input; do
    check "${name//_/ }" "$name"
  done
  check "--help" expect_output '^Usage' register --help
  check "--version" expect_output '^dapple-register \(Dapple\) [0-9]' register --version
}

register() { "$BUILD/tools/dapple-register" "$@"; }
add_entries() { register --library libdapple.so.2 "$@"; }
print_shipped_entries() { grep -v '^#' "$TOP/etc/dat.conf"; }
print_foreign_entry() { echo 'ofa u2.0 nonthreadsafe default libdaploucm.so.2 dapl.2.0 "mlx4_0 1" ""'; }

writes_the_shipped_entries() {
  add_entries dat.conf
  print_shipped_entries | cmp - dat.conf
  [[ $(stat -c %a dat.conf) == 644 ]]
}

round_trips_any_text() {
  local text
  for text in '' '\n\n' '# no final newline' '# caf\xe9\r\n\r\n' '\xef\xbb\xbf# mark\n' \
    'open "quote\n' 'dapple u2.0 nonthreadsafe default a b c d\rnext line\r' \
    "$(print_foreign_entry)\n" "#$(print_shipped_entries | head -n 1)\n"; do
    printf %b "$text" | tee original >dat.conf
    add_entries dat.conf
    print_shipped_entries | cat - original | cmp - dat.conf
    register --remove dat.conf
    cmp original dat.conf
  done
}

changes_nothing_twice() {
  register --remove dat.conf
  [[ ! -e dat.conf ]]
  add_entries dat.conf
  ln dat.conf first
  expect_output 'nothing to change' add_entries dat.conf
  [[ dat.conf -ef first ]]
}

moves_entries_to_the_top() {
  { print_foreign_entry && print_shipped_entries | sed 's| libdapple|\t/old/libdapple|; s/$/\r/'; } >dat.conf
  add_entries dat.conf
  { print_shipped_entries && print_foreign_entry; } | cmp - dat.conf
}

keeps_edited_entries() {
  print_registry_line dapple "eth7 0" libdapple.so.2 | tee original >dat.conf
  expect_output 'kept your own entry dapple$' add_entries dat.conf
  print_shipped_entries | grep -v '^dapple ' | cat - original | cmp - dat.conf
  register --remove dat.conf
  cmp original dat.conf
}

adds_an_entry_that_libdat_would_skip() {
  local change
  for change in 's/$/\r/' 's/dapple\.1\.0/dapple.1.0.0/' 's/ default / nondefault /'; do
    print_registry_line dapple "eth7 0" libdapple.so.2 | sed "$change" | tee original >dat.conf
    add_entries dat.conf
    print_shipped_entries | cat - original | cmp - dat.conf
  done
}

keeps_mode_and_links() {
  print_foreign_entry >real
  chmod 640 real
  ln -s real dat.conf
  add_entries dat.conf
  [[ -L dat.conf && $(stat -c %a real) == 640 ]]
  grep -q ^dapple real
}

keeps_owner() {
  print_foreign_entry >dat.conf
  chown 12:34 dat.conf || skip_check "only root can change a file's owner"
  add_entries dat.conf
  [[ $(stat -c %u:%g dat.conf) == 12:34 ]]
}

quotes_the_library_path() {
  register --library '/a b/"c\/libdapple.so.2' dat.conf
  grep -F 'default "/a b/\"c\\/libdapple.so.2" dapple.1.0' dat.conf
  register --remove dat.conf
  [[ ! -s dat.conf ]]
}

follows_dat_override() {
  DAT_OVERRIDE=$PWD/mine add_entries
  print_shipped_entries | cmp - mine
}

concurrent_runs_add_once() {
  print_foreign_entry >dat.conf
  for _ in {1..8}; do add_entries dat.conf & done >output
  wait
  { print_shipped_entries && print_foreign_entry; } | cmp - dat.conf
  [[ $(grep -c added output) == 1 && $(ls -A) == $'dat.conf\noutput' ]]
}

failed_write_changes_nothing() {
  print_foreign_entry >dat.conf
  expect_error 'cannot write it' eval "trap '' XFSZ; ulimit -f 0; add_entries dat.conf"
  print_foreign_entry | cmp - dat.conf
  [[ $(ls -A) == dat.conf ]]
}

rejects_bad_input() {
  mkfifo pipe
  ln -s nowhere dangling
  printf 'a\0b\0' >utf16
  truncate -s 2M huge
  expect_error 'not a regular file' add_entries pipe
  expect_error 'link to a missing file' add_entries dangling
  expect_error 'NUL bytes' add_entries utf16
  expect_error 'larger than 1 MiB' add_entries huge
  expect_error 'cannot open its directory' add_entries absent/dat.conf
  expect_error 'file cannot be empty' add_entries ''
  expect_error "unrecognised option '--bogus'" register --bogus dat.conf
  expect_error 'too many' register dat.conf second
  expect_error 'absolute path' register --library lib/libdapple.so.2 dat.conf
  expect_error 'one line' register --library $'/a\nb/libdapple.so.2' dat.conf
  [[ ! -e dat.conf ]]
}
