// The chunked form of the gated delta rule, which is five matrix products. With a head's state S as [value, key],
// tokens as columns, and every decay folded into the operands:
//
//   delta  = V - S @ K^T               what the old state gets wrong
//   U      = delta @ T^T               less what the chunk's earlier tokens have put right; T is the WY factor
//   O      = S @ Q^T + U @ A^T         A is the causal part of Q @ K^T
//   S      = decay * S + U @ K
//
// Nothing on the right but S depends on earlier chunks. So `delta_chunks` makes those operands for all chunks at once,
// and `delta_scan` is left with only the products to do in order.
#pragma once

#include "layer.cuh"

namespace ws {

// A chunk is a page of positions, so that the state at the end of a page can be kept. A prefill may lack the chunk's
// first and last tokens, which then forget nothing and write nothing.
constexpr int kChunk = CHUNK_TOKENS;
static_assert(kChunk == kWarp, "a lane owns a token of the gates, and a column of T");

// A matrix [kRows, kDepth] whose transpose is the B operand of `mma`, stored in the order in which lanes take it.
template <int kRows, int kDepth>
struct Operand {
  static constexpr int kSteps = kDepth / 32;
  uint128 words[kRows / 8][kSteps][kWarp];

  // A whole block fills it from `entry(row, depth)`.
  template <int kThreads, class Entry>
  WS_DEVICE void fill(Entry entry) {
    for (int tile = warp_index(); tile < kRows / 8 * kSteps; tile += kThreads / kWarp) {
      const int row = tile / kSteps * 8 + lane_index() / 4, depth = tile % kSteps * 32 + lane_index() % 4 * 2;
      uint128 fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragment.word[i] = pack<Element>(entry(row, depth + 8 * i), entry(row, depth + 8 * i + 1));
      words[tile / kSteps][tile % kSteps][lane_index()] = fragment;
    }
  }
};

// The operands of one chunk of one value head.
struct ChunkOperands {
  Operand<kHeadDimV, kChunk> values;
  Operand<kChunk, kHeadDimK> negated_keys, queries;  // -K and Q, decayed from the start of the chunk
  // T is the sum of two 16-bit matrices. Over equal tokens its rounding errors would all have one sign, and add up.
  Operand<kChunk, kChunk> t, t_residual, attention;
  Operand<kHeadDimK, kChunk> keys;  // K, decayed to the end of the chunk
  alignas(16) float decay;
};
static_assert(sizeof(ChunkOperands) == OPERANDS_BYTES);

// A sequence's new tokens.
struct Span {
  int first_row, start, stop;  // the last two are positions

  WS_DEVICE bool has(int position) const { return start <= position && position < stop; }
  WS_DEVICE int64 row(int position) const { return first_row + position - start; }
  WS_DEVICE int chunks() const { return start == stop ? 0 : (stop - 1) / kChunk - start / kChunk + 1; }
  WS_DEVICE int chunk_start(int chunk) const { return (start / kChunk + chunk) * kChunk; }

  // The channels at `position`, which may be up to kConvKernel before the start.
  WS_DEVICE const Element* inputs(const Element* projected, State state, int slot, int position) const {
    return position < start ? state.conv_state(slot, position) : projected + row(position) * kColumns;
  }
};

// The device's view of a `ForwardBatch`. A head's operands lie in the order of the sequences, and of their chunks.
struct Batch {
  const int *positions, *slots, *cu_seqlens_q, *snapshots;
  int64 sequences;

  // A sequence beyond the last is empty.
  WS_DEVICE Span span(int sequence) const {
    const int first = sequence < sequences ? cu_seqlens_q[sequence] : 0;
    const int count = sequence < sequences ? cu_seqlens_q[sequence + 1] - first : 0;
    const int start = count ? positions[first] : 0;
    return {first, start, start + count};
  }

  struct Skipped {
    int sequences, chunks;
  };

  // Counts the leading sequences for which `skip(sequence, the chunks up to its end)` holds, and their chunks. A whole
  // warp calls it.
  template <class Skip>
  WS_DEVICE Skipped skip_sequences(Skip skip) const {
    Skipped passed = {};
    for (int first = 0; first < sequences && passed.sequences == first; first += kWarp) {
      const int sequence = first + lane_index(), end = passed.chunks + warp_running_sum(span(sequence).chunks());
      const bool skipped = skip(sequence, end);
      passed.sequences = warp_max(static_cast<uint32>(skipped ? sequence + 1 : passed.sequences));
      passed.chunks = warp_max(static_cast<uint32>(skipped ? end : passed.chunks));
    }
    return passed;
  }
};

}  // namespace ws
