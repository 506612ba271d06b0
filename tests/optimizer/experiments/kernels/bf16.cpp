// Dot products of BF16 rows in AVX-512, a tile of rows and tokens at a time, with the weights read in place.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "warpsmith.h"

#define TOKENS 6       // knob: 4, 6
#define PREFETCH 4096  // knob: 2048, 4096, 8192

constexpr int kRows = 4;
using ws::bfloat16;

// A vector of 32 BF16 weights widens into its even and its odd elements, so the inputs are kept in that order.
static void widen(const bfloat16* x, int64_t count, std::vector<float>& wide) {
  wide.resize(count);
  for (int64_t i = 0; i < count; i += 32) {
    const __m512i pairs = _mm512_loadu_si512(x + i);
    _mm512_storeu_si512(&wide[i], _mm512_slli_epi32(pairs, 16));
    _mm512_storeu_si512(&wide[i + 16], _mm512_and_si512(pairs, _mm512_set1_epi32(0xffff0000)));
  }
}

template <int kTokens>
static inline void tile(const float* x, const bfloat16* w, int64_t depth, bfloat16* y, int64_t width, bool first) {
  __m512 sums[kTokens][kRows] = {};
  const char* ahead = reinterpret_cast<const char*>(w + kRows * depth) + PREFETCH;
  for (int64_t k = 0; k < depth; k += 32, ahead += 64 * kRows) {
    __m512i pairs[kRows];
    for (int r = 0; r < kRows; ++r) {
      pairs[r] = _mm512_loadu_si512(w + r * depth + k);
      if (first) _mm_prefetch(ahead + 64 * r, _MM_HINT_T1);
    }
    for (int r = 0; r < kRows; ++r) {
      const __m512 even = _mm512_castsi512_ps(_mm512_slli_epi32(pairs[r], 16));
      const __m512 odd = _mm512_castsi512_ps(_mm512_and_si512(pairs[r], _mm512_set1_epi32(0xffff0000)));
      for (int t = 0; t < kTokens; ++t) {
        sums[t][r] = _mm512_fmadd_ps(even, _mm512_loadu_ps(x + t * depth + k), sums[t][r]);
        sums[t][r] = _mm512_fmadd_ps(odd, _mm512_loadu_ps(x + t * depth + k + 16), sums[t][r]);
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {  // the four rows' sums are reduced together
    const __m512* s = sums[t];
    const __m512 a = _mm512_unpacklo_ps(s[0], s[1]) + _mm512_unpackhi_ps(s[0], s[1]);
    const __m512 b = _mm512_unpacklo_ps(s[2], s[3]) + _mm512_unpackhi_ps(s[2], s[3]);
    const __m512 c = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
    const __m256 d = _mm512_castps512_ps256(c) + _mm512_extractf32x8_ps(c, 1);
    const __m128 four = _mm256_castps256_ps128(d) + _mm256_extractf128_ps(d, 1);
    for (int r = 0; r < kRows; ++r) y[t * width + r] = four[r];
  }
}

// y = x @ weight.T
static void linear(const std::vector<float>& x, ws::Tensor weight, bfloat16* y) {
  const int64_t width = weight.size(0), depth = weight.size(1), tokens = x.size() / depth;
  if (width % kRows || depth % 32) throw std::invalid_argument("the weight's shape is not a whole number of tiles");
  const bfloat16* rows = weight.data<bfloat16>();
#pragma omp parallel for
  for (int64_t row = 0; row < width; row += kRows) {
    const bfloat16* w = rows + row * depth;
    int64_t t = 0;
    for (; t + TOKENS <= tokens; t += TOKENS) tile<TOKENS>(&x[t * depth], w, depth, y + t * width + row, width, !t);
    for (; t + 2 <= tokens; t += 2) tile<2>(&x[t * depth], w, depth, y + t * width + row, width, !t);
    if (t < tokens) tile<1>(&x[t * depth], w, depth, y + t * width + row, width, !t);
  }
}

#if defined(LINEAR)
void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y) {
  static thread_local std::vector<float> wide;
  widen(x.data<bfloat16>(), x.numel(), wide);
  linear(wide, weight, y.data<bfloat16>());
}
#elif defined(LLAMA_MLP)
extern "C" [[gnu::simd("notinbranch")]] float expf(float) noexcept;

void run(ws::Tensor x, ws::Tensor gate_weight, ws::Tensor up_weight, ws::Tensor down_weight, ws::Tensor y) {
  static thread_local std::vector<float> wide;
  static thread_local std::vector<bfloat16> inner;
  const int64_t count = x.numel() / x.size(-1) * gate_weight.size(0);
  inner.resize(2 * count);
  bfloat16 *gate = inner.data(), *up = gate + count;
  widen(x.data<bfloat16>(), x.numel(), wide);
  linear(wide, gate_weight, gate);
  linear(wide, up_weight, up);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) gate[i].bits = bfloat16(bfloat16(gate[i] / (1 + expf(-gate[i]))) * up[i]).bits;
  widen(gate, count, wide);
  linear(wide, down_weight, y.data<bfloat16>());
}
#elif defined(LLAMA_RMS_NORM)
void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y) {
  const int64_t width = x.size(-1);
  const bfloat16 *in = x.data<bfloat16>(), *end = in + x.numel(), *gain = weight.data<bfloat16>();
  for (bfloat16* out = y.data<bfloat16>(); in < end; in += width, out += width) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += in[i] * in[i];
    const float scale = 1 / std::sqrt(squares / width + 1e-5f);
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) out[i].bits = bfloat16(bfloat16(in[i] * scale) * gain[i]).bits;
  }
}
#endif
