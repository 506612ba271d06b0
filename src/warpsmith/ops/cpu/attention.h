// Self-attention over the paged cache, with its norms, RoPE and the cache write. `ops/attention/reference.py` is its
// specification.
//
// A task takes one head of keys and values for a tile of queries: the heads of its group, for successive tokens of one
// sequence. It widens a page at a time to FP32, and keeps an online softmax. Tiles of few tokens split their keys too.
#pragma once

#include "batch.h"
#include "linear.h"

namespace ws::cpu {

constexpr int kMaxHeadDim = 512, kTileQueries = 64;
constexpr int kMaxSplitTokens = 8, kSplitPages = 8, kMaxSplits = 16;

struct Attention {
  int64_t heads, kv_heads, head_dim, gated, values_from_keys;
  double scale;
  const float* rope;  // [context, rope_dim / 2, 2]
  int64_t context, rope_dim, interleaved;
  Norm query_norm, key_norm;
  double value_epsilon;  // negative for no norm
  double clip;           // infinite for none
  int64_t window;        // 0 for none
  const float* sinks;

  int64_t columns() const { return (heads * (1 + gated) + kv_heads * (2 - values_from_keys)) * head_dim; }
};

// Each is [pages, kv_heads, kPageTokens, head_dim].
struct KvCache {
  const Format* format;  // F32, F16 or BF16
  uint8_t *keys, *values;
};

class AttentionPass {
 public:
  AttentionPass(const Attention& layer, const KvCache& cache, const Batch& batch)
      : layer_(layer),
        cache_(cache),
        batch_(batch),
        group_(layer.heads / layer.kv_heads),
        dim_(layer.head_dim),
        padded_(round_up(dim_, 2 * kLanes)),
        item_bytes_(dense_bytes(cache.format)),
        queries_(batch.tokens * layer.heads * padded_) {}

  // qkv [tokens, layer.columns()] -> y [tokens, heads * head_dim].
  void run(Team& team, const float* qkv, float* y) const {
    team.for_each(batch_.tokens, [&](int64_t row) {
      if (is_padding(row)) return void(memset(y + row * layer_.heads * dim_, 0, layer_.heads * dim_ * sizeof(float)));
      rope_and_append(row, qkv + row * layer_.columns());
    });

    const Buffer<Split> splits(batch_.tokens * kMaxSplits);
    const Buffer<const Split*> tiles(batch_.tokens + 1);  // each one's first split
    int64_t split_count = 0, tile_count = 0, partials = 0;
    for (int64_t row = 0, tokens; row < batch_.tokens; row += tokens) {
      tokens = 1;
      if (is_padding(row)) continue;
      while ((tokens + 1) * group_ <= kTileQueries && continues(row + tokens)) ++tokens;
      const int64_t first = first_key(row) / kPageTokens, end = position(row + tokens - 1) / kPageTokens + 1;
      const int64_t most = tokens > kMaxSplitTokens ? 1 : kMaxSplits;
      const int64_t pages = max<int64_t>(kSplitPages, ceil_div(end - first, most));
      tiles[tile_count++] = splits + split_count;
      for (int64_t page = first; page < end; page += pages, partials += tokens * layer_.heads) {
        splits[split_count++] = {row, tokens, page, min(page + pages, end), partials};
      }
    }
    tiles[tile_count] = splits + split_count;

    const Buffer<float> outputs(partials * padded_);
    const Buffer<Softmax> states(partials);
    team.for_each(split_count * layer_.kv_heads, [&](int64_t task) {
      const Split& split = splits[split_count - 1 - task / layer_.kv_heads];  // a prompt's longest tiles first
      const int64_t head = task % layer_.kv_heads, first = split.partial + head * split.tokens * group_;
      attend(split, head, outputs + first * padded_, states + first);
    });
    team.for_each(tile_count, [&](int64_t tile) { merge(tiles[tile], tiles[tile + 1], outputs, states, qkv, y); });
  }

 private:
  struct Split {
    int64_t row, tokens, first_page, end_page;
    int64_t partial;  // where its results start, which are [kv_heads, tokens, group]
  };

  struct Softmax {
    float row_max, row_sum;
  };

  static constexpr int kStride = kMaxHeadDim + kCacheLine / sizeof(float);
  static constexpr float kLowest = -__FLT_MAX__, kInfinity = __builtin_inff();
  using Page = float[kPageTokens][kStride];

  int64_t position(int64_t row) const { return batch_.positions[row]; }
  int64_t first_key(int64_t row) const {
    return max(layer_.window ? position(row) + 1 - layer_.window : 0, batch_.first_key);
  }

  bool is_padding(int64_t row) const {
    return position(row) < batch_.first_key || position(row) >= min(layer_.context, batch_.pages * kPageTokens);
  }

  bool continues(int64_t row) const {
    return row < batch_.tokens && !is_padding(row) && position(row) == position(row - 1) + 1 &&
           batch_.sequence_of(row) == batch_.sequence_of(row - 1);
  }

  // Where one head of a page of the row's sequence lies in the keys, and in the values.
  int64_t page_offset(int64_t row, int64_t page, int64_t head) const {
    const int32_t* table = layer_.window ? batch_.window_page_table : batch_.page_table;
    const int64_t stride = layer_.window ? batch_.window_page_table_stride : batch_.page_table_stride;
    return (table[batch_.sequence_of(row) * stride + page] * layer_.kv_heads + head) * kPageTokens * dim_ * item_bytes_;
  }

  float* query(int64_t row, int64_t head) const { return queries_ + (row * layer_.heads + head) * padded_; }

  // ---- Before attention

  void rope_and_append(int64_t row, const float* qkv) const {
    const int64_t heads = layer_.heads, kv_heads = layer_.kv_heads, kv_width = kv_heads * dim_;
    float x[(heads + 2 * kv_heads) * dim_];
    float *const keys = x + heads * dim_, *const values = keys + kv_width;
    for (int64_t head = 0; head < heads; ++head) {
      memcpy(x + head * dim_, qkv + head * (1 + layer_.gated) * dim_, dim_ * sizeof(float));
    }
    memcpy(keys, qkv + heads * (1 + layer_.gated) * dim_, kv_width * sizeof(float));
    memcpy(values, qkv + layer_.columns() - kv_width, kv_width * sizeof(float));

    if (layer_.query_norm.weight) normalize(x, heads * dim_, layer_.query_norm);
    if (layer_.key_norm.weight) normalize(keys, kv_width, layer_.key_norm);
    if (layer_.value_epsilon >= 0) normalize(values, kv_width, {nullptr, dim_, layer_.value_epsilon});
    if (const float clip = layer_.clip; clip < kInfinity) {
      for (float* each = x; each < values + kv_width; ++each) *each = max(min(*each, clip), -clip);
    }
    for (float* head = x; head < values; head += dim_) rotate(head, layer_.rope + position(row) * layer_.rope_dim);

    for (int64_t head = 0; head < heads; ++head) {
      float* scaled = query(row, head);
      for (int64_t i = 0; i < dim_; ++i) scaled[i] = x[head * dim_ + i] * float(layer_.scale);
      memset(scaled + dim_, 0, (padded_ - dim_) * sizeof(float));
    }
    for (int64_t head = 0; head < kv_heads; ++head) {
      const int64_t slot = position(row) % kPageTokens * dim_ * item_bytes_;
      const int64_t offset = page_offset(row, position(row) / kPageTokens, head) + slot;
      encode_dense(cache_.format, keys + head * dim_, dim_, cache_.keys + offset);
      encode_dense(cache_.format, values + head * dim_, dim_, cache_.values + offset);
    }
  }

  static void normalize(float* x, int64_t count, const Norm& norm) {
    for (float* end = x + count; x < end; x += norm.width) rms_norm(x, norm.weight, norm.width, norm.epsilon, x);
  }

  void rotate(float* head, const float* angles) const {
    const int64_t pairs = layer_.rope_dim / 2, step = layer_.interleaved ? 2 : 1, gap = layer_.interleaved ? 1 : pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      const float cos = angles[2 * i], sin = angles[2 * i + 1], first = head[i * step], second = head[i * step + gap];
      head[i * step] = first * cos - second * sin;
      head[i * step + gap] = first * sin + second * cos;
    }
  }

  // ---- Attention

  // Slots outside `first` to `end - 1` may hold anything, so they are not read.
  template <class Reader>
  void widen_as(Plane stored, Plane next, int64_t first, int64_t end, Page& page) const {
    const int64_t dim = dim_, whole = dim / kLanes * kLanes, bytes = dim * item_bytes_;
    for (int64_t key = first; key < end; ++key) {
      for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(next + key * bytes + i, 0, 2);
      for (int64_t i = 0; i < whole; i += kLanes) {
        store(page[key] + i, Reader::floats(stored + key * bytes, nullptr, i));
      }
      if (whole < dim) cache_.format->decode({stored + key * bytes}, whole, dim - whole, page[key] + whole);
    }
  }

  void widen(Plane stored, Plane next, int64_t first, int64_t end, Page& page) const {
    if (cache_.format == &kFloatFormat<BF16>) return widen_as<BF16>(stored, next, first, end, page);
    item_bytes_ == 2 ? widen_as<F16>(stored, next, first, end, page) : widen_as<F32>(stored, next, first, end, page);
  }

  void attend(const Split& split, int64_t head, float* outputs, Softmax* states) const {
    const int64_t count = split.tokens * group_;
    alignas(kCacheLine) Page page;
    alignas(kCacheLine) float scores[kTileQueries][kPageTokens];
    const float* queries[kTileQueries];
    int64_t oldest[kTileQueries], newest[kTileQueries];  // the keys that each sees
    float corrections[kTileQueries];
    for (float* key : page) memset(key, 0, padded_ * sizeof(float));
    memset(outputs, 0, count * padded_ * sizeof(float));
    for (int64_t q = 0; q < count; ++q) {
      const int64_t row = split.row + q / group_;
      queries[q] = query(row, head * group_ + q % group_);
      oldest[q] = first_key(row), newest[q] = position(row);
      states[q] = {kLowest, 0};
    }

    for (int64_t index = split.first_page; index < split.end_page; ++index) {
      const int64_t base = index * kPageTokens, offset = page_offset(split.row, index, head);
      const int64_t next = page_offset(split.row, min(index + 1, split.end_page - 1), head);
      const int64_t first = max<int64_t>(oldest[0] - base, 0);
      const int64_t end = min<int64_t>(newest[count - 1] + 1 - base, kPageTokens);

      widen(cache_.keys + offset, cache_.keys + next, first, end, page);
      for (int key = 0; key < kPageTokens; key += kPanelRows) {  // S = Q @ K.T
        dot_panel<kStride>(page[key], queries, count, 0, dim_, scores[0] + key, kPageTokens);
      }
      for (int64_t q = 0; q < count; ++q) {  // P = exp(S - row_max)
        corrections[q] = softmax(scores[q], oldest[q] - base, newest[q] - base, states[q]);
      }
      widen(cache_.values + offset, cache_.values + next, first, end, page);
      int64_t q = 0;  // O = O * correction + P @ V
      for (; kRegisters > 16 && q + 8 <= count; q += 8) {
        mix<8>(page, first, end, scores + q, corrections + q, outputs + q * padded_);
      }
      for (; q + 4 <= count; q += 4) mix<4>(page, first, end, scores + q, corrections + q, outputs + q * padded_);
      for (; q + 2 <= count; q += 2) mix<2>(page, first, end, scores + q, corrections + q, outputs + q * padded_);
      if (q < count) mix<1>(page, first, end, scores + q, corrections + q, outputs + q * padded_);
    }
  }

  // Turns a page's scores into weights. Returns the factor by which the new maximum shrinks the earlier ones.
  WS_INLINE static float softmax(float* scores, int32_t oldest, int32_t newest, Softmax& state) {
    Floats visible[kPageTokens / kLanes], largest = broadcast(state.row_max), total = {};
    WS_UNROLL for (int i = 0; i < kPageTokens / kLanes; ++i) {
      const Ints keys = Ints(kLaneIndex) + i * kLanes;
      visible[i] = (keys >= oldest) & (keys <= newest) ? load<Floats>(scores + i * kLanes) : broadcast(-kInfinity);
      largest = kLarger(largest, visible[i]);
    }
    const float row_max = reduce(largest, kLarger);
    WS_UNROLL for (int i = 0; i < kPageTokens / kLanes; ++i) {
      const Floats weights = exp(visible[i] - row_max);
      store(scores + i * kLanes, weights);
      total += weights;
    }
    const float correction = row_max == state.row_max ? 1 : exp(broadcast(state.row_max - row_max))[0];
    state = {row_max, state.row_sum * correction + sum(total)};
    return correction;
  }

  template <int kQueries>
  void mix(const Page& values, int64_t first, int64_t end, const float (*weights)[kPageTokens],
           const float* corrections, float* outputs) const {
    const int64_t padded = padded_;
    for (int64_t column = 0; column < padded; column += 2 * kLanes) {
      Floats total[kQueries][2];
      WS_UNROLL for (int i = 0; i < 2 * kQueries; ++i) {
        total[i / 2][i % 2] = load<Floats>(outputs + i / 2 * padded + column + i % 2 * kLanes) * corrections[i / 2];
      }
      for (int64_t key = first; key < end; ++key) {
        WS_UNROLL for (int i = 0; i < 2 * kQueries; ++i) {
          total[i / 2][i % 2] += weights[i / 2][key] * load<Floats>(values[key] + column + i % 2 * kLanes);
        }
      }
      WS_UNROLL for (int i = 0; i < 2 * kQueries; ++i) {
        store(outputs + i / 2 * padded + column + i % 2 * kLanes, total[i / 2][i % 2]);
      }
    }
  }

  // Joins a tile's splits and the sinks into one softmax, and applies the gates.
  void merge(const Split* begin, const Split* end, const float* outputs, const Softmax* states, const float* qkv,
             float* y) const {
    for (int64_t q = 0; q < begin->tokens * layer_.heads; ++q) {
      const int64_t row = begin->row + q / group_ % begin->tokens;
      const int64_t head = q / group_ / begin->tokens * group_ + q % group_;
      const float sink = layer_.sinks ? layer_.sinks[head] : -kInfinity;
      float row_max = sink, *result = y + (row * layer_.heads + head) * dim_;
      for (const Split* split = begin; split < end; ++split) row_max = max(row_max, states[split->partial + q].row_max);

      float row_sum = __builtin_expf(sink - row_max);
      memset(result, 0, dim_ * sizeof(float));
      for (const Split* split = begin; split < end; ++split) {
        const float share = __builtin_expf(states[split->partial + q].row_max - row_max);
        const float* output = outputs + (split->partial + q) * padded_;
        row_sum += share * states[split->partial + q].row_sum;
        for (int64_t i = 0; i < dim_; ++i) result[i] += share * output[i];
      }
      const float* gates = qkv + row * layer_.columns() + (2 * head + 1) * dim_;
      for (int64_t i = 0; i < dim_; ++i) result[i] *= (layer_.gated ? sigmoid(gates[i]) : 1) / row_sum;
    }
  }

  const Attention& layer_;
  const KvCache& cache_;
  const Batch& batch_;
  const int64_t group_, dim_, padded_, item_bytes_;
  const Buffer<float> queries_;  // [tokens, heads, padded_], after RoPE and times the scale
};

}  // namespace ws::cpu
