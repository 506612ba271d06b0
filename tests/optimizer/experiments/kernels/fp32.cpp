// Weights are packed once into panels of 64 columns, which a tile of tokens multiplies in AVX-512 registers.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "warpsmith.h"

#define TOKENS 6  // knob: 5, 6

constexpr int kVectors = 4, kPanel = 16 * kVectors;

struct alignas(64) PanelRow {
  float columns[kPanel];
};

struct Packed {
  std::vector<PanelRow> rows;
  int64_t width, depth;

  void pack(ws::Tensor weight) {
    width = weight.size(0), depth = weight.size(1);
    if (width % kPanel) throw std::invalid_argument("the width is not a whole number of panels");
    rows.resize(width / kPanel * depth);
    const float* w = weight.data<float>();
    for (int64_t n = 0; n < width; ++n) {
      for (int64_t k = 0; k < depth; ++k) rows[n / kPanel * depth + k].columns[n % kPanel] = w[n * depth + k];
    }
  }

  // The tiles of one panel share the work of fetching the next, so that the memory is never idle.
  template <int kTokens>
  void tile(const float* x, const PanelRow* panel, const float* bias, float* y, int64_t tokens, int line) const {
    if constexpr (kTokens > 1) {
      if (tokens < kTokens) return tile<kTokens - 1>(x, panel, bias, y, tokens, line);
    }
    __m512 sums[kTokens][kVectors];
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kVectors; ++v) sums[t][v] = _mm512_loadu_ps(bias + 16 * v);
    }
    for (int64_t k = 0; k < depth; ++k) {
      const char* next = reinterpret_cast<const char*>(panel + depth + k);
      _mm_prefetch(next + 64 * (line % kVectors), _MM_HINT_T1);
      _mm_prefetch(next + 64 * ((line + 1) % kVectors), _MM_HINT_T1);
      __m512 w[kVectors];
      for (int v = 0; v < kVectors; ++v) w[v] = _mm512_load_ps(panel[k].columns + 16 * v);
      for (int t = 0; t < kTokens; ++t) {
        const __m512 value = _mm512_set1_ps(x[t * depth + k]);
        for (int v = 0; v < kVectors; ++v) sums[t][v] = _mm512_fmadd_ps(value, w[v], sums[t][v]);
      }
    }
    for (int t = 0; t < kTokens; ++t) {
      for (int v = 0; v < kVectors; ++v) _mm512_storeu_ps(y + t * width + 16 * v, sums[t][v]);
    }
  }

  // y = x @ weight.T + bias
  void linear(ws::Tensor input, ws::Tensor biases, float* y) const {
    const float *x = input.data<float>(), *bias = biases.data<float>();
    const int64_t tokens = input.numel() / depth;
#pragma omp parallel for
    for (int64_t n = 0; n < width; n += kPanel) {
      for (int64_t t = 0; t < tokens; t += TOKENS) {
        tile<TOKENS>(x + t * depth, &rows[n / kPanel * depth], bias + n, y + t * width + n, tokens - t, 2 * t / TOKENS);
      }
    }
  }
};

static Packed packed[3];

#if defined(BERT_INTERMEDIATE)
extern "C" [[gnu::simd("notinbranch")]] float erff(float) noexcept;

void prepare(ws::Tensor weight, ws::Tensor) { packed[0].pack(weight); }

void run(ws::Tensor x, ws::Tensor, ws::Tensor bias, ws::Tensor output) {
  float* y = output.data<float>();
  const int64_t count = output.numel();
  packed[0].linear(x, bias, y);
#pragma omp simd simdlen(16)
  for (int64_t i = 0; i < count; ++i) y[i] *= 0.5f * (1 + erff(y[i] * 0.70710678f));
}
#elif defined(BERT_OUTPUT) || defined(BERT_SELF_OUTPUT)
void prepare(ws::Tensor weight, ws::Tensor, ws::Tensor, ws::Tensor) { packed[0].pack(weight); }

void run(ws::Tensor x, ws::Tensor residual, ws::Tensor, ws::Tensor bias, ws::Tensor gains, ws::Tensor shifts,
         ws::Tensor output) {
  const int64_t width = output.size(-1);
  const float *skip = residual.data<float>(), *gain = gains.data<float>(), *shift = shifts.data<float>();
  float *y = output.data<float>(), *end = y + output.numel();
  packed[0].linear(x, bias, y);
  for (; y < end; y += width, skip += width) {
    float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < width; ++i) sum += y[i] += skip[i];
    const float mean = sum / width;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += (y[i] - mean) * (y[i] - mean);
    const float scale = 1 / std::sqrt(squares / width + 1e-12f);
    for (int64_t i = 0; i < width; ++i) y[i] = (y[i] - mean) * scale * gain[i] + shift[i];
  }
}
#elif defined(BERT_SELF_ATTENTION)
void prepare(ws::Tensor query, ws::Tensor, ws::Tensor key, ws::Tensor, ws::Tensor value, ws::Tensor) {
  packed[0].pack(query), packed[1].pack(key), packed[2].pack(value);
}

void run(ws::Tensor x, ws::Tensor, ws::Tensor query_bias, ws::Tensor, ws::Tensor key_bias, ws::Tensor,
         ws::Tensor value_bias, ws::Tensor output) {
  constexpr int kHeads = 12;
  const int64_t tokens = x.size(1), width = x.size(2), head_dim = width / kHeads;
  static thread_local std::vector<float> scratch;
  scratch.resize(3 * tokens * width + tokens);
  float *q = scratch.data(), *k = q + tokens * width, *v = k + tokens * width, *scores = v + tokens * width;
  packed[0].linear(x, query_bias, q), packed[1].linear(x, key_bias, k), packed[2].linear(x, value_bias, v);
  const auto load = [](const float* at) { return _mm512_loadu_ps(at); };
  const float scale = 1 / std::sqrt(float(head_dim));
  for (int64_t at = 0; at < tokens * width; at += head_dim) {
    const int64_t head = at % width;
    for (int64_t j = 0; j < tokens; ++j) {
      __m512 dot = {};
      for (int64_t d = 0; d < head_dim; d += 16) dot += load(q + at + d) * load(k + j * width + head + d);
      scores[j] = scale * _mm512_reduce_add_ps(dot);
    }
    const float row_max = *std::max_element(scores, scores + tokens);
    float total = 0;
    for (int64_t j = 0; j < tokens; ++j) total += scores[j] = std::exp(scores[j] - row_max);
    for (int64_t d = 0; d < head_dim; d += 16) {
      __m512 sum = {};
      for (int64_t j = 0; j < tokens; ++j) sum += scores[j] * load(v + j * width + head + d);
      _mm512_storeu_ps(output.data<float>() + at + d, sum / total);
    }
  }
}
#endif
