// A decode step of a Gated DeltaNet layer in one launch: the convolution, the delta rule and the gated norm.
//
// A block owns one value head of one sequence, because the norm spans a head. The head's state, 64 KB at full size, is
// read once into registers and written once. Only `projected` comes from the previous kernel, so the state and the
// convolution's older terms are loaded before the PDL wait. After it come one trip to L2 and two barriers.
#include "layer.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kLanes = 8;  // that share a row of the state, and together load 128 contiguous bytes
constexpr int kRowGroups = kThreads / kLanes;
constexpr int kRows = kHeadDimV / kRowGroups;  // for each group of lanes
constexpr int kThreadChannels = ceil_div(kHeadChannels, kThreads);

// A lane's part of a query, a key or a row of the state.
struct RowFragment {
  static constexpr int kVecs = kHeadDimK / (4 * kLanes);
  Vector<float, 4 * kVecs> values;

  WS_DEVICE static int vec_index(int i) { return i * kLanes + threadIdx.x % kLanes; }

  template <class Load>
  WS_DEVICE static RowFragment of(const float* row, Load load) {
    RowFragment fragment;
#pragma unroll
    for (int i = 0; i < kVecs; ++i)
      fragment.values.chunk[i] = load(reinterpret_cast<const uint128*>(row) + vec_index(i));
    return fragment;
  }

  WS_DEVICE void store(float* row) const {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) reinterpret_cast<uint128*>(row)[vec_index(i)] = values.chunk[i];
  }

  WS_DEVICE float dot(const RowFragment& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) sum = fmaf(values[i], other.values[i], sum);
    return warp_sum<kLanes>(sum);
  }

  WS_DEVICE void blend(float kept, const RowFragment& other, float added) {
#pragma unroll
    for (int i = 0; i < 4 * kVecs; ++i) values.word(i) = as_bits(fmaf(other.values[i], added, values[i] * kept));
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    delta_step(const Element* projected, Weights layer, State state, const int* positions, const int* slots,
               Element* output) {
  const Head head = {static_cast<int>(blockIdx.x)};
  const int64 sequence = blockIdx.y;
  const int position = positions[sequence], thread = threadIdx.x;
  projected += sequence * kColumns;
  output += sequence * kValues + head.index * kHeadDimV;
  if (position < 0) {
    pdl_wait_and_launch();
    if (thread < kHeadDimV) output[thread] = {};
    return;
  }

  const int slot = slots[sequence];
  const auto row = [&](int i) { return i * kRowGroups + thread / kLanes; };
  RowFragment S[kRows] = {};
  if (position > 0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      S[i] = RowFragment::of(state.ssm_state(slot, head, row(i)), [](const uint128* at) { return load_streaming(at); });
  }

  // Other heads read the same older inputs. The new one takes the place of one that none of them needs.
  const auto channel_of = [&](int i) { return ws::min(i * kThreads + thread, kHeadChannels - 1); };
  float older[kThreadChannels] = {}, weight[kThreadChannels];
#pragma unroll
  for (int i = 0; i < kThreadChannels; ++i) {
    const int channel = head.channel(channel_of(i));
    const float* newest = layer.convolution + (channel + 1) * kConvKernel - 1;
    weight[i] = *newest;
#pragma unroll
    for (int age = kConvKernel - 1; age > 0; --age)
      if (age <= position)
        older[i] = fmaf(newest[-age], to_float(state.conv_state(slot, position - age)[channel]), older[i]);
  }
  const Gates gates(layer, head);
  const float norm_weight = layer.norm_weight[thread % kHeadDimV];
  pdl_wait_and_launch();

  Element inputs[kThreadChannels];
#pragma unroll
  for (int i = 0; i < kThreadChannels; ++i) inputs[i] = projected[head.channel(channel_of(i))];
  const float decay = fast_exp2(gates.log2_decay(projected, head)), beta = Gates::beta(projected, head);
  const float gate = norm_weight * output_gate(to_float(projected[head.gate() + thread % kHeadDimV]));

  __shared__ uint128 staged[kHeadChannels / 4];
  float* mixed = reinterpret_cast<float*>(staged);
#pragma unroll
  for (int i = 0; i < kThreadChannels; ++i) {
    if (i * kThreads + thread >= kHeadChannels) break;
    mixed[channel_of(i)] = silu(fmaf(weight[i], to_float(inputs[i]), older[i]));
    if (head.writes_conv_state(channel_of(i)))
      state.conv_state(slot, position)[head.channel(channel_of(i))] = inputs[i];
  }
  sync_block();

  // S @ k and S @ q both take the old state, so neither waits for the update.
  const auto from_shared = [](const uint128* at) { return load_shared(at); };
  const RowFragment query = RowFragment::of(mixed, from_shared), key = RowFragment::of(mixed + kHeadDimK, from_shared);
  const float query_factor = fast_rsqrt(query.dot(query) + kL2NormEpsilon);
  const float key_factor = fast_rsqrt(key.dot(key) + kL2NormEpsilon), overlap = query.dot(key);
  __shared__ float o[kHeadDimV];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float delta = mixed[2 * kHeadDimK + row(i)] - decay * key_factor * S[i].dot(key);
    const float u = beta * delta * key_factor;
    const float result = query_factor * fmaf(u, overlap, decay * S[i].dot(query));
    if (thread % kLanes == 0) o[row(i)] = result;
    S[i].blend(decay, key, u);  // S = decay * S + beta * delta * k
    S[i].store(state.ssm_state(slot, head, row(i)));
  }
  sync_block();

  if (thread >= kHeadDimV) return;
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeadDimV; i += kWarp) squares = fmaf(o[i + lane_index()], o[i + lane_index()], squares);
  output[thread] = from_float<Element>(o[thread] * output_factor(warp_sum(squares)) * gate);
}
