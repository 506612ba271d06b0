// The delta rule on a chunk of tokens, as five products. With a head's memory M as [value, key], and tokens as columns:
//
//   surprises = values + M * probes'         what the old memory gets wrong
//   writes    = surprises * solver'          less what the chunk's earlier writes have put right
//   recalled  = M * queries' + writes * attention'
//   M         = decay * M + writes * keys'
//
// Nothing on the right but M depends on earlier chunks. So `delta_chunks` makes those operands for all chunks at
// once, with every decay folded in, and `delta_scan` is left with only the products to do in order.
#pragma once

#include "layer.cuh"

namespace ws {

// A chunk is a page of positions, so that the state at the end of a page can be kept. Its first and last tokens may
// be absent; those forget nothing and write nothing.
constexpr int kChunk = CHUNK_TOKENS;
static_assert(kChunk == kWarp, "a lane owns a token of the gates, and a column of the solver");

// A matrix [kRows, kDepth] whose transpose is the right side of `mma`, in the order that lanes take it.
template <int kRows, int kDepth>
struct Operand {
  static constexpr int kSteps = kDepth / 32;
  uint128 words[kRows / 8][kSteps][kWarp];

  // By a whole block, from `entry(row, depth)`.
  template <int kThreads, class Entry>
  WS_DEVICE void fill(Entry entry) {
    for (int tile = warp_index(); tile < kRows / 8 * kSteps; tile += kThreads / kWarp) {
      const int row = tile / kSteps * 8 + lane_index() / 4, depth = tile % kSteps * 32 + lane_index() % 4 * 2;
      uint128 own;
#pragma unroll
      for (int i = 0; i < 4; ++i) own.word[i] = pack<Element>(entry(row, depth + 8 * i), entry(row, depth + 8 * i + 1));
      words[tile / kSteps][tile % kSteps][lane_index()] = own;
    }
  }
};

// One chunk of one value head.
struct Packet {
  Operand<kValueWidth, kChunk> values;
  Operand<kChunk, kKeyWidth> probes, queries;
  // The solver is a sum of two. Over a run of equal tokens its rounding errors would all have one sign, and add up.
  Operand<kChunk, kChunk> solver, solver_rest, attention;
  Operand<kKeyWidth, kChunk> keys;
  alignas(16) float decay;
};
static_assert(sizeof(Packet) == PACKET_BYTES);

// A sequence's new tokens.
struct Run {
  int first_row, start, stop;  // the last two are positions

  WS_DEVICE bool has(int position) const { return start <= position && position < stop; }
  WS_DEVICE int64 row(int position) const { return first_row + position - start; }
  WS_DEVICE int chunks() const { return start == stop ? 0 : (stop - 1) / kChunk - start / kChunk + 1; }
  WS_DEVICE int chunk_start(int chunk) const { return (start / kChunk + chunk) * kChunk; }

  // The channels at `position`, which may be up to kTaps before the start.
  WS_DEVICE const Element* inputs(const Element* projected, State state, int slot, int position) const {
    return position < start ? state.recent(slot, position) : projected + row(position) * kColumns;
  }
};

// The packets of a head lie in the order of the sequences, and of their chunks.
struct Batch {
  const int *positions, *slots, *starts, *snapshots;
  int64 sequences;

  // One beyond the last sequence is empty.
  WS_DEVICE Run run(int sequence) const {
    const int first = sequence < sequences ? starts[sequence] : 0;
    const int count = sequence < sequences ? starts[sequence + 1] - first : 0;
    const int start = count ? positions[first] : 0;
    return {first, start, start + count};
  }

  struct Skipped {
    int sequences, chunks;
  };

  // A warp passes over sequences while `skip(sequence, the chunks up to its end)` holds.
  template <class Skip>
  WS_DEVICE Skipped pass(Skip skip) const {
    Skipped passed = {};
    for (int first = 0; first < sequences && passed.sequences == first; first += kWarp) {
      const int sequence = first + lane_index(), end = passed.chunks + warp_running_sum(run(sequence).chunks());
      const bool skipped = skip(sequence, end);
      passed.sequences = warp_max(static_cast<uint32>(skipped ? sequence + 1 : passed.sequences));
      passed.chunks = warp_max(static_cast<uint32>(skipped ? end : passed.chunks));
    }
    return passed;
  }
};

}  // namespace ws
