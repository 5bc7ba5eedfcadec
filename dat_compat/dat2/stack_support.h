// What Dapple's libdat2 does differently inside an MPI rank.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dat_compat/registry/adapters.h"

#pragma GCC visibility push(hidden)

namespace dapple::dat2 {

/// The names for dat_registry_list_providers. A stack opens only an adapter that is listed.
std::vector<std::string> list_adapters(const Adapters& adapters);

/// Adds the options that this process's MPI stack needs, unless `instance_data` sets them.
std::string add_stack_defaults(std::string_view instance_data);

/// Wraps functions of `table` so that a failed connect ends the job. Open MPI treats no DAT event
/// or return code as fatal, so there the event goes to the error handler of MPI_COMM_WORLD.
void adapt_function_table(DAT_PROVIDER& table);

// Open MPI uses TCP, without the job key, if its udapl BTL does not start. These three calls track
// that start, and make MPI_Init fail if it did not succeed. They do nothing in other programs.
void on_adapters_listed();
void on_open_finished(bool succeeded);
void on_abrupt_close();

}  // namespace dapple::dat2

#pragma GCC visibility pop
