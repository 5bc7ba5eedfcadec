// Detects anomalies in a job: ranks that did not finish, stragglers, lossy links and fallbacks.
#pragma once

#include "tools/info/job_model.h"

namespace dapple::info {

struct JobFinding {
  std::string kind;
  std::string subject;  ///< The process, link or data path.
  std::string text;     ///< A sentence that names the subject.
};

/// Findings of one kind are adjacent, and the most severe of them comes first.
std::vector<JobFinding> analyze_job(const JobModel& job, const std::vector<IaStats>& files);

}  // namespace dapple::info
