#pragma once

#include <string>
#include <string_view>
#include <vector>

/// Dapple's standard entries in the text of a dat.conf. A line is standard while it matches what
/// dapple-register writes, whatever its spacing and library directory. Any other line is the
/// user's.
namespace dapple::registration {

std::string remove_standard_entries(std::string_view registry);

/// The standard entries whose names `registry` leaves free, as lines.
std::string format_missing_entries(std::string_view registry, const std::string& library);

/// The names of the entries that load Dapple.
std::vector<std::string> get_dapple_entry_names(std::string_view registry);

}  // namespace dapple::registration
