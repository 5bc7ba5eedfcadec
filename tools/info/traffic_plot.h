#pragma once

#include <string>

#include "tools/info/job_model.h"

namespace dapple::info {

/// Returns an SVG heat map of the bytes from each rank (row) to each rank (column). In a job of
/// more than 128 ranks, a cell sums a block of consecutive ranks.
std::string draw_traffic_matrix(const JobModel& job);

}  // namespace dapple::info
