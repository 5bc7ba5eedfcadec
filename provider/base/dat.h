// The DAT headers, in the order that they need.
#pragma once

// clang-format off
#include <netinet/in.h>
#include <dat2/udat.h>
#include <dat2/dat_registry.h>
#include <dat2/dat_ib_extensions.h>
// clang-format on
