// The last thread of the last block writes back its arguments and its launch, through the end of its dynamic
// shared memory. The parameters are ordered so that most need padding.
#include "device.cuh"

using namespace ws;

struct View {
  const int64* data;
  int64 stride;
};

extern "C" __global__ void __launch_bounds__(256)
    echo(bool flag, int64* out, int small, View view, float real, int64 large, const float* absent, int words) {
  pdl_wait_and_launch();
  const bool last_block = blockIdx.x + blockIdx.y + blockIdx.z + 3 == gridDim.x + gridDim.y + gridDim.z;
  if (!last_block || threadIdx.x + 1 != blockDim.x) return;
  volatile int* last_word = static_cast<int*>(dynamic_shared()) + words - 1;
  *last_word = small;
  const int64 seen[] = {
      flag,      *last_word, view.data[view.stride], static_cast<int64>(real * 4), large, !absent, gridDim.x, gridDim.y,
      gridDim.z, blockDim.x};
  for (int i = 0; i < 10; ++i) out[i] = seen[i];
}
