// Verifies every byte of point-to-point, collective and one-sided MPI traffic, and the bytes on
// either side of each destination. It keeps to MPI-2, and test/mpi/run compiles it.
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpi.h>

enum { GUARD = 64, UNTOUCHED = 0xA5, BURST = 150 };

// Empty, tiny, and around the points where stacks and providers change protocol.
static const int sizes[] = {0,     1,     3,     64,     1021,   2049,    4096,   8193,
                            16385, 65535, 65537, 200003, 524288, 1048577, 4194307};

static int rank, rank_total, next, previous;
static const char* phase_name = "start";
static uint32_t phase_number;  // The same on every rank, so stale data never matches.
static long long verified_bytes;

static void begin_phase(const char* name) {
  phase_name = name;
  ++phase_number;
}

static void abort_job(void) {
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

static uint8_t get_pattern_byte(int from, int to, size_t index) {
  uint32_t mixed = (uint32_t)index + phase_number * 0x9E3779B1U + (uint32_t)from * 0x85EBCA6BU +
                   (uint32_t)to * 0xC2B2AE35U;
  mixed = (mixed ^ mixed >> 15U) * 0x2C1B3C6DU;
  return (uint8_t)((mixed ^ mixed >> 13U) * 0x297A2D39U >> 24U);
}

static void fill_pattern(uint8_t* data, size_t size, int from, int to) {
  for (size_t i = 0; i < size; ++i) data[i] = get_pattern_byte(from, to, i);
}

static void expect_equal(const char* label, size_t index, size_t size, long actual, long expected) {
  if (actual == expected) return;
  fprintf(stderr, "mpi-check: rank %d, %s: %s %zu of %zu is %ld, not %ld\n", rank, phase_name,
          label, index, size, actual, expected);
  abort_job();
}

static void verify_pattern(const uint8_t* data, size_t size, int from, int to) {
  for (size_t i = 0; i < size; ++i)
    expect_equal("byte", i, size, data[i], get_pattern_byte(from, to, i));
  verified_bytes += (long long)size;
}

// A fresh buffer for each transfer also tries the stack's registration cache.
static uint8_t* allocate_buffer(size_t size) {
  uint8_t* block = malloc(GUARD + size + GUARD);
  if (block == NULL) {
    fprintf(stderr, "mpi-check: rank %d, %s: no memory for %zu bytes\n", rank, phase_name, size);
    abort_job();
  }
  memset(block, UNTOUCHED, GUARD + size + GUARD);
  return block + GUARD;
}

static uint8_t* make_message(size_t size, int to) {
  uint8_t* data = allocate_buffer(size);
  fill_pattern(data, size, rank, to);
  return data;
}

static void free_buffer(uint8_t* data, size_t size) {
  uint8_t* block = data - GUARD;
  for (size_t i = 0; i < GUARD; ++i) {
    expect_equal("leading guard byte", i, GUARD, block[i], UNTOUCHED);
    expect_equal("trailing guard byte", i, GUARD, data[size + i], UNTOUCHED);
  }
  free(block);
}

// Sums use numbers that are small enough not to overflow.
static void fill_terms(uint8_t* data, int count) {
  for (int i = 0; i < count; ++i) ((int*)data)[i] = get_pattern_byte(rank, 0, i) * 257;
}

static void verify_sums(const uint8_t* data, int count, int first_rank, int rank_count) {
  for (int i = 0; i < count; ++i) {
    long sum = 0;
    for (int k = 0; k < rank_count; ++k)
      sum += get_pattern_byte((first_rank + k) % rank_total, 0, i) * 257L;
    expect_equal("sum", i, count, ((const int*)data)[i], sum);
  }
  verified_bytes += count * (long long)sizeof(int);
}

typedef enum { RECEIVE_FIRST, SEND_FIRST, SYNCHRONOUS } Order;

static void check_ring_exchange(const char* name, int size, Order order) {
  begin_phase(name);
  uint8_t* out = make_message(size, next);
  uint8_t* in = allocate_buffer(size + 1);  // Filled from its second byte, which is misaligned.
  MPI_Request request;
  MPI_Status status;
  if (order == SEND_FIRST) {
    MPI_Isend(out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD, &request);
    MPI_Probe(previous, 0, MPI_COMM_WORLD, &status);
    MPI_Recv(in + 1, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  } else {
    MPI_Irecv(in + 1, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &request);
    (order == SYNCHRONOUS ? MPI_Ssend : MPI_Send)(out, size, MPI_BYTE, next, 0, MPI_COMM_WORLD);
    memset(out, 0, size);  // A finished send no longer reads its buffer.
    MPI_Wait(&request, &status);
  }
  int received = 0;
  MPI_Get_count(&status, MPI_BYTE, &received);
  expect_equal("length of message", 1, 1, received, size);
  expect_equal("leading guard byte", 0, 1, in[0], UNTOUCHED);
  verify_pattern(in + 1, size, previous, rank);
  free_buffer(in, size + 1);
  free_buffer(out, size);
}

// More messages in flight than the stacks have ring slots or posted receives, of mixed protocols.
static void check_burst(int max_size) {
  begin_phase("burst");
  MPI_Request requests[BURST];
  uint8_t* out[BURST];
  int size[BURST];
  for (int i = 0; i < BURST; ++i) {
    size[i] = (i % 10 == 9 ? i * 1009 : i * 37) % (max_size + 1);
    out[i] = make_message(size[i], i);
    MPI_Isend(out[i], size[i], MPI_BYTE, next, 1, MPI_COMM_WORLD, &requests[i]);
  }
  for (int i = 0; i < BURST; ++i) {
    uint8_t* in = allocate_buffer(size[i]);
    MPI_Recv(in, size[i], MPI_BYTE, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    verify_pattern(in, size[i], previous, i);
    free_buffer(in, size[i]);
  }
  for (int i = 0; i < BURST; ++i) {
    MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    free_buffer(out[i], size[i]);
  }
}

static void check_broadcast(int size) {
  begin_phase("broadcast");
  const int root = (int)(phase_number % rank_total);
  uint8_t* data = rank == root ? make_message(size, 0) : allocate_buffer(size);
  MPI_Bcast(data, size, MPI_BYTE, root, MPI_COMM_WORLD);
  verify_pattern(data, size, root, 0);
  free_buffer(data, size);
}

static void exchange_blocks(int size) {
  const size_t block = size, total = block * rank_total;
  uint8_t* out = allocate_buffer(total);
  uint8_t* in = allocate_buffer(total);
  begin_phase("all-to-all");
  for (int to = 0; to < rank_total; ++to) fill_pattern(out + to * block, block, rank, to);
  MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
  for (int from = 0; from < rank_total; ++from)
    verify_pattern(in + from * block, block, from, rank);

  begin_phase("all-gather");
  fill_pattern(out, block, rank, 0);
  MPI_Allgather(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
  for (int from = 0; from < rank_total; ++from) verify_pattern(in + from * block, block, from, 0);
  free_buffer(in, total);
  free_buffer(out, total);
}

static void check_reduce(int size) {
  begin_phase("all-reduce");
  const int count = size / (int)sizeof(int);
  uint8_t* terms = allocate_buffer(count * sizeof(int));
  uint8_t* sums = allocate_buffer(count * sizeof(int));
  fill_terms(terms, count);
  MPI_Allreduce(terms, sums, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  verify_sums(sums, count, 0, rank_total);
  free_buffer(sums, count * sizeof(int));
  free_buffer(terms, count * sizeof(int));
}

typedef enum { FENCE, POST_START, LOCK } Epoch;

static MPI_Group make_single_rank_group(int member) {
  MPI_Group world, group;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, 1, &member, &group);
  MPI_Group_free(&world);
  return group;
}

// In each epoch a rank accesses the next rank's window.
static void open_epoch(Epoch epoch, MPI_Win window) {
  if (epoch == FENCE) {
    MPI_Win_fence(0, window);
  } else if (epoch == POST_START) {
    MPI_Group origin = make_single_rank_group(previous), target = make_single_rank_group(next);
    MPI_Win_post(origin, 0, window);
    MPI_Win_start(target, 0, window);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
  } else {
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
  }
}

static void close_epoch(Epoch epoch, MPI_Win window) {
  if (epoch == FENCE) {
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  } else if (epoch == POST_START) {
    MPI_Win_complete(window);
    MPI_Win_wait(window);
  } else {
    MPI_Win_unlock(next, window);
    // The target sees the update once it has received from the origin and acquired its own lock.
    MPI_Sendrecv(NULL, 0, MPI_BYTE, next, 2, NULL, 0, MPI_BYTE, previous, 2, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    MPI_Win_unlock(rank, window);
  }
}

static void check_one_sided(int size, Epoch epoch) {
  static const char* const names[][3] = {
      {"put under fence", "get under fence", "accumulate under fence"},
      {"put under post/start", "get under post/start", "accumulate under post/start"},
      {"put under lock", "get under lock", "accumulate under lock"}};
  const int count = size / (int)sizeof(int);
  uint8_t* exposed = allocate_buffer(size);
  uint8_t* local = allocate_buffer(size);
  MPI_Win window;
  MPI_Win_create(exposed, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

  begin_phase(names[epoch][0]);
  fill_pattern(local, size, rank, next);
  open_epoch(epoch, window);
  MPI_Put(local, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
  close_epoch(epoch, window);
  verify_pattern(exposed, size, previous, rank);

  begin_phase(names[epoch][1]);
  fill_pattern(exposed, size, rank, previous);
  open_epoch(epoch, window);
  MPI_Get(local, size, MPI_BYTE, next, 0, size, MPI_BYTE, window);
  close_epoch(epoch, window);
  verify_pattern(local, size, next, rank);

  begin_phase(names[epoch][2]);
  fill_terms(exposed, count);
  fill_terms(local, count);
  open_epoch(epoch, window);
  MPI_Accumulate(local, count, MPI_INT, next, 0, count, MPI_INT, MPI_SUM, window);
  close_epoch(epoch, window);
  verify_sums(exposed, count, previous, 2);

  MPI_Win_free(&window);
  free_buffer(local, size);
  free_buffer(exposed, size);
}

static void check_size(int size) {
  check_ring_exchange("receive first", size, RECEIVE_FIRST);
  check_ring_exchange("send first", size, SEND_FIRST);
  check_ring_exchange("synchronous send", size, SYNCHRONOUS);
  check_broadcast(size);
  exchange_blocks(size / rank_total);
  check_reduce(size);
  if (size == 0) return;  // Old stacks cannot register an empty window.
  for (int epoch = FENCE; epoch <= LOCK; ++epoch) check_one_sided(size, (Epoch)epoch);
}

int main(int argc, char** argv) {
  char* end = NULL;
  const long max_size = argc == 3 ? strtol(argv[1], &end, 10) : 0;
  if (max_size < 1 || max_size > INT32_MAX / 2 || *end != '\0') {
    fprintf(stderr,
            "mpi-check: give the maximum message size (1 to 2^30 - 1), then `live` or `kill`\n");
    return 2;
  }
  const int kill_a_rank = strcmp(argv[2], "kill") == 0;

  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_total);
  next = (rank + 1) % rank_total;
  previous = (rank + rank_total - 1) % rank_total;

  check_burst((int)max_size);
  if (kill_a_rank && rank == rank_total - 1) {
    fprintf(stderr, "mpi-check: rank %d kills itself\n", rank);
    raise(SIGKILL);
  }
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes && sizes[i] <= max_size; ++i) {
    check_size(sizes[i]);
  }

  long long total = 0;
  MPI_Reduce(&verified_bytes, &total, 1, MPI_LONG_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
  MPI_Finalize();
  if (rank == 0) printf("mpi-check: %d ranks verified %lld bytes\n", rank_total, total);
  return 0;
}
