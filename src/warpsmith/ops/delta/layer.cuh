// What the three kernels of a Gated DeltaNet layer share: its sizes, its tables, its state and its gates.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;
constexpr int kKeyHeads = KEY_HEADS, kValueHeads = VALUE_HEADS;
constexpr int kKeyWidth = KEY_WIDTH, kValueWidth = VALUE_WIDTH;
constexpr int kTaps = TAPS;
constexpr bool kTiled = TILED;
constexpr float kQueryScale = QUERY_SCALE, kLengthEpsilon = LENGTH_EPSILON, kNormEpsilon = NORM_EPSILON;

constexpr int kGroup = kValueHeads / kKeyHeads;
constexpr int kValues = kValueHeads * kValueWidth;
constexpr int kChannels = 2 * kKeyHeads * kKeyWidth + kValues;
constexpr int kColumns = kChannels + kValues + 2 * kValueHeads;
constexpr int kHeadChannels = 2 * kKeyWidth + kValueWidth;

struct Tables {
  const float* convolution;  // [channels, taps]
  const float *decay_rate, *decay_bias, *gain;
};

// Where a value head's inputs start in a token's projection.
struct Head {
  int index;

  WS_DEVICE int query() const { return (kTiled ? index % kKeyHeads : index / kGroup) * kKeyWidth; }
  WS_DEVICE int key() const { return kKeyHeads * kKeyWidth + query(); }
  WS_DEVICE int value() const { return kChannels - kValues + index * kValueWidth; }
  WS_DEVICE int gate() const { return kChannels + index * kValueWidth; }

  // Counts through the query, the key and the value.
  WS_DEVICE int channel(int i) const {
    return i + (i < kKeyWidth ? query() : i < 2 * kKeyWidth ? key() - kKeyWidth : value() - 2 * kKeyWidth);
  }
  // Of the heads that share a channel, one records its inputs.
  WS_DEVICE bool records(int i) const {
    return i >= 2 * kKeyWidth || (kTiled ? index / kKeyHeads : index % kGroup) == 0;
  }
};

struct State {
  Element* all_recent;
  float* all_memory;

  WS_DEVICE Element* recent(int64 slot, int position) const {
    return all_recent + (slot * kTaps + position % kTaps) * kChannels;
  }
  WS_DEVICE float* memory(int64 slot, Head head, int row) const {
    return all_memory + ((slot * kValueHeads + head.index) * kValueWidth + row) * kKeyWidth;
  }
};

WS_DEVICE float silu(float x) { return x * sigmoid(x); }

// The slowest decays come from tiny results, which the logarithm of a sum with 1 would lose.
WS_DEVICE float softplus(float x) {
  const float small = fast_exp(-ws::max(x, -x));
  const float series = small * (1.0f - small * (0.5f - small * (1.0f / 3)));
  return ws::max(x, 0.0f) + (small < 0.02f ? series : fast_log2(1.0f + small) * (1 / kLog2E));
}

// How much a token makes a head forget, and how strongly it writes.
struct Gates {
  float rate, bias;

  WS_DEVICE Gates(const Tables& tables, Head head)
      : rate(tables.decay_rate[head.index] * kLog2E), bias(tables.decay_bias[head.index]) {}

  WS_DEVICE float log2_decay(const Element* token, Head head) const {
    return rate * softplus(to_float(token[kColumns - kValueHeads + head.index]) + bias);
  }
  WS_DEVICE static float strength(const Element* token, Head head) {
    return sigmoid(to_float(token[kColumns - 2 * kValueHeads + head.index]));
  }
};

// What normalises a head's output, from the sum of its squares. It also applies the scale that the query still lacks.
WS_DEVICE float output_factor(float squares) {
  return kQueryScale * fast_rsqrt(squares * (kQueryScale * kQueryScale / kValueWidth) + kNormEpsilon);
}

}  // namespace ws
