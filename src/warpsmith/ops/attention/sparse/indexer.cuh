// What the indexer's kernels share: its sizes, and the way from a row of the batch to its groups in the cache.
#pragma once

#include "ops/batch_rows.cuh"

namespace ws {

constexpr int kIndexHeads = INDEX_HEADS, kIndexDim = INDEX_HEAD_DIM;
constexpr int kGroupSize = INDEX_GROUP_SIZE, kTopGroups = INDEX_TOP_GROUPS;
constexpr int kPageGroups = PAGE_SIZE / kGroupSize;

struct PagedRows {
  BatchRows rows;
  const int* page_table;
  int64 page_table_stride, context;

  // The keys that a row sees, its own included. A position outside the context marks padding, which sees none.
  WS_DEVICE int length(int row) const {
    const int position = rows.positions[row];
    return position < context ? ws::max(position + 1, 0) : 0;
  }

  WS_DEVICE const int* pages(int row) const { return page_table + rows.sequence(row) * page_table_stride; }
};

// A group's place in a cache whose pages have `heads` times kPageGroups places.
WS_DEVICE int64 place_of(const int* pages, uint32 group, int heads = 1) {
  return int64{pages[group / kPageGroups]} * heads * kPageGroups + group % kPageGroups;
}

}  // namespace ws
