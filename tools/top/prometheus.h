#pragma once

#include "tools/top/analysis.h"

namespace dapple::top {

/// Prints the Prometheus text format, without timestamps, as node_exporter's textfile collector
/// requires.
void print_prometheus(const Analysis& analysis);

}  // namespace dapple::top
