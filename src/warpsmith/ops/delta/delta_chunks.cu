// The half of a Gated DeltaNet prefill that needs no state: the convolution, the gates, and each chunk's operands.
//
// A block owns one chunk of one value head. Its four warps share out K @ K^T and Q @ K^T. Then one of them inverts the
// chunk's triangular system for the WY factor T, in FP32, with a column in each lane.
#include "chunk.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
static_assert(kThreads == 4 * kWarp);

// A chunk's queries, keys or values in shared memory. The padding puts the eight rows of an `mma` operand in different
// banks.
template <int kDim>
struct Tile {
  static constexpr int kLanes = kDim / 8;
  Vector<Element, 8> vecs[kChunk][kLanes + 1];

  WS_DEVICE float operator()(int token, int column) const {
    return to_float(reinterpret_cast<const Element*>(vecs[token])[column]);
  }
  WS_DEVICE uint32 pair(int token, int column) const {
    return reinterpret_cast<const uint32*>(vecs[token])[column / 2];
  }

  // Fills the tile with the causal convolution and SiLU. `inputs(token)` points to a token's channels, or is null
  // before the sequence. Absent tokens give zeros.
  template <bool kL2Norm, class Present, class Inputs>
  WS_DEVICE void convolve(const float* convolution, int first_channel, Present present, Inputs inputs) {
    const int vec = threadIdx.x % kLanes, channel = first_channel + 8 * vec;
    const auto weights = Vector<float, 8 * kConvKernel>::load(convolution + channel * kConvKernel);
    for (int token = threadIdx.x / kLanes; token < kChunk; token += kThreads / kLanes) {
      float mixed[8] = {}, squares = 0.0f;
#pragma unroll
      for (int tap = 0; tap < kConvKernel; ++tap) {
        const Element* row = present(token) ? inputs(token - (kConvKernel - 1 - tap)) : nullptr;
        const auto values = row ? Vector<Element, 8>::load(row + channel) : Vector<Element, 8>{};
#pragma unroll
        for (int i = 0; i < 8; ++i) mixed[i] = fmaf(weights[i * kConvKernel + tap], values[i], mixed[i]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        mixed[i] = silu(mixed[i]);
        squares = fmaf(mixed[i], mixed[i], squares);
      }
      if constexpr (kL2Norm) {
        const float factor = fast_rsqrt(warp_sum<kLanes>(squares) + kL2NormEpsilon);
#pragma unroll
        for (int i = 0; i < 8; ++i) mixed[i] *= factor;
      }
      vecs[token][vec] = Vector<Element, 8>::of(mixed);
    }
  }
};

struct alignas(16) Square {
  float rows[kChunk][kChunk + 4];

  WS_DEVICE float* operator[](int row) { return rows[row]; }
};

// A warp sets rows `first` to `first + 15` of `square` to `finish(row, column, rows[row] . keys[column])`.
template <class Finish>
WS_DEVICE void dot_keys(Square& square, const Tile<kHeadDimK>& rows, const Tile<kHeadDimK>& keys, int first,
                        Finish finish) {
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2, row = first + quad;
  float acc[kChunk / 8][4] = {};
  for (int depth = pair; depth < kHeadDimK; depth += 16) {
    const uint32 left[4] = {rows.pair(row, depth), rows.pair(row + 8, depth), rows.pair(row, depth + 8),
                            rows.pair(row + 8, depth + 8)};
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile)
      mma<Element>(acc[tile], left, {keys.pair(8 * tile + quad, depth), keys.pair(8 * tile + quad, depth + 8)});
  }
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const int token = row + i % 4 / 2 * 8, earlier = i / 4 * 8 + pair + i % 2;
    square[token][earlier] = finish(token, earlier, acc[i / 4][i % 4]);
  }
}

// A warp replaces L, of which it reads only what lies below the diagonal, by (1 + L)^-1 diag(`beta`).
WS_DEVICE void invert(Square& square, float beta) {
  float column[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    column[row] = row == lane_index() ? beta : 0.0f;
#pragma unroll
    for (int i = 0; i < row; ++i) column[row] = fmaf(-square[row][i], column[i], column[row]);
    sync_warp();
    square[row][lane_index()] = column[row];
  }
}

// `all_operands` is [gridDim.x, value heads]. The grid may have more chunks than the batch.
extern "C" __global__ void __launch_bounds__(kThreads)
    delta_chunks(const Element* projected, Weights layer, State state, Batch batch, ChunkOperands* all_operands) {
  pdl_wait_and_launch();
  const Head head = {static_cast<int>(blockIdx.y)};
  const int chunk = blockIdx.x;
  const auto before = batch.skip_sequences([&](int, int end) { return end <= chunk; });
  if (before.sequences >= batch.sequences) return;
  const Span span = batch.span(before.sequences);
  const int slot = batch.slots[before.sequences], start = span.chunk_start(chunk - before.chunks);
  const auto present = [&](int token) { return span.has(start + token); };
  const auto inputs = [&](int token) {
    return start + token < 0 ? nullptr : span.inputs(projected, state, slot, start + token);
  };

  // `log2_decays` is the log2 of the decay from the start of the chunk up to each token.
  __shared__ float betas[kChunk], log2_decays[kChunk];
  if (warp_index() == 0) {
    constexpr float kForgotten =
        -40.0f;  // anything less forgets as much, and would cost the differences their precision
    const int token = lane_index();
    float sum = present(token) ? ws::max(Gates(layer, head).log2_decay(inputs(token), head), kForgotten) : 0.0f;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float below = shuffle(sum, (token - distance) & (kWarp - 1));
      if (token >= distance) sum += below;
    }
    log2_decays[token] = sum;
    betas[token] = present(token) ? Gates::beta(inputs(token), head) : 0.0f;
  }
  __shared__ Tile<kHeadDimK> queries, keys;
  __shared__ Tile<kHeadDimV> values;
  queries.convolve<true>(layer.convolution, head.query(), present, inputs);
  keys.convolve<true>(layer.convolution, head.key(), present, inputs);
  values.convolve<false>(layer.convolution, head.value(), present, inputs);
  sync_block();

  __shared__ Square t, attention;
  const auto between = [&](int token, int earlier) { return fast_exp2(log2_decays[token] - log2_decays[earlier]); };
  const bool of_keys = warp_index() < 2;
  dot_keys(of_keys ? t : attention, of_keys ? keys : queries, keys, warp_index() % 2 * 16,
           [&](int token, int earlier, float sum) {
             return earlier > token ? 0.0f : sum * between(token, earlier) * (of_keys ? betas[token] : 1.0f);
           });
  sync_block();
  if (warp_index() == 0) invert(t, betas[lane_index()]);

  ChunkOperands& operands = all_operands[int64{chunk} * kValueHeads + head.index];
  operands.values.fill<kThreads>([&](int column, int token) { return values(token, column); });
  operands.negated_keys.fill<kThreads>(
      [&](int token, int column) { return -fast_exp2(log2_decays[token]) * keys(token, column); });
  operands.queries.fill<kThreads>(
      [&](int token, int column) { return fast_exp2(log2_decays[token]) * queries(token, column); });
  operands.keys.fill<kThreads>([&](int column, int token) { return between(kChunk - 1, token) * keys(token, column); });
  operands.attention.fill<kThreads>([&](int token, int earlier) { return attention[token][earlier]; });
  if (threadIdx.x == 0) operands.decay = fast_exp2(log2_decays[kChunk - 1]);
  sync_block();
  operands.t.fill<kThreads>([&](int token, int earlier) { return t[token][earlier]; });
  operands.t_residual.fill<kThreads>(
      [&](int token, int earlier) { return t[token][earlier] - to_float(from_float<Element>(t[token][earlier])); });
}
