// What a lane holds of a weight matrix at one time: the same vector of a few rows.
#pragma once

#include "formats/readers.cuh"

namespace ws {

// To save registers, ptxas moves each load down to its use, which leaves two or three in flight. It moves
// none past this call, which in a converged warp costs no instruction.
WS_DEVICE void keep_loads_above() { sync_warp(); }

template <class Reader, int kCount>
struct Rows {
  static constexpr int kRows = kCount;
  static constexpr int kVec = Reader::kVec;
  Reader row[kRows];

  // Rows `first`, `first + kStep` and so on. Any past the edge repeat others, so that loads need no branch.
  template <int kN, int kStep = 1>
  WS_DEVICE static Rows load(const Matrix& matrix, int expert, int first, int vec) {
    constexpr bool kAllOrNone = kN % (kRows * kStep) == 0;
    if constexpr (kAllOrNone) first = ws::min(first, kN - 1 - (kRows - 1) * kStep);
    Rows rows;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int index = first + i * kStep;
      rows.row[i] = Reader::load(matrix, expert, kAllOrNone ? index : ws::min(index, kN - 1), vec);
    }
    return rows;
  }

  // Calls `use(index, reader)` on each row.
  template <class Use>
  WS_DEVICE void each(Use use) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) use(i, row[i]);
  }
};

// Rows of two matrices that multiply the same input. Their formats may differ.
template <class Top, class Bottom>
struct Stacked {
  static_assert(Top::kVec == Bottom::kVec);
  static constexpr int kRows = Top::kRows + Bottom::kRows;
  static constexpr int kVec = Top::kVec;
  Top top;
  Bottom bottom;

  template <class Use>
  WS_DEVICE void each(Use use) const {
    top.each(use);
    bottom.each([&](int index, const auto& reader) { use(Top::kRows + index, reader); });
  }
};

}  // namespace ws
