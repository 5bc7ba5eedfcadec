# shellcheck shell=bash
# The suite behind scripts/check-packages.
export targets='' MAKEFLAGS=${MAKEFLAGS--j$(nproc)} PACKAGE_CXXFLAGS=${PACKAGE_CXXFLAGS--O0}
# The tarball and git forms compile the same units.
export PATH=/usr/lib/ccache:$PATH CCACHE_DIR=$BUILD/ccache CCACHE_BASEDIR=${SCRATCH-} CCACHE_NOHASHDIR=1

host() {
  local form
  export TIMEOUT=1800
  check "make dist" make_tarball
  for form in $FORMS; do
    check "$form" in_netns 65536 unshare --mount "$CALL" with_overlay "check_$form"
  done
}

clone_source() {
  git clone --quiet "file://$TOP" source
  cd source || return
  autoreconf -i
}

make_tarball() {
  rm -f "$BUILD"/dapple-*.tar.gz
  clone_source
  ./configure --quiet
  make -s dist
  cp dapple-*.tar.gz "$BUILD"
}

unpack_tarball() {
  tar -xf "$BUILD"/dapple-*.tar.gz
  cd dapple-*/ || return
}

# with_overlay COMMAND...: changes to the system's directories are discarded after the check.
with_overlay() {
  local directory layer
  mkdir layers
  mount -t tmpfs layers layers
  for directory in /usr /etc /var/lib /var/cache /var/log; do
    layer=$PWD/layers$directory
    mkdir -p "$layer"/{upper,work}
    mount -t overlay -o "lowerdir=$directory,upperdir=$layer/upper,workdir=$layer/work" dapple "$directory"
  done
  "$@"
}

check_distcheck() {
  unpack_tarball
  ./configure --quiet
  make -s distcheck DISTCHECK_CONFIGURE_FLAGS="--quiet CXXFLAGS='$PACKAGE_CXXFLAGS'"
}

check_tarball() {
  unpack_tarball
  install_under /usr/local/dapple
}

check_git() {
  clone_source
  install_under /usr/local
}

install_under() {
  ./configure --quiet --prefix="$1" CXXFLAGS="$PACKAGE_CXXFLAGS"
  make -s install
  cd .. && rm -rf "$OLDPWD"
  check_installation "$1/bin"
}

check_deb() {
  unpack_tarball
  DEB_CXXFLAGS_APPEND=$PACKAGE_CXXFLAGS dpkg-buildpackage -b --no-sign
  cd .. && rm -rf "$OLDPWD"
  lintian --allow-root --fail-on error ./*.changes
  dpkg --install ./*dapple{2,-dev,-utils}_*.deb
  [[ $(dpkg-query -W -f '${db:Status-Status} ' libdapl2 dapl2-utils) == 'installed installed ' ]]
  check_installation /usr/bin
}

# Debian's RPM database knows none of the packages that the spec depends on.
check_rpm() {
  rpmbuild -tb --nodeps --define "_topdir $PWD/rpm" --define "optflags $PACKAGE_CXXFLAGS" \
    "$BUILD"/dapple-*.tar.gz
  rm -rf rpm/BUILD
  rpm --install --nodeps --dbpath "$PWD/database" rpm/RPMS/*/*.rpm
  check_installation /usr/bin
}

# check_installation BIN_DIRECTORY
check_installation() {
  local nobody="setpriv --reuid=65534 --regid=65534 --clear-groups"
  unset DAT_OVERRIDE
  with_wrappers "$nobody $1/dapple-run" "$nobody $1/dapple-run" run_ofa_dtest -b 65536 -B 20
  cp /etc/dat.conf before
  "$1/dapple-register"
  run_ofa_dtest -b 65536 -B 20
  with_wrappers "$nobody" "$nobody" run_ofa_dtest -b 65536 -B 20
  "$1/dapple-register" --remove
  cmp before /etc/dat.conf
}
