// An MPI program. Each rank exchanges checked messages with every other, and rank 0 prints its
// resident memory. Waits sleep, so that many ranks can share a few cores.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// More than the credits of one connection, so that flow control is exercised.
enum { message_count = 20 };

static void print_resident_memory(int rank_count) {
  FILE* status = fopen("/proc/self/status", "r");
  if (status == NULL) return;
  char line[256];
  while (fgets(line, sizeof line, status) != NULL) {
    if (strncmp(line, "VmRSS:", 6) == 0) printf("%d ranks: %s", rank_count, line);
  }
  fclose(status);
}

int main(int argc, char** argv) {
  int rank = 0;
  int rank_count = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  const int total_count = rank_count * message_count;
  int* values = calloc(total_count, sizeof *values);
  MPI_Request* requests = calloc(total_count, 2 * sizeof *requests);
  for (int i = 0; i < total_count; ++i) {
    MPI_Irecv(&values[i], 1, MPI_INT, i % rank_count, 0, MPI_COMM_WORLD, &requests[i]);
  }
  for (int i = 0; i < total_count; ++i) {
    MPI_Isend(&rank, 1, MPI_INT, i % rank_count, 0, MPI_COMM_WORLD, &requests[total_count + i]);
  }
  // MVAPICH2 handles about one message in each call.
  for (int i = 0, poll_count = 0; i < 2 * total_count;) {
    int is_complete = 0;
    MPI_Test(&requests[i], &is_complete, MPI_STATUS_IGNORE);
    i += is_complete;
    if (!is_complete && ++poll_count % 500 == 0) usleep(100000);
  }
  for (int i = 0; i < total_count; ++i) {
    if (values[i] != i % rank_count) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (rank == 0) print_resident_memory(rank_count);
  fflush(stdout);
  free(requests);
  free(values);
  return MPI_Finalize();
}
