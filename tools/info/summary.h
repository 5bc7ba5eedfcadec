// --summary: what a job did, from the files in its stats_dir.
#pragma once

#include <string>

#include "tools/info/report.h"

namespace dapple::info {

struct SummaryRequest {
  std::string directory;
  std::string job_id;     ///< Empty for the latest job in the directory.
  std::string plot_path;  ///< Empty for no plot.
  bool is_full = false;   ///< List every rank and finding, in place of what fits on one screen.
};

/// Names each skipped file on stderr. Throws if the directory has no file of the job.
Findings summarize_job(const SummaryRequest& request);

}  // namespace dapple::info
