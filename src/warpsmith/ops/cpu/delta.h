// Gated DeltaNet, token by token. `ops/delta/layer.py` has the formulas and describes the state.
#pragma once

#include "batch.h"
#include "linear.h"

namespace ws::cpu {

constexpr int kMaxDeltaHeadDim = 256;

struct GatedDelta {
  int64_t key_heads, value_heads, head_dim_k, head_dim_v, taps, tiled, sigmoid_gate;  // sizes are multiples of 16
  const float *convolution, *decay_rate, *decay_bias;
  Norm norm;
  double l2_epsilon;
};

struct DeltaState {
  const Format* format;  // of `conv_state`
  uint8_t* conv_state;
  float *ssm_state, *log;
  int32_t* lengths;
};

class DeltaPass {
 public:
  DeltaPass(const GatedDelta& layer, const DeltaState& state, const Batch& batch, const float* projected)
      : layer_(layer),
        state_(state),
        batch_(batch),
        projected_(projected),
        dim_k_(layer.head_dim_k),
        dim_v_(layer.head_dim_v),
        keys_(layer.key_heads * dim_k_),
        values_(layer.value_heads * dim_v_),
        channels_(2 * keys_ + values_),
        columns_(channels_ + values_ + 2 * layer.value_heads),
        mixed_(batch.tokens * channels_) {}

  // -> y [tokens, value_heads * head_dim_v].
  void run(Team& team, float* y) const {
    const int64_t heads = 2 * layer_.key_heads + layer_.value_heads;
    memset(y, 0, batch_.tokens * values_ * sizeof(float));  // for padding
    team.for_each(batch_.tokens * heads, [&](int64_t task) { convolve(task / heads, task % heads); });
    team.for_each(batch_.sequences() * layer_.value_heads,
                  [&](int64_t task) { scan(task / layer_.value_heads, task % layer_.value_heads, y); });
    team.for_each(batch_.sequences(), [&](int64_t sequence) {
      const int64_t end = batch_.end_row(sequence);
      for (int64_t row = max(batch_.first_row(sequence), end - ring()); row < end; ++row) {
        uint8_t* place = in_ring(batch_.state_slots[sequence], batch_.positions[row], 0);
        encode_dense(state_.format, projected_ + row * columns_, channels_, place);
      }
    });
  }

 private:
  int64_t ring() const { return layer_.taps + kMaxDrafts; }

  uint8_t* in_ring(int64_t slot, int64_t position, int64_t channel) const {
    return state_.conv_state + ((slot * ring() + position % ring()) * channels_ + channel) * dense_bytes(state_.format);
  }

  // The slot that gets a copy of the state after this row, or -1.
  int64_t snapshot(int64_t row) const {
    return batch_.snapshots && row >= batch_.decode_rows ? batch_.snapshots[row - batch_.decode_rows] : -1;
  }

  // The convolution, SiLU and any L2 norm of one head of queries, keys or values.
  void convolve(int64_t row, int64_t head) const {
    const int64_t position = batch_.positions[row], taps = layer_.taps, value = head - 2 * layer_.key_heads;
    if (position < 0) return;
    const int64_t first = value < 0 ? head * dim_k_ : 2 * keys_ + value * dim_v_, count = value < 0 ? dim_k_ : dim_v_;
    const int64_t sequence = batch_.sequence_of(row);
    float earlier[kMaxDeltaHeadDim], *const out = mixed_ + row * channels_ + first;
    memset(out, 0, count * sizeof(float));
    for (int64_t age = min(taps - 1, position); age >= 0; --age) {
      const float* input = earlier;
      if (row - age >= batch_.first_row(sequence)) {
        input = projected_ + (row - age) * columns_ + first;
      } else {
        state_.format->decode({in_ring(batch_.state_slots[sequence], position - age, first)}, 0, count, earlier);
      }
      if (snapshot(row) >= 0) encode_dense(state_.format, input, count, in_ring(snapshot(row), position - age, first));
      const float* weights = layer_.convolution + first * taps + (taps - 1 - age);
      for (int64_t i = 0; i < count; ++i) out[i] += weights[i * taps] * input[i];
    }
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, load<Floats>(out + i) * sigmoid(load<Floats>(out + i)));
    if (value >= 0) return;
    const float length = __builtin_sqrtf((dot(out, out) + layer_.l2_epsilon) * (head < layer_.key_heads ? dim_k_ : 1));
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, load<Floats>(out + i) / length);
  }

  WS_INLINE float dot(const float* a, const float* b) const {
    Floats total = {};
    for (int64_t i = 0; i < dim_k_; i += kLanes) total += load<Floats>(a + i) * load<Floats>(b + i);
    return sum(total);
  }

  // One row of S = decay * S + outer(u, key).
  WS_INLINE void update(const float* from, float decay, float u, const float* key, float* to) const {
    for (int64_t i = 0; i < dim_k_; i += kLanes)
      store(to + i, decay * load<Floats>(from + i) + u * load<Floats>(key + i));
  }

  // One value head of one sequence.
  void scan(int64_t sequence, int64_t head, float* y) const {
    const int64_t first = batch_.first_row(sequence), end = batch_.end_row(sequence);
    if (first == end) return;
    const int64_t place = batch_.state_slots[sequence] * layer_.value_heads + head, entry = dim_k_ + dim_v_ + 4;
    const int64_t certain = sequence < batch_.decodes() ? first + 1 : end;  // the rest are drafts, which are logged
    float *const state = state_.ssm_state + place * dim_v_ * dim_k_, *const log =
                                                                         state_.log + place * kMaxDrafts * entry;

    if (batch_.positions[first] == 0) {
      memset(state, 0, dim_v_ * dim_k_ * sizeof(float));
    } else {
      const int64_t accepted = min<int64_t>(batch_.positions[first] - state_.lengths[place], kMaxDrafts);
      for (const float* draft = log; draft < log + accepted * entry; draft += entry) {
        for (int64_t i = 0; i < dim_v_; ++i) {
          update(state + i * dim_k_, draft[dim_k_ + dim_v_], draft[dim_k_ + i], draft, state + i * dim_k_);
        }
      }
    }
    state_.lengths[place] = batch_.positions[certain - 1] + 1;

    const int64_t key_head = layer_.tiled ? head % layer_.key_heads : head / (layer_.value_heads / layer_.key_heads);
    const int64_t drafted_size = certain < end ? dim_v_ * dim_k_ : 1;
    float drafted[drafted_size];
    const float* from = state;
    for (int64_t row = first; row < end; ++row) {
      const float *query = mixed_ + row * channels_ + key_head * dim_k_, *key = query + keys_;
      const float* value = mixed_ + row * channels_ + 2 * keys_ + head * dim_v_;
      const float *gates = projected_ + row * columns_ + channels_, *scalars = gates + values_ + head;
      const float a = scalars[layer_.value_heads] + layer_.decay_bias[head], beta = sigmoid(scalars[0]);
      const float decay = __builtin_expf(layer_.decay_rate[head] * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a))));
      float u[kMaxDeltaHeadDim], *const to = row < certain ? state : drafted,
                                        *const out = y + row * values_ + head * dim_v_;

      for (int64_t i = 0; i < dim_v_; ++i) u[i] = beta * (value[i] - decay * dot(from + i * dim_k_, key));
      for (int64_t i = 0; i < dim_v_; ++i) {
        update(from + i * dim_k_, decay, u[i], key, to + i * dim_k_);
        out[i] = dot(to + i * dim_k_, query);
      }
      from = to;

      rms_norm(out, layer_.norm.weight, dim_v_, layer_.norm.epsilon, out);
      for (int64_t i = 0; i < dim_v_; i += kLanes) {
        const Floats z = load<Floats>(gates + head * dim_v_ + i);
        store(out + i, load<Floats>(out + i) * (layer_.sigmoid_gate ? sigmoid(z) : z * sigmoid(z)));
      }
      if (row >= certain) {
        float* draft = log + (row - certain) * entry;
        memcpy(draft, key, dim_k_ * sizeof(float));
        memcpy(draft + dim_k_, u, dim_v_ * sizeof(float));
        draft[dim_k_ + dim_v_] = decay;
      } else if (snapshot(row) >= 0) {
        const int64_t copy = snapshot(row) * layer_.value_heads + head;
        memcpy(state_.ssm_state + copy * dim_v_ * dim_k_, state, dim_v_ * dim_k_ * sizeof(float));
        state_.lengths[copy] = batch_.positions[row] + 1;
      }
    }
  }

  const GatedDelta& layer_;
  const DeltaState& state_;
  const Batch& batch_;
  const float* const projected_;  // [tokens, columns_]: the channels, the gates z, then b and a for each value head
  const int64_t dim_k_, dim_v_, keys_, values_, channels_, columns_;
  const Buffer<float> mixed_;  // [tokens, channels_]: queries, keys and values
};

}  // namespace ws::cpu
