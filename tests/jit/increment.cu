// A thread adds STEP to one value.
#include "device.cuh"

extern "C" __global__ void increment(int* values) {
  ws::wait_for_inputs();
  values[blockIdx.x * blockDim.x + threadIdx.x] += STEP;
}
