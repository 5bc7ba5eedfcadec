#include "base/job.h"

#include <array>
#include <utility>

#include "base/strings.h"

namespace dapple {

JobIdentity read_job_identity(const VariableLookup& get_variable) {
  static constexpr std::array id_variables{"SLURM_JOB_ID",
                                           "PBS_JOBID",
                                           "LSB_JOBID",
                                           "JOB_ID",
                                           "PMIX_NAMESPACE",
                                           "OMPI_MCA_ess_base_jobid",
                                           "OMPI_MCA_orte_ess_jobid",
                                           "MPIRUN_ID"};
  // Slurm comes last: under mpirun, its task count is that of the launcher's daemons.
  static constexpr std::array size_variables{
      "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE",
      "MPIRUN_NPROCS",        "MPI_NRANKS",          "SLURM_STEP_NUM_TASKS"};
  JobIdentity job;
  for (const char* name : id_variables) {
    if (job.id.empty()) job.id = get_variable(name);
  }
  for (const char* name : size_variables) {
    const int64_t size = parse_integer(get_variable(name)).value_or(0);
    if (!job.rank_count && size > 0 && std::in_range<uint32_t>(size)) job.rank_count = size;
  }
  return job;
}

}  // namespace dapple
