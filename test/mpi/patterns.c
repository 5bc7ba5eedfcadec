// patterns MILLISECONDS OFFSET SIZE...: times ping-pong, streaming and exchange between two ranks,
// for about MILLISECONDS at each size. The send buffer starts OFFSET bytes into a block from
// malloc, and the receive buffer three times as far. Each line of output is "PATTERN SIZE
// MICROSECONDS", for one message in one direction.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { window_size = 16, warm_up_count = 4 };

struct Transfer {
  char* source;
  char* target;
  int size;
  int rank;
};

// Each pattern runs once, and returns how many messages that counts for.

static int run_ping_pong(const struct Transfer* transfer) {
  for (int sender = 0; sender < 2; ++sender) {
    if (sender == transfer->rank) {
      MPI_Send(transfer->source, transfer->size, MPI_BYTE, 1 - sender, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(transfer->target, transfer->size, MPI_BYTE, sender, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
    }
  }
  return 2;
}

static int run_stream(const struct Transfer* transfer) {
  MPI_Request requests[window_size];
  MPI_Status statuses[window_size];
  for (int index = 0; index < window_size; ++index) {
    if (transfer->rank == 0) {
      MPI_Isend(transfer->source, transfer->size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[index]);
    } else {
      MPI_Irecv(transfer->target, transfer->size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[index]);
    }
  }
  MPI_Waitall(window_size, requests, statuses);
  if (transfer->rank == 0) {
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  } else {
    MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
  }
  return window_size;
}

static int run_exchange(const struct Transfer* transfer) {
  const int peer = 1 - transfer->rank;
  MPI_Sendrecv(transfer->source, transfer->size, MPI_BYTE, peer, 0, transfer->target,
               transfer->size, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return 1;
}

// Returns the seconds for each message, as rank 0 has measured them.
static double time_runs(int (*run)(const struct Transfer*), const struct Transfer* transfer,
                        long run_count) {
  long message_count = 0;
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (long index = 0; index < run_count; ++index) message_count += run(transfer);
  double seconds = (MPI_Wtime() - start) / (double)message_count;
  MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
  return seconds;
}

static void measure(const char* name, int (*run)(const struct Transfer*),
                    const struct Transfer* transfer, double duration) {
  memset(transfer->target, 0, transfer->size);
  const int messages_per_run = run(transfer);
  const double estimate = time_runs(run, transfer, warm_up_count) * messages_per_run;
  const double seconds = time_runs(run, transfer, 1 + (long)(duration / estimate));
  if (transfer->rank == 0) {
    printf("%s %d %.3f\n", name, transfer->size, seconds * 1e6);
  } else if (memcmp(transfer->target, transfer->source, transfer->size) != 0) {
    fprintf(stderr, "%s of %d bytes has delivered wrong data\n", name, transfer->size);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

int main(int argc, char** argv) {
  struct Transfer transfer;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &transfer.rank);
  for (int argument = 3; argument < argc; ++argument) {
    const double duration = strtod(argv[1], NULL) / 1e3;
    const size_t offset = strtoul(argv[2], NULL, 10);
    transfer.size = (int)strtol(argv[argument], NULL, 10);
    char* source_block = malloc(transfer.size + offset);
    char* target_block = malloc(transfer.size + 3 * offset);
    if (source_block == NULL || target_block == NULL) abort();
    transfer.source = source_block + offset;
    transfer.target = target_block + 3 * offset;
    for (int index = 0; index < transfer.size; ++index)
      transfer.source[index] = (char)(index % 251);
    measure("ping-pong", run_ping_pong, &transfer, duration);
    measure("stream", run_stream, &transfer, duration);
    measure("exchange", run_exchange, &transfer, duration);
    free(source_block);
    free(target_block);
  }
  MPI_Finalize();
  return 0;
}
