# shellcheck shell=bash
# What the suites for dapple-run and Dapple's own libdat2 share. Their target is test/stage/dapple-run.

# shellcheck source=test/lib/setups.sh
source "$TOP/test/lib/setups.sh"
export RUN=$BUILD/test/stage/dapple-run

# on_own_libdat2 COMMAND...: runs a command or function under dapple-run.
on_own_libdat2() { "$RUN" "$CALL" "$@"; }

# build_loader [FLAG...]: makes ./loader.
build_loader() { cc -D_GNU_SOURCE "$TOP/test/system/loader.c" -o loader "$@"; }

# without_system_dat COMMAND...: with empty files in place of libdat2, libibverbs and dat.conf.
without_system_dat() { unshare --mount "$CALL" hide_system_dat "$@"; }

hide_system_dat() {
  local library
  for library in libdat2.so.2 libibverbs.so.1; do
    mount --bind /dev/null "$(realpath "$(cc -print-file-name="$library")")"
  done
  mount --bind /dev/null /etc/dat.conf
  unset DAT_OVERRIDE
  "$@"
}

# get_status COMMAND...: prints its exit status.
get_status() { "$@" >&2 && echo 0 || echo $?; }
