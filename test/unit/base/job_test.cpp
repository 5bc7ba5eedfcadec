#include "base/job.h"

#include <gtest/gtest.h>

#include <map>

namespace dapple {
namespace {

JobIdentity read_job_from(std::map<std::string, std::string> variables) {
  return read_job_identity([&](const char* name) -> std::string_view { return variables[name]; });
}

TEST(JobIdentity, IsEmptyWithoutALauncher) {
  const JobIdentity job = read_job_from({});
  EXPECT_EQ(job.id, "");
  EXPECT_FALSE(job.rank_count);
}

TEST(JobIdentity, TakesTheIdFromSlurmAndTheSizeFromMpirun) {
  const JobIdentity job = read_job_from({{"SLURM_JOB_ID", "77"},
                                         {"SLURM_STEP_NUM_TASKS", "2"},
                                         {"OMPI_MCA_ess_base_jobid", "1234"},
                                         {"OMPI_COMM_WORLD_SIZE", "64"}});
  EXPECT_EQ(job.id, "77");
  EXPECT_EQ(job.rank_count, 64U);
}

TEST(JobIdentity, IgnoresAnInvalidSize) {
  for (const char* size : {"0", "-1", "4294967296", "four"}) {
    EXPECT_FALSE(read_job_from({{"PMI_SIZE", size}}).rank_count) << size;
  }
}

}  // namespace
}  // namespace dapple
