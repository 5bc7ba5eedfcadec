// Times an exchange of 1 MB around a ring of ranks, during work that calls MPI_Testall now and
// then. It prints the microseconds for each round. MPI-2 stacks have no non-blocking collectives,
// which the usual benchmarks of overlap need.
#include <mpi.h>
#include <stdio.h>

enum { message_size = 1000000, warm_up = 20, rounds = 200, tests_per_round = 10 };

static char outgoing[message_size], incoming[message_size];

// The work is fixed, not the time, so any other use of the core lengthens a round.
static void compute(void) {
  static volatile double sum;
  for (int i = 0; i < 25000; ++i) sum = sum + 1;
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int i = 0; i < message_size; ++i) outgoing[i] = 2;
  double start = 0;
  for (int round = -warm_up; round < rounds; ++round) {
    if (round == 0) start = MPI_Wtime();
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int done = 0;
    outgoing[round + warm_up] = 1;
    MPI_Irecv(incoming, message_size, MPI_BYTE, (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD,
              &requests[0]);
    MPI_Isend(outgoing, message_size, MPI_BYTE, (rank + 1) % ranks, 0, MPI_COMM_WORLD,
              &requests[1]);
    for (int test = 0; test < tests_per_round; ++test) {
      compute();
      MPI_Testall(2, requests, &done, statuses);
    }
    MPI_Waitall(2, requests, statuses);
    if (incoming[round + warm_up] != 1) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (rank == 0) printf("%.0f\n", (MPI_Wtime() - start) / rounds * 1e6);
  MPI_Finalize();
  return 0;
}
