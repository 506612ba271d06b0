// A thread owns whole rows. The exponentials wait in the output until their sum is known.
#include <cmath>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 4, 8, 16
// Rows that a thread takes at a time.
#define CHUNK 1  // knob: 1, 4, 16, 64
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

void run(ws::Tensor x, ws::Tensor y) {
  const int64_t rows = x.size(0), columns = x.size(1);
#pragma omp parallel for schedule(dynamic, CHUNK) if (x.numel() >= SERIAL)
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = x.data<float>() + row * columns;
    float* out = y.data<float>() + row * columns;
    float largest = -INFINITY, sum = 0;
#pragma omp simd simdlen(LANES) reduction(max : largest)
    for (int64_t i = 0; i < columns; ++i) largest = in[i] > largest ? in[i] : largest;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
    for (int64_t i = 0; i < columns; ++i) sum += out[i] = expf(in[i] - largest);
    const float scale = 1 / sum;
#pragma omp simd simdlen(LANES)
    for (int64_t i = 0; i < columns; ++i) out[i] *= scale;
  }
}
