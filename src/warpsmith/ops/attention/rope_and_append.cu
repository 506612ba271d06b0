// The prologue of rope.cuh as a launch by itself, for a prefill. A warp owns one head of one token: a query goes to
// `queries`, and a key or a value to its slot in the paged cache. Padding rows are skipped. With no `sequences`,
// each token has its own row of the page table.
#include "rope.cuh"

using namespace ws;

constexpr int kWarps = WARPS;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    rope_and_append(const Element* qkv, PrologueTables tables, const int* positions, const int* sequences,
                    const int* page_table, int64 page_table_stride, KvElement* keys, KvElement* values,
                    Element* queries, Scales key_scales, Scales value_scales) {
  pdl_wait_and_launch();
  const int64 token = blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index();
  const int position = positions[token];
  if (head >= kAllHeads || position < 0) return;

  const int page = page_table[(sequences ? sequences[token] : token) * page_table_stride + position / kPageSize];
  Prologue<kWarp> prologue(tables, head, position);
  prologue.run(qkv + token * kProjectedHeads * kHeadDim);
  const auto query = [&] { return queries + (token * kQueryHeads + head) * kHeadDim; };
  const auto slot = [&] {
    return head < kFirstValue ? keys + cache_offset(page, head - kFirstKey, position)
                              : values + cache_offset(page, head - kFirstValue, position);
  };
  if (kSame<KvElement, Element>) {
    prologue.store(head < kFirstKey ? query() : reinterpret_cast<Element*>(slot()), 1.0f);
  } else if (head < kFirstKey) {
    prologue.store(query(), 1.0f);
  } else {
    prologue.store(slot(), head < kFirstValue ? key_scales[head - kFirstKey] : value_scales[head - kFirstValue]);
  }
}
