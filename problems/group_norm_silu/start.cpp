// A thread owns whole groups. The norm and its weights fold into one multiply-add for each channel.
#include <cmath>

#include "warpsmith.h"

#ifdef __x86_64__  // lets a vector loop call glibc's vector exponential
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;
#endif

// Elements in a vector.
#define LANES 8  // knob: 4, 8, 16
// Groups that a thread takes at a time.
#define CHUNK 1  // knob: 1, 2, 8, 16
// Fewer elements than this are not worth waking a second thread for.
#define SERIAL 0  // knob: 0, 131072, 1048576

constexpr int kGroups = 32;

void run(ws::Tensor x, ws::Tensor norm_weight, ws::Tensor norm_bias, float eps, ws::Tensor y) {
  const int64_t groups = x.size(0) * kGroups, channels = x.size(1) / kGroups, pixels = x.size(2);
  const int64_t count = channels * pixels;
#pragma omp parallel for schedule(dynamic, CHUNK) if (x.numel() >= SERIAL)
  for (int64_t group = 0; group < groups; ++group) {
    const float* in = x.data<float>() + group * count;
    const float* weight = norm_weight.data<float>() + group % kGroups * channels;
    const float* bias = norm_bias.data<float>() + group % kGroups * channels;
    float* out = y.data<float>() + group * count;
    float sum = 0, squares = 0;
#pragma omp simd simdlen(LANES) reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += in[i];
    const float mean = sum / count;
#pragma omp simd simdlen(LANES) reduction(+ : squares)
    for (int64_t i = 0; i < count; ++i) squares += (in[i] - mean) * (in[i] - mean);
    for (int64_t channel = 0; channel < channels; ++channel) {
      const float scale = weight[channel] / std::sqrt(squares / count + eps), shift = bias[channel] - mean * scale;
#pragma omp simd simdlen(LANES)
      for (int64_t i = channel * pixels; i < (channel + 1) * pixels; ++i) {
        const float value = in[i] * scale + shift;
        out[i] = value / (1 + expf(-value));
      }
    }
  }
}
