AC_PREREQ([2.69])
AC_INIT([Dapple], [1.2.0], [], [dapple])
AC_CONFIG_SRCDIR([etc/dat.conf])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-pax -Wall -Wno-portability])
AM_SILENT_RULES([yes])

dnl -g1 keeps line numbers for backtraces, and compiles a fifth faster than -g.
AC_ARG_VAR([COLD_CXXFLAGS],
  [follows CXXFLAGS for code outside the data paths (-Og, unless CXXFLAGS is set)])
AS_IF([test -z "${CXXFLAGS+set}"], [CXXFLAGS="-O2 -g1" COLD_CXXFLAGS=${COLD_CXXFLAGS--Og}])
AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
AC_LANG([C++])
LT_INIT([disable-static])

dnl The host program may carry an older libstdc++, so the compiler's is linked in and hidden.
dnl Libtool would defeat -static-libstdc++ with an -lstdc++ of its own. Its libgcc_s may be old
dnl too, so only the unwinder comes from there, and libgcc.a has the arithmetic of std::format.
postdeps_CXX=$(echo " $postdeps_CXX " | sed 's/ -lstdc++ / -l:libstdc++.a -l:libgcc.a /g')

CC="$CC -std=gnu23"
CXX="$CXX -std=c++23"

dnl DAPPLE_REQUIRE(DESCRIPTION, HEADER, CONDITION, [REMEDY]): checks a minimum version.
AC_DEFUN([DAPPLE_REQUIRE], [
  AC_MSG_CHECKING([for $1])
  AC_PREPROC_IFELSE([AC_LANG_SOURCE([[
#include <$2>
#if !($3)
#error too old
#endif]])], [AC_MSG_RESULT([yes])],
    [AC_MSG_RESULT([no])
     AC_MSG_ERROR([Dapple needs $1; m4_default([$4], [see docs/install.md])])])])
DAPPLE_REQUIRE([C++23 with the library of GCC 16 or later], [version], [_GLIBCXX_RELEASE >= 16],
  [scripts/install-gcc installs GCC 16 from conda-forge (see docs/install.md)])
DAPPLE_REQUIRE([glibc 2.17 or later], [features.h], [__GLIBC_PREREQ(2, 17)])
DAPPLE_REQUIRE([the headers of Linux 3.10 or later], [linux/version.h],
  [LINUX_VERSION_CODE >= KERNEL_VERSION(3, 10, 0)])
DAPPLE_REQUIRE([a 64-bit little-endian processor], [endian.h],
  [__SIZEOF_POINTER__ == 8 && __BYTE_ORDER == __LITTLE_ENDIAN])
DAPPLE_REQUIRE([Boost 1.74 or later], [boost/version.hpp], [BOOST_VERSION >= 107400],
  [run scripts/install-deps])
DAPPLE_REQUIRE([libsodium 1.0.12 or later], [sodium.h], [crypto_shorthash_siphashx24_BYTES == 16],
  [run scripts/install-deps])

dnl Before glibc 2.34 these are libraries of their own, and libtool drops -pthread when it links one.
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([dlopen], [dl])
AC_SEARCH_LIBS([shm_open], [rt])

m4_foreach_w([header], [dat2/udat.h infiniband/verbs.h nlohmann/json_fwd.hpp curses.h],
  [AC_CHECK_HEADER(header, [], [AC_MSG_ERROR([header is missing; run scripts/install-deps])])
])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
WARNINGS="-Wall -Wextra"
AS_IF([test "x$enable_werror" = xyes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AC_ARG_ENABLE([invariants],
  [AS_HELP_STRING([--enable-invariants], [for tests: check invariants, and abort on a broken one])])
AS_IF([test "x$enable_invariants" = xyes], [INVARIANTS=-DDAPPLE_INVARIANTS])
AC_SUBST([INVARIANTS])

AC_CONFIG_FILES([Makefile dapple.pc])
AC_OUTPUT
