// What the kernels of the n-gram embeddings share: their sizes, and where they find a sequence's earlier tokens.
//
// An earlier token is either a row of the batch, or in the rings of its sequence's slot. No launch both reads and
// writes those: `ngram_hash` and `ngram_gate` read them, and `ngram_conv` writes.
#pragma once

#include "ops/batch_rows.cuh"

namespace ws {

using Element = ELEMENT;
constexpr int kStreams = STREAMS, kHidden = HIDDEN, kChannels = kStreams * kHidden;
constexpr int kNgramSize = NGRAM_SIZE, kConvKernel = CONV_KERNEL;
constexpr int kHistory = HISTORY, kRing = RING;
constexpr int kThreads = THREADS, kVec = 8;

using Elements = Vector<Element, kVec>;
using Floats = Vector<float, kVec>;

struct History {
  BatchRows rows;
  const int* tokens;
  const int* slots;      // of each sequence
  const int* snapshots;  // of each row: -1, or a slot that gets the state after it. It may be null.
  int* token_rings;      // [slots, kRing]
  Element* input_rings;  // [slots, kRing, kChannels]

  WS_DEVICE int slot(int row) const { return slots[rows.sequence(row)]; }
  WS_DEVICE int snapshot(int row) const { return snapshots ? snapshots[row] : -1; }
  WS_DEVICE int& token(int64 slot, int position) const { return token_rings[slot * kRing + position % kRing]; }
  WS_DEVICE Element* input(int64 slot, int position) const {
    return input_rings + (slot * kRing + position % kRing) * kChannels;
  }

  // Whether the token that lies `age` before this row's is in its slot.
  WS_DEVICE bool is_in_slot(int row, int age) const {
    return rows.positions[row] >= age && !rows.has_earlier(row, age);
  }

  // Puts a position's input at `channel` in a slot, and from channel 0 its token too.
  WS_DEVICE void store(int slot, int position, int channel, const Elements& values, int id) const {
    values.store(input(slot, position) + channel);
    if (channel == 0) token(slot, position) = id;
  }
};

// How far back a tap of the convolution reaches.
WS_DEVICE constexpr int age_of(int tap) { return (kConvKernel - 1 - tap) * kNgramSize; }

WS_DEVICE void add_tap(float (&sums)[kVec], const float* convolution, int tap, int channel, const Elements& inputs) {
#pragma unroll
  for (int i = 0; i < kVec; ++i) sums[i] = fmaf(convolution[(channel + i) * kConvKernel + tap], inputs[i], sums[i]);
}

}  // namespace ws
