// The prologue alone, for prefill. A warp owns one head of one token: a query goes to `queries`, and a key or
// a value to its slot in the paged cache.
#include "prologue.cuh"

using namespace ws;

constexpr int kWarps = WARPS;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    prepare_heads(const Element* qkv, PrologueTables tables, const int* positions, const int* sequences,
                  const int* page_table, int64 page_table_stride, Stored* keys, Stored* values, Element* queries,
                  Scales key_scales, Scales value_scales) {
  pdl_wait_and_launch();
  const int64 token = blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index();
  const int position = positions[token];
  if (head >= kAllHeads || position < 0) return;

  const int page = page_table[sequences[token] * page_table_stride + position / kPageTokens];
  Prologue<kWarp> prologue(tables, head, position);
  prologue.run(qkv + token * kProjectedHeads * kWidth);
  const auto query = [&] { return queries + (token * kQueryHeads + head) * kWidth; };
  const auto slot = [&] {
    return head < kFirstValue ? keys + cache_offset(page, head - kFirstKey, position)
                              : values + cache_offset(page, head - kFirstValue, position);
  };
  if (kSame<Stored, Element>) {
    prologue.store(head < kFirstKey ? query() : reinterpret_cast<Element*>(slot()), 1.0f);
  } else if (head < kFirstKey) {
    prologue.store(query(), 1.0f);
  } else {
    prologue.store(slot(), head < kFirstValue ? key_scales[head - kFirstKey] : value_scales[head - kFirstValue]);
  }
}
