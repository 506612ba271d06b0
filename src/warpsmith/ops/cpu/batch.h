// The tokens of one forward pass. `ForwardBatch`, in `ops/batch.py`, describes the fields.
#pragma once

#include "simd.h"

namespace ws::cpu {

constexpr int kPageTokens = 32, kMaxDrafts = 7;

struct Batch {
  int64_t tokens, decode_rows, width, first_key;
  const int32_t *positions, *cu_seqlens_q, *page_table, *window_page_table;
  int64_t prefills, pages, page_table_stride, window_page_table_stride;
  const int32_t *state_slots, *snapshots;

  int64_t decodes() const { return decode_rows / width; }
  int64_t sequences() const { return decodes() + prefills; }

  int64_t sequence_of(int64_t row) const {
    if (row < decode_rows) return row / width;
    int64_t prefill = 0;
    while (prefill + 1 < prefills && decode_rows + cu_seqlens_q[prefill + 1] <= row) ++prefill;
    return decodes() + prefill;
  }

  int64_t first_row(int64_t sequence) const {
    return sequence <= decodes() ? sequence * width : decode_rows + cu_seqlens_q[sequence - decodes()];
  }

  // The row after a sequence's last token, which padding may follow.
  int64_t end_row(int64_t sequence) const {
    int64_t row = first_row(sequence + 1);
    while (row > first_row(sequence) && positions[row - 1] < 0) --row;
    return row;
  }
};

}  // namespace ws::cpu
