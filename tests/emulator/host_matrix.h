// The primitives of matrix.cuh on the CPU.
#pragma once

#include "asynchronous.h"

#define __grid_constant__

namespace ws {

WS_DEVICE void cp_async(uint128* to, const void* from, bool present) { emulator::cp_async(to, from, present); }
WS_DEVICE void cp_async_streaming(uint128* to, const void* from, bool present) { cp_async(to, from, present); }
WS_DEVICE void cp_async_commit() { emulator::cp_async_commit(); }

template <int kPending>
WS_DEVICE void cp_async_wait() {
  emulator::cp_async_wait(kPending);
}

namespace host {

WS_UNCHECKED uint32 half_of(const uint128& row, int column) { return row.word[column / 2] >> column % 2 * 16 & 0xffff; }

WS_UNCHECKED uint128 ldmatrix(const uint128* row, bool transposed) {
  struct {
    uint128 row, result;
  } mine = {*row, {}};
  if (const auto lanes = meet("ldmatrix", mine)) {
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int matrix = 0, quad = lane / 4, j = lane % 4 * 2; matrix < 4; ++matrix) {
        lanes[lane]->result.word[matrix] =
            transposed ? half_of(lanes[8 * matrix + j]->row, quad) | half_of(lanes[8 * matrix + j + 1]->row, quad) << 16
                       : lanes[8 * matrix + quad]->row.word[j / 2];
      }
    }
  }
  return mine.result;
}

}  // namespace host

template <bool kTransposed>
WS_DEVICE void ldmatrix(uint32 (&matrices)[4], const uint128* row) {
  emulator::check_shared_read(row, sizeof(uint128));
  const uint128 words = host::ldmatrix(row, kTransposed);
  for (int i = 0; i < 4; ++i) matrices[i] = words.word[i];
}

}  // namespace ws
