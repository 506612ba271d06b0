// `rope_and_append` for sparse attention, whose projection also has the indexer's queries and key. A warp owns one head
// of one token. The indexer's key is cached as it is, and the last token of a group also makes the group's key.
#include "ops/attention/rope.cuh"
#include "ops/attention/sparse/indexer.cuh"

using namespace ws;

constexpr int kWarps = WARPS;
constexpr int kFirstIndexColumn = kProjectedHeads * kHeadDim;
constexpr int kColumns = kFirstIndexColumn + (kIndexHeads + 1) * kIndexDim;

struct IndexNorms {
  const float *query, *key;
};

struct Cache {
  KvElement *keys, *values;
  Element *token_keys, *group_keys;
};

// One of the indexer's heads. As in rope.cuh, a lane owns whole RoPE pairs.
class IndexHead {
 public:
  WS_DEVICE void add(const Element* head, float share) {
    each([&](int i, int, int low, int high) {
      value_[i] = {fmaf(share, to_float(head[low]), value_[i].low), fmaf(share, to_float(head[high]), value_[i].high)};
    });
  }

  WS_DEVICE void norm_and_rotate(const float* weight, float epsilon, const Pair* angles) {
    float squares = 0.0f;
#pragma unroll
    for (const Pair& value : value_) squares += value.low * value.low + value.high * value.high;
    const float scale = fast_rsqrt(warp_sum(squares) * (1.0f / kIndexDim) + epsilon);
    each([&](int i, int pair, int low, int high) {
      const float x = value_[i].low * scale * weight[low], y = value_[i].high * scale * weight[high];
      const auto [cosine, sine] = pair < kRopeDim / 2 ? angles[pair] : Pair{1.0f, 0.0f};
      value_[i] = {x * cosine - y * sine, y * cosine + x * sine};
    });
  }

  WS_DEVICE void store(Element* head) const {
    each([&](int i, int, int low, int high) {
      head[low] = from_float<Element>(value_[i].low), head[high] = from_float<Element>(value_[i].high);
    });
  }

 private:
  static constexpr int kPairs = ceil_div(kIndexDim / 2, kWarp);

  // Calls `visit(index in the lane, index in the head, one column, the other)` for each of this lane's pairs.
  template <class Visit>
  WS_DEVICE static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = i * kWarp + lane_index();
      const bool neighbours = kInterleaved || pair >= kRopeDim / 2;
      if (pair < kIndexDim / 2)
        visit(i, pair, neighbours ? 2 * pair : pair, neighbours ? 2 * pair + 1 : pair + kRopeDim / 2);
    }
  }

  Pair value_[kPairs] = {};
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    index_and_append(const Element* projected, PrologueTables tables, IndexNorms norms, PagedRows batch, Cache cache,
                     Element* queries, Element* index_queries, Scales key_scales, Scales value_scales) {
  pdl_wait_and_launch();
  const int64 row = blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index(), index_head = head - kAllHeads;
  const int position = batch.length(row) - 1;
  if (index_head > kIndexHeads || position < 0) return;
  const int64 page = batch.pages(row)[position / kPageSize];
  const Element* projection = projected + row * kColumns;

  if (head < kAllHeads) {
    Prologue<kWarp> prologue(tables, head, position);
    prologue.run(projection);
    if (head < kFirstKey) return prologue.store(queries + (row * kQueryHeads + head) * kHeadDim, 1.0f);
    const bool is_key = head < kFirstValue;
    const int kv_head = head - (is_key ? kFirstKey : kFirstValue);
    return prologue.store((is_key ? cache.keys : cache.values) + cache_offset(page, kv_head, position),
                          is_key ? key_scales[kv_head] : value_scales[kv_head]);
  }

  const Element* own = projection + kFirstIndexColumn + index_head * kIndexDim;
  const auto angles = [&](int64 at) { return tables.rope + at * (kRopeDim / 2); };
  IndexHead x;
  x.add(own, 1.0f);
  if (index_head < kIndexHeads) {
    x.norm_and_rotate(norms.query, INDEX_QUERY_EPSILON, angles(position));
    return x.store(index_queries + (row * kIndexHeads + index_head) * kIndexDim);
  }

  const int64 slot = page * kPageSize + position % kPageSize;
  x.store(cache.token_keys + slot * kIndexDim);
  if ((position + 1) % kGroupSize) return;
  IndexHead mean;
#pragma unroll
  for (int age = 0; age < kGroupSize; ++age) {  // what this launch adds to the cache may not be there yet
    const bool in_batch = batch.rows.has_earlier(row, age);
    mean.add(in_batch ? own - age * kColumns : cache.token_keys + (slot - age) * kIndexDim, 1.0f / kGroupSize);
  }
  mean.norm_and_rotate(norms.key, INDEX_KEY_EPSILON, angles(position + 1 - kGroupSize));
  mean.store(cache.group_keys + slot / kGroupSize * kIndexDim);
}
