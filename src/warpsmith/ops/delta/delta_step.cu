// A decode step of a Gated DeltaNet layer in one launch: the convolution, the delta rule and the gated norm.
//
// A block owns one value head of one sequence, because the norm spans a head. The head's state, 64 KB at full size, is
// read once into registers and written once. Only `projected` comes from the previous kernel, so the state and the
// convolution's older terms are loaded before the PDL wait. After it come one trip to L2 and two barriers.
//
// Drafts follow the first token through the same registers, with the same arithmetic as in steps of their own. Only the
// state after the first token is stored. Each draft logs its update, and the next step replays those that were
// accepted.
#include "layer.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kMaxWidth = MAX_WIDTH;  // a sequence's rows: 1, or its last token and its drafts
constexpr int kLanes = 8;             // that share a row of the state, and together load 128 contiguous bytes
constexpr int kRowGroups = kThreads / kLanes;
constexpr int kRows = kHeadDimV / kRowGroups;  // for each group of lanes
constexpr int kThreadChannels = ceil_div(kHeadChannels, kThreads);
constexpr int kThreadOutputs = ceil_div(kMaxWidth * kHeadDimV, kThreads);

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

  WS_DEVICE static RowFragment from_shared(const float* row) {
    return of(row, [](const uint128* at) { return load_shared(at); });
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

// The row of the state that is this thread's `i`-th.
WS_DEVICE int row(int i) { return i * kRowGroups + threadIdx.x / kLanes; }

WS_DEVICE void replay(const Update* log, int accepted, RowFragment (&S)[kRows]) {
  if (accepted <= 0) return;
  __shared__ Update updates[kMaxDrafts];
  constexpr int kVecs = sizeof(Update) / sizeof(uint128);
  for (int i = threadIdx.x; i < accepted * kVecs; i += kThreads)
    reinterpret_cast<uint128*>(updates)[i] = reinterpret_cast<const uint128*>(log)[i];
  sync_block();
#pragma unroll 1
  for (const Update* update = updates; update < updates + accepted; ++update) {
    const RowFragment key = RowFragment::from_shared(update->key);
#pragma unroll
    for (int i = 0; i < kRows; ++i) S[i].blend(update->decay, key, update->u[row(i)]);
  }
}

// One channel's convolution. Other heads read the same older inputs, and new ones take places that none of them needs.
struct Convolution {
  int channel;
  float taps[kConvKernel], window[kConvKernel];

  WS_DEVICE void load(const Weights& layer, const State& state, int slot, int position) {
#pragma unroll
    for (int tap = 0; tap < kConvKernel; ++tap) {
      const int at = position - kConvKernel + tap;
      taps[tap] = layer.convolution[channel * kConvKernel + tap];
      window[tap] = tap > 0 && at >= 0 ? to_float(state.conv_state(slot, at)[channel]) : 0.0f;
    }
  }

  WS_DEVICE float push(Element input) {
    float sum = 0.0f;
#pragma unroll
    for (int tap = 0; tap < kConvKernel; ++tap) {
      window[tap] = tap + 1 < kConvKernel ? window[tap + 1] : to_float(input);
      sum = fmaf(taps[tap], window[tap], sum);
    }
    return sum;
  }
};

// A token's inputs to the delta rule.
struct alignas(16) Staged {
  float mixed[kHeadChannels];  // the query, the key and the value
  float gate[kHeadDimV];       // of the output, with the norm's weight
  float decay, beta;
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    delta_step(const Element* projected, Weights layer, State state, const int* positions, const int* slots,
               int batch_width, Element* output) {
  const Head head = {static_cast<int>(blockIdx.x)};
  const int64 sequence = blockIdx.y;
  const int width = kMaxWidth > 1 ? batch_width : 1, thread = threadIdx.x;
  positions += sequence * width;
  projected += sequence * width * kColumns;
  output += sequence * width * kValues + head.index * kHeadDimV + thread % kHeadDimV;
  const auto output_token = [&](int i) { return (i * kThreads + thread) / kHeadDimV; };

  const int position = positions[0];
  if (position < 0) {
    pdl_wait_and_launch();
    for (int i = 0; output_token(i) < width; ++i) output[output_token(i) * kValues] = {};
    return;
  }
  int tokens = 1;  // the rest are padding
#pragma unroll
  for (int t = 1; t < kMaxWidth; ++t) tokens += t < width && positions[t] >= 0;

  const int slot = slots[sequence];
  RowFragment S[kRows] = {};
  if (position > 0) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      S[i] = RowFragment::of(state.ssm_state(slot, head, row(i)), [](const uint128* at) { return load_streaming(at); });
  }
  const int accepted = state.accepted(slot, head, position);
  const auto channel_of = [&](int i) { return ws::min(i * kThreads + thread, kHeadChannels - 1); };
  Convolution convolutions[kThreadChannels];
#pragma unroll
  for (int i = 0; i < kThreadChannels; ++i) {
    convolutions[i].channel = head.channel(channel_of(i));
    convolutions[i].load(layer, state, slot, position);
  }
  const Gates gates(layer, head);
  const float norm_weight = layer.norm_weight[thread % kHeadDimV];
  replay(state.log(slot, head), accepted, S);
  pdl_wait_and_launch();

  const auto token = [&](int t) { return projected + ws::min(t, tokens - 1) * kColumns; };
  Element inputs[kThreadChannels][kMaxWidth], output_gates[kThreadOutputs];
#pragma unroll
  for (int i = 0; i < kThreadChannels * kMaxWidth; ++i)
    inputs[i / kMaxWidth][i % kMaxWidth] = token(i % kMaxWidth)[convolutions[i / kMaxWidth].channel];
#pragma unroll
  for (int i = 0; i < kThreadOutputs; ++i) output_gates[i] = token(output_token(i))[head.gate() + thread % kHeadDimV];
  const float log2_decay = gates.log2_decay(token(thread), head), beta = Gates::beta(token(thread), head);

  __shared__ Staged staged[kMaxWidth];
  if (thread < tokens) staged[thread].decay = fast_exp2(log2_decay), staged[thread].beta = beta;
#pragma unroll
  for (int i = 0; i < kThreadOutputs; ++i) {
    if (output_token(i) >= tokens) break;
    staged[output_token(i)].gate[thread % kHeadDimV] = norm_weight * output_gate(to_float(output_gates[i]));
  }
#pragma unroll
  for (int i = 0; i < kThreadChannels; ++i) {
#pragma unroll
    for (int t = 0; t < kMaxWidth; ++t) {
      if (i * kThreads + thread >= kHeadChannels || t >= tokens) break;
      staged[t].mixed[channel_of(i)] = silu(convolutions[i].push(inputs[i][t]));
      if (head.writes_conv_state(channel_of(i)))
        state.conv_state(slot, position + t)[convolutions[i].channel] = inputs[i][t];
    }
  }
  sync_block();
  if (thread == 0) state.length(slot, head) = position + 1;

  __shared__ float o[kMaxWidth][kHeadDimV];
#pragma unroll 1
  for (int t = 0; t < tokens; ++t) {
    // S @ k and S @ q both take the old state, so neither waits for the update.
    const float *mixed = staged[t].mixed, decay = staged[t].decay;
    const RowFragment query = RowFragment::from_shared(mixed), key = RowFragment::from_shared(mixed + kHeadDimK);
    const float query_factor = fast_rsqrt(query.dot(query) + kL2NormEpsilon);
    const float key_factor = fast_rsqrt(key.dot(key) + kL2NormEpsilon), overlap = query.dot(key);
    Update& logged = state.log(slot, head)[ws::max(t - 1, 0)];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float delta = fmaf(-decay * key_factor, S[i].dot(key), mixed[2 * kHeadDimK + row(i)]);
      const float u = staged[t].beta * delta * key_factor;
      const float result = query_factor * fmaf(u, overlap, decay * S[i].dot(query));
      if (thread % kLanes == 0) o[t][row(i)] = result;
      if (thread % kLanes == 0 && t > 0) logged.u[row(i)] = u;
      S[i].blend(decay, key, u);  // S = decay * S + beta * delta * k
      if (t == 0) S[i].store(state.ssm_state(slot, head, row(i)));
    }
    if (thread < kLanes && t > 0) key.store(logged.key), logged.decay = decay;
  }
  sync_block();

#pragma unroll
  for (int i = 0; i < kThreadOutputs; ++i) {
    const int t = output_token(i);
    if (t >= width) break;
    const float* values = o[ws::min(t, tokens - 1)];
    float squares = 0.0f;
#pragma unroll
    for (int j = 0; j < kHeadDimV; j += kWarp)
      squares = fmaf(values[j + lane_index()], values[j + lane_index()], squares);
    const float gate = staged[ws::min(t, tokens - 1)].gate[thread % kHeadDimV];
    const float result = values[thread % kHeadDimV] * output_factor(warp_sum(squares)) * gate;
    output[t * kValues] = from_float<Element>(t < tokens ? result : 0.0f);
  }
}
