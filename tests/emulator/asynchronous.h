// What host_matrix.h and host_hopper.h ask of the runtime.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

// As `EmulatedGpu.tensor_map` fills it, with the innermost dimension first. Strides are in bytes.
struct Map {
  const char* start;
  long rank, sizes[4], strides[4], box[4], unused[2];
};

// One warp's 16 rows of a wgmma. There is no descriptor for an `a` in registers.
struct Product {
  float (*widen)(unsigned bits);
  int element_bytes, columns;
  bool transposed_a, transposed_b, add;
  unsigned long long a, b;
  unsigned registers[4];
  float* sums;
};

unsigned shared_address(const void* address);
void check_shared_read(const void* address, unsigned long bytes);

void copy_async(void* to, const void* from, bool present);
void commit_copies();
void wait_copies(int pending);

void start_barrier(void* barrier, int arrivals);
void arrive(void* barrier);
void expect_bytes(void* barrier, int bytes);
void expect_copies(void* barrier);
void wait_for_lap(void* barrier, int lap);
void meet_some(int number, int threads, bool wait);
void fence_for_products();
void copy_box(void* to, const Map& map, const int* corner, int rank, void* barrier);

// One lane makes each of these calls, for its warp.
void begin_products();
void start_product(Product* const* lanes);
void commit_products();
void wait_products(int pending);

}  // namespace emulator
#pragma GCC visibility pop
