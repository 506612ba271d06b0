// A weight format is a reader, which turns a run of consecutive weights into registers:
//
//   kRun                             how many weights a run holds
//   load(matrix, expert, row, run)   issues the loads and returns the run, still packed
//   decode(values)                   the run in FP32
//   dot(x)                           its dot product with kRun floats
//   elements<Element>()              the run as 16-bit floats, for the tensor cores
#pragma once

#include "device.cuh"

namespace ws {

// Where a stack of matrices lies: [experts, rows, runs]. A lone matrix is expert 0.
struct Matrix {
  const char* data;
  int64 expert_bytes, row_bytes;

  WS_DEVICE const char* row(int expert, int index) const {
    return data + expert * expert_bytes + index * row_bytes;
  }
};

}  // namespace ws
