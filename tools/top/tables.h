// An analysis as tables: for people, on a screen or as plain lines, and for programs.
#pragma once

#include "tools/top/analysis.h"

namespace dapple::top {

/// Each returns aligned lines, of which the first has the headings.
std::vector<std::string> format_process_table(const Analysis& analysis);
std::vector<std::string> format_peer_table(const ProcessView& process);

/// Starts every line with the host's name, so that the output of many hosts can be mixed.
void print_plain(const Analysis& analysis);
void print_as_json(const Analysis& analysis);

}  // namespace dapple::top
