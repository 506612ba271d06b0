// The half of a Gated DeltaNet prefill that needs no memory: the convolution, the gates, and each chunk's operands.
//
// A block owns one chunk of one value head. Its four warps share out the products of keys with keys and with queries.
// Then one inverts the chunk's triangular system, in FP32 with a column a lane.
#include "chunk.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
static_assert(kThreads == 4 * kWarp);

// The padding puts the eight rows of an `mma` operand in different banks.
template <int kWidth>
struct Tile {
  static constexpr int kLanes = kWidth / 8;
  Vector<Element, 8> pieces[kChunk][kLanes + 1];

  WS_DEVICE float operator()(int token, int column) const {
    return to_float(reinterpret_cast<const Element*>(pieces[token])[column]);
  }
  WS_DEVICE uint32 pair(int token, int column) const {
    return reinterpret_cast<const uint32*>(pieces[token])[column / 2];
  }

  // `inputs(token)` points to a token's channels, or is null before the sequence. Absent tokens give zeros.
  template <bool kUnitLength, class Present, class Inputs>
  WS_DEVICE void convolve(const float* convolution, int first_channel, Present present, Inputs inputs) {
    const int piece = threadIdx.x % kLanes, channel = first_channel + 8 * piece;
    const auto weights = Vector<float, 8 * kTaps>::load(convolution + channel * kTaps);
    for (int token = threadIdx.x / kLanes; token < kChunk; token += kThreads / kLanes) {
      float mixed[8] = {}, squares = 0.0f;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const Element* row = present(token) ? inputs(token - (kTaps - 1 - tap)) : nullptr;
        const auto values = row ? Vector<Element, 8>::load(row + channel) : Vector<Element, 8>{};
#pragma unroll
        for (int i = 0; i < 8; ++i) mixed[i] = fmaf(weights[i * kTaps + tap], values[i], mixed[i]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        mixed[i] = silu(mixed[i]);
        squares = fmaf(mixed[i], mixed[i], squares);
      }
      if constexpr (kUnitLength) {
        const float factor = fast_rsqrt(warp_sum<kLanes>(squares) + kLengthEpsilon);
#pragma unroll
        for (int i = 0; i < 8; ++i) mixed[i] *= factor;
      }
      pieces[token][piece] = Vector<Element, 8>::of(mixed);
    }
  }
};

struct alignas(16) Square {
  float rows[kChunk][kChunk + 4];

  WS_DEVICE float* operator[](int row) { return rows[row]; }
};

// A warp sets rows `first` to `first + 15` of `square` to `finish(row, column, rows[row] . keys[column])`.
template <class Finish>
WS_DEVICE void overlap(Square& square, const Tile<kKeyWidth>& rows, const Tile<kKeyWidth>& keys, int first,
                       Finish finish) {
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2, row = first + quad;
  float sums[kChunk / 8][4] = {};
  for (int depth = pair; depth < kKeyWidth; depth += 16) {
    const uint32 left[4] = {rows.pair(row, depth), rows.pair(row + 8, depth), rows.pair(row, depth + 8),
                            rows.pair(row + 8, depth + 8)};
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile)
      mma<Element>(sums[tile], left, {keys.pair(8 * tile + quad, depth), keys.pair(8 * tile + quad, depth + 8)});
  }
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const int token = row + i % 4 / 2 * 8, earlier = i / 4 * 8 + pair + i % 2;
    square[token][earlier] = finish(token, earlier, sums[i / 4][i % 4]);
  }
}

// A warp replaces L, of which it reads only what lies below the diagonal, by (1 + L)^-1 diag(`strength`).
WS_DEVICE void invert(Square& square, float strength) {
  float column[kChunk];
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    column[row] = row == lane_index() ? strength : 0.0f;
#pragma unroll
    for (int i = 0; i < row; ++i) column[row] = fmaf(-square[row][i], column[i], column[row]);
    sync_warp();
    square[row][lane_index()] = column[row];
  }
}

// `packets` is [gridDim.x, value heads]. The grid may have more chunks than the batch.
extern "C" __global__ void __launch_bounds__(kThreads)
    delta_chunks(const Element* projected, Tables tables, State state, Batch batch, Packet* packets) {
  pdl_wait_and_launch();
  const Head head = {static_cast<int>(blockIdx.y)};
  const int chunk = blockIdx.x;
  const auto before = batch.pass([&](int, int end) { return end <= chunk; });
  if (before.sequences >= batch.sequences) return;
  const Run run = batch.run(before.sequences);
  const int slot = batch.slots[before.sequences], start = run.chunk_start(chunk - before.chunks);
  const auto present = [&](int token) { return run.has(start + token); };
  const auto inputs = [&](int token) {
    return start + token < 0 ? nullptr : run.inputs(projected, state, slot, start + token);
  };

  // `faded` is the log2 of what is left of the old memory after each token.
  __shared__ float strengths[kChunk], faded[kChunk];
  if (warp_index() == 0) {
    constexpr float kForgotten = -40.0f;  // as good as any less, which would cost the differences their precision
    const int token = lane_index();
    float sum = present(token) ? ws::max(Gates(tables, head).log2_decay(inputs(token), head), kForgotten) : 0.0f;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float below = shuffle(sum, (token - distance) & (kWarp - 1));
      if (token >= distance) sum += below;
    }
    faded[token] = sum;
    strengths[token] = present(token) ? Gates::strength(inputs(token), head) : 0.0f;
  }
  __shared__ Tile<kKeyWidth> queries, keys;
  __shared__ Tile<kValueWidth> values;
  queries.convolve<true>(tables.convolution, head.query(), present, inputs);
  keys.convolve<true>(tables.convolution, head.key(), present, inputs);
  values.convolve<false>(tables.convolution, head.value(), present, inputs);
  sync_block();

  __shared__ Square solver, attention;
  const auto between = [&](int token, int earlier) { return fast_exp2(faded[token] - faded[earlier]); };
  const bool of_keys = warp_index() < 2;
  overlap(of_keys ? solver : attention, of_keys ? keys : queries, keys, warp_index() % 2 * 16,
          [&](int token, int earlier, float sum) {
            return earlier > token ? 0.0f : sum * between(token, earlier) * (of_keys ? strengths[token] : 1.0f);
          });
  sync_block();
  if (warp_index() == 0) invert(solver, strengths[lane_index()]);

  Packet& packet = packets[int64{chunk} * kValueHeads + head.index];
  packet.values.fill<kThreads>([&](int column, int token) { return values(token, column); });
  packet.probes.fill<kThreads>([&](int token, int column) { return -fast_exp2(faded[token]) * keys(token, column); });
  packet.queries.fill<kThreads>(
      [&](int token, int column) { return fast_exp2(faded[token]) * queries(token, column); });
  packet.keys.fill<kThreads>([&](int column, int token) { return between(kChunk - 1, token) * keys(token, column); });
  packet.attention.fill<kThreads>([&](int token, int earlier) { return attention[token][earlier]; });
  if (threadIdx.x == 0) packet.decay = fast_exp2(faded[kChunk - 1]);
  sync_block();
  packet.solver.fill<kThreads>([&](int token, int earlier) { return solver[token][earlier]; });
  packet.solver_rest.fill<kThreads>([&](int token, int earlier) {
    return solver[token][earlier] - to_float(from_float<Element>(solver[token][earlier]));
  });
}
