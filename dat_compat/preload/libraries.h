// Locates and loads the DAT libraries that the preloaded stubs stand for.
//
// dapple-run preloads two stubs into every process of a job. Their sonames are libdat.so.1 and
// libdat2.so.2, so the loader never searches an RPATH for those libraries. The stubs use only old,
// unversioned glibc symbols, so that they load into any 64-bit glibc process.
#pragma once

#include <link.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)

enum DatVersion { dat1, dat2 };

/// The path by which the loader opened this stub. Async-signal-safe.
const char* get_stub_path(void);

/// The length of the part of that path before "/preload/". Async-signal-safe.
size_t get_installation_length(void);

/// The path of Dapple's libdat.so.1 or libdat2.so.2, in static storage.
const char* get_library_path(enum DatVersion version);

/// Whether a loaded object is linked with this DAT library, or is that library.
bool is_dat_version_used(enum DatVersion version);

/// Returns the library's function. On failure it prints the cause, and returns a function that
/// fails with DAT_PROVIDER_NOT_FOUND.
void* load_dat_function(enum DatVersion version, const char* name);

#pragma GCC visibility pop
