// Activations for the integer tensor cores: fixed point of 23 bits, as three planes of signed bytes.
//
//   x = step * (65536 * high + 256 * middle + low),  with one step for each 32 values
//
// A value errs by at most 2^-23 of the largest among its 32. So beside an outlier of 3,000 times their size, the others
// still err an eighth as much as rounding them to BF16 would. With two planes they would err fifteen times as much.
#pragma once

#include "device.cuh"

namespace ws {

constexpr int kPlanes = 3, kStepValues = 32;

struct alignas(16) PlaneScale {
  float step;              // NaN if any of the values is not finite
  float sum, half_sum[2];  // of the values as they were rounded, which a format's zero and offset multiply
};

// The planes of kTokens tokens, in shared memory.
template <int kTokens, int kK, int kThreads>
class Planes {
  static constexpr int kPerThread = 8;  // consecutive values
  static constexpr int kRounds = ceil_div(kK, kPerThread* kThreads), kBatch = ws::min(kRounds, ceil_div(4, kTokens));
  static_assert(kK % kStepValues == 0);

 public:
  // An `mma` takes two columns at a time. Column kPlanes * token + p is plane p of that token, the lowest first.
  static constexpr int kColumns = ceil_div(kPlanes * kTokens, 2) * 2;
  static constexpr int kStride = ceil_div(kK, 128) * 8 + 2;  // puts neighbouring columns in different banks
  static constexpr int kScales = kK / kStepValues;           // of a token
  using Floats = Vector<float, kPerThread>;

  uint128 chunks[kColumns * kStride];
  PlaneScale scales[kTokens * kScales];

  // The whole block quantises input(token)[k] * factor(k), and then passes a barrier. `factor` gives Floats.
  template <bool kNormed = false, class Input, class Factor>
  WS_DEVICE void fill(Input input, Factor factor) {
    float squares[kTokens] = {};
#pragma unroll 1
    for (int first = 0; first < kRounds; first += kBatch) {
      const auto unclamped = [&](int i) -> int { return ((first + i) * kThreads + threadIdx.x) * kPerThread; };
      const auto k = [&](int i) { return ws::min(unclamped(i), kK - kPerThread); };
      decltype(load(input(0))) fetched[kBatch][kTokens];
      Floats factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        factors[i] = factor(k(i));
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          fetched[i][token] = load(input(token) + k(i));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool within = kK % (kBatch * kThreads * kPerThread) == 0 || unclamped(i) < kK;
        if (!within && unclamped(i) - lane_index() * kPerThread >= kK) break;  // as for the rest of the warp
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          float x[kPerThread];
#pragma unroll
          for (int j = 0; j < kPerThread; ++j) {
            const float value = fetched[i][token][j];
            if (kNormed && within) squares[token] = fmaf(value, value, squares[token]);
            x[j] = value * factors[i][j];
          }
          quantize(x, token, k(i), within);
        }
      }
    }
    if constexpr (kNormed) {
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        const float sum = warp_sum(squares[token]);
        if (lane_index() == 0) warp_squares[token][warp_index()] = sum;
      }
    }
    sync_block();
  }

  // With kNormed it is an RMS norm's first half, which multiplies by the weight. `inverse_rms` is the second.
  template <bool kNormed = false, class Input>
  WS_DEVICE void fill(Input input, const float* norm_weight = nullptr) {
    fill<kNormed>(input, [&](int k) { return kNormed ? Floats::load(norm_weight + k) : all(1.0f); });
  }

  template <bool kNormed>
  WS_DEVICE float inverse_rms(int token, float epsilon) const {
    if constexpr (!kNormed) return 1.0f;
    float squares = 0.0f;
#pragma unroll
    for (const float sum : warp_squares[token]) squares += sum;
    return fast_rsqrt(squares * (1.0f / kK) + epsilon);
  }

  WS_DEVICE static Floats all(float x) { return Floats::of({x, x, x, x, x, x, x, x}); }

 private:
  float warp_squares[kTokens][kThreads / kWarp];

  template <class Stored>
  WS_DEVICE static Vector<Stored, kPerThread> load(const Stored* values) {
    return Vector<Stored, kPerThread>::load(values);
  }

  // The four lanes of a quad share a step.
  WS_DEVICE void quantize(const float (&x)[kPerThread], int token, int k, bool stores) {
    // Adding kMagic rounds to an integer, and leaves low + 128, middle + 128 and high + 64 in the float's low bytes.
    constexpr float kMagic = 0x1p23f + 0x408080, kLargest = 0x3f0000;
    float largest = fabsf(x[0]);
#pragma unroll
    for (int j = 1; j < kPerThread; ++j) largest = fmaxf(largest, fabsf(x[j]));
    largest = fmaxf(largest, shuffle_xor(largest, 1));
    largest = fmaxf(largest, shuffle_xor(largest, 2));
    const float step = fmaxf(largest * (1.0f / kLargest), 0x1p-126f), inverse = fast_reciprocal(step);

    uint32 bits[kPerThread];
    float steps = 0.0f;
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      const float raised = fmaf(x[j], inverse, kMagic);
      bits[j] = as_bits(raised), steps += raised - kMagic;
    }
    const float half_sum = warp_sum<2>(steps) * step, other_half = shuffle_xor(half_sum, 2);

    struct alignas(8) Bytes {
      uint32 word[2];
    } planes[kPlanes];
#pragma unroll
    for (int i = 0; i < 2; ++i) {  // transposes four values of three bytes
      const uint32* q = bits + 4 * i;
      const uint32 front = permute_bytes(q[0], q[1], 0x5140), back = permute_bytes(q[2], q[3], 0x5140);
      const uint32 high = permute_bytes(permute_bytes(q[0], q[1], 0x62), permute_bytes(q[2], q[3], 0x62), 0x5410);
      planes[0].word[i] = permute_bytes(front, back, 0x5410) ^ 0x80808080;
      planes[1].word[i] = permute_bytes(front, back, 0x7632) ^ 0x80808080;
      planes[2].word[i] = (high + 0x40404040) ^ 0x80808080;
    }
    if (!stores) return;
#pragma unroll
    for (int p = 0; p < kPlanes; ++p)
      reinterpret_cast<Bytes*>(chunks + (kPlanes * token + p) * kStride)[k / kPerThread] = planes[p];
    const float sum = half_sum + other_half;
    if (k % kStepValues == 0)
      scales[token * kScales + k / kStepValues] = {fmaf(0.0f, sum, step), sum, {half_sum, other_half}};
  }
};

}  // namespace ws
