// The rows of a `ForwardBatch` that is all decode or all prefill, for kernels that treat both alike.
#pragma once

#include "device.cuh"

namespace ws {

// A sequence's rows are neighbours, at successive positions. Padding rows, at position -1, may follow them.
struct BatchRows {
  const int* positions;
  const int* sequences;  // or null, if each sequence has `width` rows
  int64 width, count;

  WS_DEVICE int sequence(int row) const { return sequences ? sequences[row] : row / int(width); }

  // Whether the token that lies `distance` before this row's is in the batch too, and not in a cache.
  WS_DEVICE bool has_earlier(int row, int distance) const {
    return row >= distance && sequence(row - distance) == sequence(row);
  }

  WS_DEVICE bool has_later(int row, int distance) const {
    return row + distance < count && has_earlier(row + distance, distance) && positions[row + distance] >= 0;
  }
};

}  // namespace ws
