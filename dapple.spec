Name: dapple
Version: 1.2.0
Release: 1%{?dist}
Summary: A uDAPL provider for RDMA, UDP and shared memory
License: MIT
Source0: %{name}-%{version}.tar.gz

# The private DAT libraries must not satisfy dependencies on the system's.
%global __provides_exclude_from ^%{_libdir}/dapple/
# One preload stub is an empty 32-bit library, which needs nothing.
%global __requires_exclude_from ^%{_libdir}/dapple/preload/

BuildRequires: gcc-c++ >= 16, libstdc++-static, make
BuildRequires: boost-devel, dapl-devel, json-devel, rdma-core-devel
BuildRequires: libsodium-devel, libsodium-static
BuildRequires: ncurses-devel
Recommends: libibverbs

%description
Dapple runs unmodified DAT 2.0 programs over verbs where there is an RDMA device,
over UDP where there is none, and over shared memory on one host.
dapple-run starts a program on it with no set-up.

%package devel
Summary: The header and pkg-config file of Dapple
Requires: %{name}%{?_isa} = %{version}-%{release}, dapl-devel

%description devel
The header for the DAT calls that libdat2 does not export, and an example.

%prep
%setup -q

%build
%configure
%make_build

%install
%make_install
find %{buildroot} -name "*.la" -delete
rm -r %{buildroot}%{_datadir}/doc/dapple

%files
%license LICENSE
%doc README CHANGELOG.md docs/*.md docs/*.lua docs/charts
%{_bindir}/dapple-*
%{_libdir}/libdapple.so.*
%dir %{_libdir}/dapple
%{_libdir}/dapple/dat1
%{_libdir}/dapple/dat2
%{_libdir}/dapple/preload
%{_datadir}/dapple
%{_mandir}/man*/*

%files devel
%doc examples/hello.c
%{_includedir}/dapple
%{_libdir}/libdapple.so
%{_libdir}/dapple/dat1-source
%{_libdir}/pkgconfig/dapple.pc
