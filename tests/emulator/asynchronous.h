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

void cp_async(void* to, const void* from, bool present);
void cp_async_commit();
void cp_async_wait(int pending);

void start_barrier(void* barrier, int arrivals);
void arrive(void* barrier);
void expect_bytes(void* barrier, int bytes);
void expect_cp_async(void* barrier);
void wait_for_lap(void* barrier, int phase);
void meet_some(int number, int threads, bool wait);
void fence_proxy_async();
void tma_load(void* to, const Map& map, const int* corner, int rank, void* barrier);

// One lane makes each of these calls, for its warp.
void wgmma_fence();
void start_product(Product* const* lanes);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
#pragma GCC visibility pop
