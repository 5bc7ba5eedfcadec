// Results as a table or as JSON.
#pragma once

#include <span>
#include <string>

#include "tools/perf/benchmark_config.h"

namespace dapple::perf {

void print_table_heading();
void print_table_row(const Result& result);
void print_json(const std::string& provider, std::span<const Result> results);

}  // namespace dapple::perf
