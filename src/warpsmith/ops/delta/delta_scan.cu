// The half of a Gated DeltaNet prefill that goes in order: the products of chunk.cuh, and the gated norm.
//
// A block owns one value head of one sequence, and a warp 16 rows of its memory, which stay in FP32 accumulators from
// the first chunk to the last. Rows of memory never meet, and each product's result is the left side of the next as it
// lies in registers. So warps exchange nothing but their outputs, for the norm.
#include "chunk.cuh"

using namespace ws;

constexpr int kThreads = kValueWidth / 16 * kWarp;
constexpr int kPacketWords = sizeof(Packet) / sizeof(uint128);

// A warp's 16 rows of a matrix, as the sums of `mma`.
template <int kWidth>
struct Band {
  float sums[kWidth / 8][4];

  // Calls `visit(value, its place)` for each of this lane's values, in a whole head's matrix with these strides.
  template <int kRowStride, int kColumnStride, class Visit>
  WS_DEVICE void each(float* matrix, Visit visit) {
    matrix += (warp_index() * 16 + lane_index() / 4) * kRowStride + lane_index() % 4 * 2 * kColumnStride;
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i)
      visit(sums[i / 4][i % 4], matrix[i % 4 / 2 * 8 * kRowStride + (i / 4 * 8 + i % 2) * kColumnStride]);
  }

  WS_DEVICE void load(float* matrix) {
    each<kWidth, 1>(matrix, [](float& value, float stored) { value = stored; });
  }
  template <int kRowStride = kWidth, int kColumnStride = 1>
  WS_DEVICE void store(float* matrix) {
    each<kRowStride, kColumnStride>(matrix, [](float value, float& stored) { stored = value; });
  }

  WS_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i / 4][i % 4] *= factor;
  }

  template <int kDepth>
  WS_DEVICE void add_product(const Band<kDepth>& left, const Operand<kWidth, kDepth>& right) {
#pragma unroll
    for (int step = 0; step < kDepth / 32; ++step) {
      uint32 rounded[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* pair = &left.sums[4 * step + i / 2][i % 2 * 2];
        rounded[i / 4][i % 4] = pack<Element>(pair[0], pair[1]);
      }
#pragma unroll
      for (int tile = 0; tile < kWidth / 8; ++tile) {
        const uint128 words = load_shared(&right.words[tile][step][lane_index()]);
        mma<Element>(sums[tile], rounded[0], {words.word[0], words.word[1]});
        mma<Element>(sums[tile], rounded[1], {words.word[2], words.word[3]});
      }
    }
  }
};

WS_DEVICE Band<kChunk> own_rows(const Operand<kValueWidth, kChunk>& values) {
  Band<kChunk> band;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint128 words = load_shared(&values.words[2 * warp_index() + half][0][lane_index()]);
#pragma unroll
    for (int tile = 0; tile < kChunk / 8; ++tile) {
      const Pair pair = unpack<Element>(words.word[tile]);
      band.sums[tile][2 * half] = pair.low;
      band.sums[tile][2 * half + 1] = pair.high;
    }
  }
  return band;
}

// A thread's share of the next packet, which travels while this one is used.
struct Delivery {
  static constexpr int kWords = ceil_div(kPacketWords, kThreads);
  uint128 words[kWords] = {};

  WS_DEVICE static bool has(int i) { return i + 1 < kWords || i * kThreads + threadIdx.x < kPacketWords; }
  WS_DEVICE void load(const Packet* packet) {
    const uint128* first = reinterpret_cast<const uint128*>(packet) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      if (has(i)) words[i] = load_streaming(first + i * kThreads);
  }
  WS_DEVICE void store(Packet* packet) const {
    uint128* first = reinterpret_cast<uint128*>(packet) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      if (has(i)) store_shared(first + i * kThreads, words[i]);
  }
};

constexpr int kTokenStride = kValueWidth + 4;  // so that a warp writes to every bank once

struct Shared {
  Packet packet;
  float recalled[kChunk][kTokenStride];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// The norm gives a token to kLanes threads, each with two runs of 8 columns.
constexpr int kLanes = kThreads / kChunk;
using Eight = Vector<Element, 8>;
WS_DEVICE int own_column(int half) { return (half * kLanes + threadIdx.x % kLanes) * 8; }

WS_DEVICE void normalise_and_gate(const float* recalled, const float* gain, Eight (&gates)[2]) {
  Vector<float, 8> values[2];
  float squares = 0.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    values[half] = Vector<float, 8>::load(recalled + own_column(half));
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(values[half][i], values[half][i], squares);
  }
  const float factor = output_factor(warp_sum<kLanes>(squares));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto gains = Vector<float, 8>::load(gain + own_column(half));
    float gated[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) gated[i] = values[half][i] * factor * gains[i] * silu(gates[half][i]);
    gates[half] = Eight::of(gated);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    delta_scan(const Element* projected, Tables tables, State state, Batch batch, const Packet* packets, int rows,
               Element* output) {
  pdl_wait_and_launch();
  const Head head = {static_cast<int>(blockIdx.x)};
  const int sequence = blockIdx.y;
  const Run run = batch.run(sequence);
  if (run.chunks() == 0) return;
  packets += int64{batch.pass([&](int other, int) { return other < sequence; }).chunks} * kValueHeads + head.index;
  Delivery next;
  next.load(packets);

  const int slot = batch.slots[sequence];
  Band<kKeyWidth> memory = {};
  if (run.start > 0) memory.load(state.memory(slot, head, 0));
  const auto keep = [&](int target, int stop) {
    memory.store(state.memory(target, head, 0));
    for (int i = threadIdx.x; i < kHeadChannels; i += kThreads) {
      if (!head.records(i)) continue;
      Element inputs[kTaps];  // all loads first, so that they make one round trip
#pragma unroll
      for (int age = 0; age < kTaps; ++age)
        inputs[age] = run.inputs(projected, state, slot, ws::max(stop - 1 - age, 0))[head.channel(i)];
#pragma unroll
      for (int age = 0; age < kTaps; ++age)
        if (age < stop) state.recent(target, stop - 1 - age)[head.channel(i)] = inputs[age];
    }
  };

  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Packet& packet = shared.packet;
  const int token = threadIdx.x / kLanes, last_row = batch.starts[batch.sequences] - 1;
  for (int chunk = 0; chunk < run.chunks(); ++chunk) {
    next.store(&shared.packet);
    sync_block();
    if (chunk + 1 < run.chunks()) next.load(packets + int64{chunk + 1} * kValueHeads);
    const int start = run.chunk_start(chunk), last = start + kChunk - 1;
    const int snapshot = batch.snapshots && run.has(last) ? batch.snapshots[run.row(last)] : -1;
    const bool present = run.has(start + token);
    const int64 row = run.row(present ? start + token : run.start);
    Eight gated[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      gated[half] = Eight::load(projected + row * kColumns + head.gate() + own_column(half));

    Band<kChunk> surprises = own_rows(packet.values), writes = {}, recalled = {};
    surprises.add_product(memory, packet.probes);
    recalled.add_product(memory, packet.queries);
    writes.add_product(surprises, packet.solver);
    writes.add_product(surprises, packet.solver_rest);
    recalled.add_product(writes, packet.attention);
    recalled.store<1, kTokenStride>(shared.recalled[0]);
    memory.scale(packet.decay);
    memory.add_product(writes, packet.keys);
    sync_block();

    normalise_and_gate(shared.recalled[token], tables.gain, gated);
    const int64 end = !present ? row : row == last_row ? rows : row + 1;  // further rows repeat the batch's last
    for (int64 copy = row; copy < end; ++copy) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        gated[half].store(output + copy * kValues + head.index * kValueWidth + own_column(half));
    }
    if (snapshot >= 0) keep(snapshot, last + 1);
  }
  keep(slot, run.stop);
}
