ACLOCAL_AMFLAGS = -I m4
AUTOMAKE_OPTIONS = serial-tests

AM_CPPFLAGS = -I$(top_srcdir) -I$(top_srcdir)/provider -D_GNU_SOURCE -DDAT_EXTENSIONS $(INVARIANTS)
ARFLAGS = cr
AM_CFLAGS = $(WARNINGS)
AM_CXXFLAGS = $(WARNINGS) -pthread

# Each part adds its own targets to these.
lib_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
bin_PROGRAMS =
check_PROGRAMS =
EXTRA_PROGRAMS =
EXTRA_LTLIBRARIES =
dist_bin_SCRIPTS =
dist_man_MANS =
pkginclude_HEADERS =
dist_doc_DATA = README CHANGELOG.md LICENSE examples/hello.c
EXTRA_DIST = dapple.spec debian docs scripts test/lib test/suites \
  .ci .clang-format .clang-tidy .shellcheckrc
CLEANFILES = $(EXTRA_PROGRAMS) $(EXTRA_LTLIBRARIES)

pkgconfigdir = $(libdir)/pkgconfig
pkgconfig_DATA = dapple.pc

include provider/build.am
include dat_compat/build.am
include dat_compat/registry/build.am
include dat_compat/dat2/build.am
include dat_compat/dat1/build.am
include dat_compat/preload/build.am
include tools/build.am
include tools/support/build.am
include tools/perf/build.am
include tools/register/build.am
include tools/run/build.am
include bench/build.am
include test/dtest/build.am
include test/unit/build.am
include test/sim/build.am
include test/networks/build.am
include test/conformance/build.am
include test/device-model/build.am
include test/fabrics/build.am
include test/system/build.am
include test/vm/build.am
include test/mpi/build.am
include test/stress/build.am

# Sources compile in generated translation units, since the standard headers cost several seconds
# in each. So names must be unique within a unit, also in anonymous namespaces.
write_unit = $(AM_V_GEN)$(MKDIR_P) $(@D) && printf '\043include "%s"\n'

# The unit of the directory NAME includes the sources that NAME_files lists.
%/directory-unit.cpp: Makefile
	$(write_unit) $($(*F)_files) | grep -F .cpp >$@

# Objects that no data path runs through, and tests that take longer to optimise than to run.
cold_objects = %-format.lo %-device-unit.lo dat_compat/registry/%.lo \
  tools/live/%.lo $(addsuffix /%.o,tools/info tools/top tools/run tools/register test/unit \
  test/conformance test/fabrics) test/device-model/%_test.o \
  test/dtest/dtestcm.o test/dtest/dtestx.o test/dtest/address_exchange.o \
  tools/perf/interface-unit.o tools/support/common-unit.o
$(cold_objects): override CXXFLAGS += $(COLD_CXXFLAGS)

# These need no privilege and no other program. scripts/test runs them and all other tests.
TESTS = test/unit/unit-tests test/sim/simulation test/networks/networks-tests
TESTS_ENVIRONMENT = GTEST_BRIEF=1

.PHONY: benchmarks
benchmarks: $(filter bench/%,$(EXTRA_PROGRAMS))

.PHONY: install-manual uninstall-manual
install-data-local: install-manual
uninstall-local: uninstall-manual
install-manual:
	$(MKDIR_P) "$(DESTDIR)$(docdir)/docs/charts"
	$(INSTALL_DATA) $(srcdir)/docs/*.md $(srcdir)/docs/*.lua "$(DESTDIR)$(docdir)/docs"
	$(INSTALL_DATA) $(srcdir)/docs/charts/* "$(DESTDIR)$(docdir)/docs/charts"
uninstall-manual:
	cd $(srcdir) && for page in docs/*.md docs/*.lua docs/charts/*; do rm -f "$(DESTDIR)$(docdir)/$$page"; done

# For clang-tidy: the generated units, and the preprocessor flags of every target, one per line.
.PHONY: list-units preprocessor-flags
list-units: $(filter %.cpp,$(CLEANFILES))
	@printf '%s\n' $^
preprocessor-flags:
	@printf '%s\n' $(DEFS) $(foreach name,$(filter %_CPPFLAGS,$(.VARIABLES)),$($(name)))
