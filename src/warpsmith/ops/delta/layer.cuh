// What the three kernels of a Gated DeltaNet layer share: its sizes, its weights, its state and its gates.
#pragma once

#include "device.cuh"

namespace ws {

using Element = ELEMENT;
constexpr int kKeyHeads = KEY_HEADS, kValueHeads = VALUE_HEADS;
constexpr int kHeadDimK = HEAD_DIM_K, kHeadDimV = HEAD_DIM_V;
constexpr int kConvKernel = CONV_KERNEL;
constexpr int kMaxDrafts = MAX_DRAFTS;
constexpr bool kTiled = TILED;
constexpr float kQueryScale = QUERY_SCALE, kL2NormEpsilon = L2_NORM_EPSILON, kNormEpsilon = NORM_EPSILON;

constexpr int kGroup = kValueHeads / kKeyHeads;
constexpr int kValues = kValueHeads * kHeadDimV;
constexpr int kChannels = 2 * kKeyHeads * kHeadDimK + kValues;
constexpr int kColumns = kChannels + kValues + 2 * kValueHeads;
constexpr int kHeadChannels = 2 * kHeadDimK + kHeadDimV;

struct Weights {
  const float* convolution;  // [channels, kConvKernel]
  const float *decay_rate, *decay_bias, *norm_weight;
};

// Where a value head's inputs start in a token's projection.
struct Head {
  int index;

  WS_DEVICE int query() const { return (kTiled ? index % kKeyHeads : index / kGroup) * kHeadDimK; }
  WS_DEVICE int key() const { return kKeyHeads * kHeadDimK + query(); }
  WS_DEVICE int value() const { return kChannels - kValues + index * kHeadDimV; }
  WS_DEVICE int gate() const { return kChannels + index * kHeadDimV; }

  // The column of this head's channel `i`, counting through its query, its key and its value.
  WS_DEVICE int channel(int i) const {
    return i + (i < kHeadDimK ? query() : i < 2 * kHeadDimK ? key() - kHeadDimK : value() - 2 * kHeadDimK);
  }
  // Whether this head writes channel `i` to the conv state. Of the heads that share a channel, only one does.
  WS_DEVICE bool writes_conv_state(int i) const {
    return i >= 2 * kHeadDimK || (kTiled ? index / kKeyHeads : index % kGroup) == 0;
  }
};

// What a token does to a head's state: S = decay * S + outer(u, key).
struct alignas(16) Update {
  float key[kHeadDimK], u[kHeadDimV], decay;
};

struct State {
  Element* conv_states;
  float* ssm_states;
  Update* logs;
  int* lengths;

  WS_DEVICE Element* conv_state(int64 slot, int position) const {
    constexpr int kRing = kConvKernel + kMaxDrafts;
    return conv_states + (slot * kRing + position % kRing) * kChannels;
  }
  WS_DEVICE Update* log(int64 slot, Head head) const { return logs + (slot * kValueHeads + head.index) * kMaxDrafts; }
  WS_DEVICE int& length(int64 slot, Head head) const { return lengths[slot * kValueHeads + head.index]; }
  // How many of the logged drafts were accepted, given that the sequence goes on at `position`.
  WS_DEVICE int accepted(int64 slot, Head head, int position) const {
    return position > 0 ? ws::min(position - length(slot, head), kMaxDrafts) : 0;
  }
  WS_DEVICE float* ssm_state(int64 slot, Head head, int row) const {
    return ssm_states + ((slot * kValueHeads + head.index) * kHeadDimV + row) * kHeadDimK;
  }
};

WS_DEVICE float silu(float x) { return x * sigmoid(x); }
WS_DEVICE float output_gate(float z) { return SIGMOID_GATE ? sigmoid(z) : silu(z); }

// The slowest decays come from tiny results, which log(1 + x) would lose, so those take a series.
WS_DEVICE float softplus(float x) {
  const float small = fast_exp(-ws::max(x, -x));
  const float series = small * (1.0f - small * (0.5f - small * (1.0f / 3)));
  return ws::max(x, 0.0f) + (small < 0.02f ? series : fast_log2(1.0f + small) * (1 / kLog2E));
}

// A head's gates: the decay, by which a token makes it forget, and beta, the strength with which the token writes.
struct Gates {
  float rate, bias;

  WS_DEVICE Gates(const Weights& layer, Head head)
      : rate(layer.decay_rate[head.index] * kLog2E), bias(layer.decay_bias[head.index]) {}

  WS_DEVICE float log2_decay(const Element* token, Head head) const {
    return rate * softplus(to_float(token[kColumns - kValueHeads + head.index]) + bias);
  }
  WS_DEVICE static float beta(const Element* token, Head head) {
    return sigmoid(to_float(token[kColumns - 2 * kValueHeads + head.index]));
  }
};

// The factor of the RMS norm over a head's output, from the sum of its squares. It includes the scale that the query
// still lacks.
WS_DEVICE float output_factor(float squares) {
  return kQueryScale * fast_rsqrt(squares * (kQueryScale * kQueryScale / kHeadDimV) + kNormEpsilon);
}

}  // namespace ws
