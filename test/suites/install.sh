# shellcheck shell=bash
# make install and uninstall, the example program and the demo. scripts/check-packages does the rest.
export packages="pkgconf dapl2-utils"
export targets=all

host() {
  check "the example builds and runs on an installed copy" in_netns 65536 check_installed_example
  check "uninstall leaves no file" check_uninstall
  check "the packages and the changelog have the project's version" check_versions
  TIMEOUT=120 check "scripts/demo" in_netns 65536 expect_output 'The demo passed' "$TOP/scripts/demo"
}

make_staged() { make -s -C "$BUILD" DESTDIR="$PWD/stage" "$1" >/dev/null; }

check_installed_example() {
  make_staged install
  local flags
  PKG_CONFIG_PATH=$(dirname "$(find "$PWD/stage" -name dapple.pc)")
  export PKG_CONFIG_PATH PKG_CONFIG_SYSROOT_DIR=$PWD/stage DAT_OVERRIDE=$PWD/dat.conf
  read -ra flags < <(pkg-config --cflags --libs dapple)
  cc -Wall -Wextra -Werror -include dapple/dapple.h "$(find stage -name hello.c)" -o hello \
    "${flags[@]}"
  "$(find stage -name dapple-register)" --library "$(pkg-config --variable=provider dapple)"
  expect_output '^Hello through DAT$' ./hello dapple-lo
  expect_output '^Hello through DAT$' ./hello dapple
}

check_uninstall() {
  make_staged install
  [[ $(find stage -name libdapple.so.2) ]]
  make_staged uninstall
  ! find stage ! -type d | grep .
}

check_versions() {
  local version
  read -r _ version < <("$TOP/scripts/version")
  grep -Fx "Version: $version" "$TOP/dapple.spec"
  head -n 1 "$TOP/debian/changelog" | grep -F "dapple ($version)"
  grep -m 1 '^## ' "$TOP/CHANGELOG.md" | grep -Fx "## $version"
}
