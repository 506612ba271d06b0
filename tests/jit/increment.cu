// A thread adds STEP to one value.
#include "device.cuh"

extern "C" __global__ void increment(int* values) {
  ws::pdl_wait_and_launch();
  values[blockIdx.x * blockDim.x + threadIdx.x] += STEP;
}
