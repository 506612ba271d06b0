// The half of a Gated DeltaNet prefill that goes in order: the products of chunk.cuh, and the gated norm.
//
// A block owns one value head of one sequence, and a warp 16 rows of its state, which stay in FP32 accumulators from
// the first chunk to the last. Rows of the state never interact, and each product's result is the A operand of the next
// as it lies in registers. So warps exchange nothing but their outputs, for the norm.
#include "chunk.cuh"

using namespace ws;

constexpr int kThreads = kHeadDimV / 16 * kWarp;
constexpr int kOperandsWords = sizeof(ChunkOperands) / sizeof(uint128);

// A warp's 16 rows of a matrix, as `mma` accumulators.
template <int kDim>
struct Fragment {
  float acc[kDim / 8][4];

  // Calls `visit(value, its place)` for each of this lane's values, in a whole head's matrix with these strides.
  template <int kRowStride, int kColumnStride, class Visit>
  WS_DEVICE void each(float* matrix, Visit visit) {
    matrix += (warp_index() * 16 + lane_index() / 4) * kRowStride + lane_index() % 4 * 2 * kColumnStride;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i)
      visit(acc[i / 4][i % 4], matrix[i % 4 / 2 * 8 * kRowStride + (i / 4 * 8 + i % 2) * kColumnStride]);
  }

  WS_DEVICE void load(float* matrix) {
    each<kDim, 1>(matrix, [](float& value, float stored) { value = stored; });
  }
  template <int kRowStride = kDim, int kColumnStride = 1>
  WS_DEVICE void store(float* matrix) {
    each<kRowStride, kColumnStride>(matrix, [](float value, float& stored) { stored = value; });
  }

  WS_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) acc[i / 4][i % 4] *= factor;
  }

  WS_DEVICE void apply(const Update& update) {
    const float *u = update.u + warp_index() * 16 + lane_index() / 4, *key = update.key + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i)
      acc[i / 4][i % 4] = fmaf(key[i / 4 * 8 + i % 2], u[i % 4 / 2 * 8], acc[i / 4][i % 4] * update.decay);
  }

  template <int kDepth>
  WS_DEVICE void add_product(const Fragment<kDepth>& left, const Operand<kDim, kDepth>& right) {
#pragma unroll
    for (int step = 0; step < kDepth / 32; ++step) {
      uint32 rounded[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = &left.acc[4 * step + i / 2][i % 2 * 2];
        rounded[i / 4][i % 4] = pack<Element>(pair[0], pair[1]);
      }
#pragma unroll
      for (int tile = 0; tile < kDim / 8; ++tile) {
        const uint128 words = load_shared(&right.words[tile][step][lane_index()]);
        mma<Element>(acc[tile], rounded[0], {words.word[0], words.word[1]});
        mma<Element>(acc[tile], rounded[1], {words.word[2], words.word[3]});
      }
    }
  }
};

WS_DEVICE Fragment<kChunk> warp_rows(const Operand<kHeadDimV, kChunk>& values) {
  Fragment<kChunk> fragment;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint128 words = load_shared(&values.words[2 * warp_index() + half][0][lane_index()]);
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile) {
      const Pair pair = unpack<Element>(words.word[tile]);
      fragment.acc[tile][2 * half] = pair.low;
      fragment.acc[tile][2 * half + 1] = pair.high;
    }
  }
  return fragment;
}

// A thread's share of the next chunk's operands, which is in flight while this chunk's are used.
struct Prefetch {
  static constexpr int kWords = ceil_div(kOperandsWords, kThreads);
  uint128 words[kWords] = {};

  WS_DEVICE static bool has(int i) { return i + 1 < kWords || i * kThreads + threadIdx.x < kOperandsWords; }
  WS_DEVICE void load(const ChunkOperands* operands) {
    const uint128* first = reinterpret_cast<const uint128*>(operands) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      if (has(i)) words[i] = load_streaming(first + i * kThreads);
  }
  WS_DEVICE void store(ChunkOperands* operands) const {
    uint128* first = reinterpret_cast<uint128*>(operands) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      if (has(i)) store_shared(first + i * kThreads, words[i]);
  }
};

constexpr int kTokenStride = kHeadDimV + 4;  // so that a warp writes to every bank once

struct SharedStorage {
  ChunkOperands operands;
  float o[kChunk][kTokenStride];
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

// The norm gives a token to kLanes threads, each with two vectors of 8 columns.
constexpr int kLanes = kThreads / kChunk;
using Vec8 = Vector<Element, 8>;
WS_DEVICE int thread_column(int half) { return (half * kLanes + threadIdx.x % kLanes) * 8; }

WS_DEVICE void normalise_and_gate(const float* o, const float* norm_weight, Vec8 (&gates)[2]) {
  Vector<float, 8> values[2];
  float squares = 0.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    values[half] = Vector<float, 8>::load(o + thread_column(half));
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(values[half][i], values[half][i], squares);
  }
  const float factor = output_factor(warp_sum<kLanes>(squares));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto weights = Vector<float, 8>::load(norm_weight + thread_column(half));
    float gated[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) gated[i] = values[half][i] * factor * weights[i] * output_gate(gates[half][i]);
    gates[half] = Vec8::of(gated);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    delta_scan(const Element* projected, Weights layer, State state, Batch batch, const ChunkOperands* all_operands,
               int rows, Element* output) {
  pdl_wait_and_launch();
  const Head head = {static_cast<int>(blockIdx.x)};
  const int sequence = blockIdx.y;
  const Span span = batch.span(sequence);
  if (span.chunks() == 0) return;
  all_operands +=
      int64{batch.skip_sequences([&](int other, int) { return other < sequence; }).chunks} * kValueHeads + head.index;
  Prefetch next;
  next.load(all_operands);

  const int slot = batch.slots[sequence];
  Fragment<kHeadDimK> S = {};
  if (span.start > 0) S.load(state.ssm_state(slot, head, 0));
  const int accepted = state.accepted(slot, head, span.start);
#pragma unroll 1
  for (int draft = 0; draft < accepted; ++draft) S.apply(state.log(slot, head)[draft]);
  const auto store_state = [&](int target, int stop) {
    S.store(state.ssm_state(target, head, 0));
    if (threadIdx.x == 0) state.length(target, head) = stop;
    for (int i = threadIdx.x; i < kHeadChannels; i += kThreads) {
      if (!head.writes_conv_state(i)) continue;
      Element inputs[kConvKernel];  // all loads first, so that they make one round trip
#pragma unroll
      for (int age = 0; age < kConvKernel; ++age)
        inputs[age] = span.inputs(projected, state, slot, ws::max(stop - 1 - age, 0))[head.channel(i)];
#pragma unroll
      for (int age = 0; age < kConvKernel; ++age)
        if (age < stop) state.conv_state(target, stop - 1 - age)[head.channel(i)] = inputs[age];
    }
  };

  SharedStorage& shared = *static_cast<SharedStorage*>(dynamic_shared());
  const ChunkOperands& operands = shared.operands;
  const int token = threadIdx.x / kLanes, last_row = batch.cu_seqlens_q[batch.sequences] - 1;
  for (int chunk = 0; chunk < span.chunks(); ++chunk) {
    next.store(&shared.operands);
    sync_block();
    if (chunk + 1 < span.chunks()) next.load(all_operands + int64{chunk + 1} * kValueHeads);
    const int start = span.chunk_start(chunk), last = start + kChunk - 1;
    const int snapshot = batch.snapshots && span.has(last) ? batch.snapshots[span.row(last)] : -1;
    const bool present = span.has(start + token);
    const int64 row = span.row(present ? start + token : span.start);
    Vec8 gated[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      gated[half] = Vec8::load(projected + row * kColumns + head.gate() + thread_column(half));

    Fragment<kChunk> delta = warp_rows(operands.values), u = {}, o = {};
    delta.add_product(S, operands.negated_keys);  // delta = V - S @ K^T
    o.add_product(S, operands.queries);           // O = S @ Q^T
    u.add_product(delta, operands.t);             // U = delta @ T^T
    u.add_product(delta, operands.t_residual);
    o.add_product(u, operands.attention);  // O += U @ A^T
    o.store<1, kTokenStride>(shared.o[0]);
    S.scale(operands.decay);
    S.add_product(u, operands.keys);  // S = decay * S + U @ K
    sync_block();

    normalise_and_gate(shared.o[token], layer.norm_weight, gated);
    const int64 end = !present ? row : row == last_row ? rows : row + 1;  // further rows repeat the batch's last
    for (int64 copy = row; copy < end; ++copy) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        gated[half].store(output + copy * kValues + head.index * kHeadDimV + thread_column(half));
    }
    if (snapshot >= 0) store_state(snapshot, last + 1);
  }
  store_state(slot, span.stop);
}
