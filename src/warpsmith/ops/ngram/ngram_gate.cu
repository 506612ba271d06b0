// Gates the n-grams' value into a stream, and makes the convolution's input. It also does all that reads the sequence's
// slot: the taps that reach before the batch, and that part of a snapshot. A block owns one stream of one token.
#include "ops/ngram/history.cuh"
#include "ops/thread_group.cuh"

using namespace ws;

constexpr float kEpsilon = EPSILON, kMinScore = MIN_SCORE;

struct Norms {
  const float *query, *key, *conv;
};

WS_DEVICE float inverse_rms(float squares) { return fast_rsqrt(squares * (1.0f / kHidden) + kEpsilon); }

extern "C" __global__ void __launch_bounds__(kThreads)
    ngram_gate(History history, const float* streams, const Element* projected, Norms norms, const float* convolution,
               Element* inputs, float* older, float* output) {
  pdl_wait_and_launch();
  const int row = blockIdx.x, first_channel = blockIdx.y * kHidden;
  const int64 first = int64{row} * kChannels;
  const Element* keys = projected + int64{row} * (kChannels + kHidden);
  const Element* values = keys + kChannels;

  enum { kQuerySquares, kKeySquares, kValueSquares, kDot };
  float sums[4] = {};
  for (int column = threadIdx.x * kVec; column < kHidden; column += kThreads * kVec) {
    const int channel = first_channel + column;
    const Floats query = Floats::load(streams + first + channel);
    const Floats query_weight = Floats::load(norms.query + channel), key_weight = Floats::load(norms.key + channel);
    const Elements key = Elements::load(keys + channel), value = Elements::load(values + column);
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      sums[kQuerySquares] += query[i] * query[i];
      sums[kKeySquares] += key[i] * key[i];
      sums[kValueSquares] += value[i] * value[i];
      sums[kDot] += query[i] * query_weight[i] * (key[i] * key_weight[i]);
    }
  }
  const float totals = ThreadGroup<kThreads, kThreads>::sum(sums);
  const auto total = [&](int which) { return shuffle(totals, which); };
  const float dot = total(kDot) * inverse_rms(total(kQuerySquares)) * inverse_rms(total(kKeySquares));
  const float score = dot * fast_rsqrt(kHidden), size = ws::max(ws::max(score, -score), kMinScore);
  const float gate = sigmoid(((score > 0) - (score < 0)) * size * fast_rsqrt(size));
  const float to_input = gate * inverse_rms(gate * gate * total(kValueSquares));

  const int position = history.rows.positions[row], slot = history.slot(row), snapshot = history.snapshot(row);
  for (int column = threadIdx.x * kVec; column < kHidden; column += kThreads * kVec) {
    const int channel = first_channel + column;
    const Floats x = Floats::load(streams + first + channel), weight = Floats::load(norms.conv + channel);
    const Elements value = Elements::load(values + column);
    float gated[kVec], input[kVec], taps[kVec] = {};
#pragma unroll
    for (int i = 0; i < kVec; ++i) gated[i] = fmaf(gate, value[i], x[i]), input[i] = value[i] * to_input * weight[i];

    const auto in_slot = [&](int age) { return Elements::load(history.input(slot, position - age) + channel); };
#pragma unroll
    for (int tap = 0; tap < kConvKernel; ++tap) {
      if (history.is_in_slot(row, age_of(tap))) add_tap(taps, convolution, tap, channel, in_slot(age_of(tap)));
    }
    for (int age = 0; snapshot >= 0 && age < kHistory; ++age) {
      if (history.is_in_slot(row, age))
        history.store(snapshot, position - age, channel, in_slot(age), history.token(slot, position - age));
    }
    Floats::of(gated).store(output + first + channel);
    Elements::of(input).store(inputs + first + channel);
    Floats::of(taps).store(older + first + channel);
  }
}
