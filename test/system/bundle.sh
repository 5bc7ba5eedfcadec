# shellcheck shell=bash
# The bundle's part of scripts/check-packages. It takes the tarball that BUNDLE names.
export targets='' BUNDLE
# shellcheck source=test/lib/own-libdat2.sh
source "$TOP/test/lib/own-libdat2.sh"

host() {
  local glibc name
  for glibc in 2.17 2.28 2.34; do
    TIMEOUT=600 check "fetch glibc $glibc" fetch_glibc "$glibc"
    check "glibc $glibc and a shell alone" in_netns 65536 unshare --mount "$CALL" check_in_minimal_root "$glibc"
  done
  for name in ofa-v2-ib0 ofa-v2-mlx5_1-1u anything; do
    check "Debian's tools open $name" in_netns 1500 without_system_dat check_ofa_tools_open "$name"
  done
  check "the example builds with the bundle's headers" in_netns 1500 check_example_builds
  TIMEOUT=300 check "dapple-run's suites pass as an ordinary user" run_launcher_suites
  check "a waiting thread can be cancelled" in_netns 1500 check_cancellation
}

guest() {
  local mode
  for mode in rc rud; do check "dtest on $mode" check_on_soft_roce "$mode"; done
}

# Unpacks it, moves it, and sets the caller's `bundle`.
unpack_bundle() {
  tar -xf "$BUNDLE"
  mv dapple-* "moved here"
  bundle="$PWD/moved here"
}

fetch_glibc() {
  [[ -d $BUILD/glibc-$1 ]] ||
    micromamba create --quiet --yes --prefix "$BUILD/glibc-$1" --channel conda-forge "sysroot_linux-64=$1"
}

# The root has no /proc, /sys or /etc. Its shell is BusyBox, which is static and also unpacks.
check_in_minimal_root() {
  local glibc=$BUILD/glibc-$1/x86_64-conda-linux-gnu/sysroot/lib64 library
  mkdir -p root/{bin,lib64,home,dev/shm}
  for library in ld-linux-x86-64.so.2 lib{c,m}.so.6 libdl.so.2 libpthread.so.0 librt.so.1; do
    cp -L "$glibc/$library" root/lib64
  done
  cp /bin/busybox root/bin/sh
  ln -s sh root/bin/tar
  ln -s sh root/bin/sleep
  cp "$BUNDLE" root/bundle.tar.gz
  mknod -m 666 root/dev/null c 1 3
  chmod 755 root
  chmod 1777 root/home root/dev/shm
  cat >root/session <<'SESSION'
set -e
cd /home && tar xzf /bundle.tar.gz && cd dapple-*
bin/dapple-run bin/dapple-info --check
for shm in on off; do
  bin/dapple-run shm=$shm share/doc/dapple/hello dapple
  bin/dapple-run shm=$shm bin/dapple-dtest -s -b 65536 -B 20 &
  sleep 1
  bin/dapple-run shm=$shm bin/dapple-dtest -h 127.0.0.1 -b 65536 -B 20
  wait $!
  bin/dapple-run shm=$shm bin/dapple-perf -t latency,bandwidth -o send,write -n 20 --check
done
SESSION
  env -i PATH=/bin "$(type -P chroot)" --userspec=4243:4243 root /bin/sh /session 2>&1 | tee output
  [[ $(grep -c '^Hello through DAT' output) == 2 && $(grep -c 'Test Complete. PASSED' output) == 4 ]]
  ! grep -iE '^dapple\[|ld\.so' output
}

# Debian's tools take the name from the harness, which always says "dapple".
check_ofa_tools_open() {
  local bundle
  unpack_bundle
  cat >as-name <<'WRAPPER'
#!/bin/bash
for word; do shift && set -- "$@" "$([[ $word == dapple ]] && echo "$NAME" || echo "$word")"; done
exec "$RUN" "$@"
WRAPPER
  chmod +x as-name
  export NAME=$1 RUN=$bundle/bin/dapple-run SERVER_WRAPPER=./as-name CLIENT_WRAPPER=./as-name
  run_ofa_dtest -b 65536 -B 20
  run_ofa_dtestcm -c 20 -b 10
  run_ofa_dtestx
  run_ofa_dapltest 'Stats|successfully' -T T -i 200 -V client SR 4096 1 server SR 4096 1
}

check_example_builds() {
  tar -xf "$BUNDLE"
  local flags
  read -ra flags < <(PKG_CONFIG_PATH=$(echo dapple-*/lib/pkgconfig) pkg-config --cflags --libs dapple)
  cc -MD dapple-*/share/doc/dapple/hello.c -o hello "${flags[@]}"
  assert_matches 'dapple-.*/include/dat2/udat.h' hello.d
  expect_output '^Hello through DAT$' dapple-*/bin/dapple-run ./hello dapple
}

# Lays the bundle out as a build directory, beside a copy of the tests that any user can read.
run_launcher_suites() {
  local program name user=()
  mkdir -p source build/{.libs,tools,test/{stage,mpi,system}}
  cp -a "$TOP"/{dat_compat,docs,scripts,test} source
  tar -xf "$BUNDLE" -C build/test/stage --strip-components=1
  ln -s bin/dapple-run build/test/stage
  ln -s ../test/stage/bin/dapple-info build/tools
  ln -s ../test/stage/lib/libdapple.so.2 build/.libs
  for program in mpi/ending_rank system/open-entries mpi/models/{intel,open,platform}_mpi; do
    name=${program/models\//}
    [[ $name == "$program" ]] || name+=-model
    cc -std=gnu23 -D_GNU_SOURCE -DDAT_EXTENSIONS -Isource -rdynamic "source/test/$program.c" \
      -o "build/test/${name//_/-}" -Wl,--as-needed -ldat2
  done
  c++ -std=c++23 -Isource source/test/mpi/print_stacks.cpp -o build/test/mpi/print-stacks
  if ((EUID == 0)); then
    chown -R 4243:4243 .
    user=(setpriv --reuid=4243 --regid=4243 --clear-groups)
  fi
  "${user[@]}" env -i PATH="$PATH" HOME="$PWD" BUILD="$PWD/build" \
    source/scripts/test --no-build --host preload run stacks admission
}

# MVAPICH2 does this as it finalises, and it depends on how the unwinder was linked.
check_cancellation() {
  local bundle
  unpack_bundle
  cc -x c -o cancel - -ldat2 -pthread <<'C'
#include <dat2/udat.h>
#include <pthread.h>
#include <unistd.h>
static void* wait_on(void* evd) {
  DAT_EVENT event;
  DAT_COUNT more;
  dat_evd_wait(evd, DAT_TIMEOUT_INFINITE, 1, &event, &more);
  return NULL;
}
int main(void) {
  DAT_EVD_HANDLE evd = NULL;
  DAT_IA_HANDLE ia;
  pthread_t waiter;
  void* result = NULL;
  if (dat_ia_open("dapple", 8, &evd, &ia) || pthread_create(&waiter, NULL, wait_on, evd)) return 1;
  usleep(200000);
  pthread_cancel(waiter);
  pthread_join(waiter, &result);
  return result != PTHREAD_CANCELED || dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG);
}
C
  "$bundle/bin/dapple-run" ./cancel
}

check_on_soft_roce() {
  local bundle
  unpack_bundle
  "$bundle/bin/dapple-run" link=verbs shm=off "mode=$1" "$CALL" run_ofa_dtest -b 9001 -B 20
}
