// A decode step of a Gated DeltaNet layer in one launch: the convolution, the delta rule and the gated norm.
//
// A block owns one value head of one sequence, because the norm spans a head. The head's memory, 64 KB at full size,
// is read once into registers and written once. Only `projected` comes from the previous kernel, so the memory and
// the convolution's older terms are in hand before the wait; after it come one trip to L2 and two barriers.
#include "layer.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kLanes = 8;  // share a row of memory, in pieces that make a whole line together
constexpr int kTeams = kThreads / kLanes;
constexpr int kRows = kValueWidth / kTeams;  // of a team
constexpr int kOwnChannels = ceil_div(kHeadChannels, kThreads);

// A lane's share of a query, a key or a row of memory.
struct Share {
  static constexpr int kPieces = kKeyWidth / (4 * kLanes);
  Vector<float, 4 * kPieces> values;

  WS_DEVICE static int piece(int i) { return i * kLanes + threadIdx.x % kLanes; }

  template <class Load>
  WS_DEVICE static Share of(const float* row, Load load) {
    Share share;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) share.values.piece[i] = load(reinterpret_cast<const uint128*>(row) + piece(i));
    return share;
  }

  WS_DEVICE void store(float* row) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) reinterpret_cast<uint128*>(row)[piece(i)] = values.piece[i];
  }

  WS_DEVICE float dot(const Share& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) sum = fmaf(values[i], other.values[i], sum);
    return warp_sum<kLanes>(sum);
  }

  WS_DEVICE void blend(float kept, const Share& other, float added) {
#pragma unroll
    for (int i = 0; i < 4 * kPieces; ++i) values.word(i) = as_bits(fmaf(other.values[i], added, values[i] * kept));
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    delta_step(const Element* projected, Tables tables, State state, const int* positions, const int* slots,
               Element* output) {
  const Head head = {static_cast<int>(blockIdx.x)};
  const int64 sequence = blockIdx.y;
  const int position = positions[sequence], thread = threadIdx.x;
  projected += sequence * kColumns;
  output += sequence * kValues + head.index * kValueWidth;
  if (position < 0) {
    pdl_wait_and_launch();
    if (thread < kValueWidth) output[thread] = {};
    return;
  }

  const int slot = slots[sequence];
  const auto row = [&](int i) { return i * kTeams + thread / kLanes; };
  Share memory[kRows] = {};
  if (position > 0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      memory[i] = Share::of(state.memory(slot, head, row(i)), [](const uint128* at) { return load_streaming(at); });
  }

  // Other heads read the same older inputs. The new one takes the place of one that none of them needs.
  const auto own = [&](int i) { return ws::min(i * kThreads + thread, kHeadChannels - 1); };
  float older[kOwnChannels] = {}, weight[kOwnChannels];
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) {
    const int channel = head.channel(own(i));
    const float* newest = tables.convolution + (channel + 1) * kTaps - 1;
    weight[i] = *newest;
#pragma unroll
    for (int age = kTaps - 1; age > 0; --age)
      if (age <= position)
        older[i] = fmaf(newest[-age], to_float(state.recent(slot, position - age)[channel]), older[i]);
  }
  const Gates gates(tables, head);
  const float gain = tables.gain[thread % kValueWidth];
  pdl_wait_and_launch();

  Element inputs[kOwnChannels];
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) inputs[i] = projected[head.channel(own(i))];
  const float decay = fast_exp2(gates.log2_decay(projected, head)), strength = Gates::strength(projected, head);
  const float gate = gain * silu(to_float(projected[head.gate() + thread % kValueWidth]));

  __shared__ uint128 staged[kHeadChannels / 4];
  float* mixed = reinterpret_cast<float*>(staged);
#pragma unroll
  for (int i = 0; i < kOwnChannels; ++i) {
    if (i * kThreads + thread >= kHeadChannels) break;
    mixed[own(i)] = silu(fmaf(weight[i], to_float(inputs[i]), older[i]));
    if (head.records(own(i))) state.recent(slot, position)[head.channel(own(i))] = inputs[i];
  }
  sync_block();

  // Both products take the old memory, so neither waits for the update.
  const auto from_shared = [](const uint128* at) { return load_shared(at); };
  const Share query = Share::of(mixed, from_shared), key = Share::of(mixed + kKeyWidth, from_shared);
  const float query_factor = fast_rsqrt(query.dot(query) + kLengthEpsilon);
  const float key_factor = fast_rsqrt(key.dot(key) + kLengthEpsilon), overlap = query.dot(key);
  __shared__ float recalled[kValueWidth];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float surprise = mixed[2 * kKeyWidth + row(i)] - decay * key_factor * memory[i].dot(key);
    const float written = strength * surprise * key_factor;
    const float answer = query_factor * fmaf(written, overlap, decay * memory[i].dot(query));
    if (thread % kLanes == 0) recalled[row(i)] = answer;
    memory[i].blend(decay, key, written);
    memory[i].store(state.memory(slot, head, row(i)));
  }
  sync_block();

  if (thread >= kValueWidth) return;
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kValueWidth; i += kWarp)
    squares = fmaf(recalled[i + lane_index()], recalled[i + lane_index()], squares);
  output[thread] = from_float<Element>(recalled[thread] * output_factor(warp_sum(squares)) * gate);
}
