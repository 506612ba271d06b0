// The GEMM's tile sizes and shared memory. `GemmConfig` in gemm.py chooses them.
#pragma once

#if HOPPER
#include "hopper.cuh"
#else
#include "matrix.cuh"
#endif

namespace ws::gemm {

using Element = ELEMENT;  // of both operands

constexpr int kBlockM = BLOCK_M, kBlockN = BLOCK_N;  // the output tile, which a block holds in registers
constexpr int kStages = STAGES;                      // K tiles in shared memory
constexpr int kMinBlocksPerSm = MIN_BLOCKS_PER_SM;   // blocks that should share an SM

constexpr int kChunkElements = sizeof(uint128) / sizeof(Element);
constexpr int kBlockK = kLineChunks * kChunkElements;  // a K tile: one 128-byte line of an atom
constexpr int kMmaK = 16;                              // K elements of one instruction

// A group of kProducers threads fills a stage. On sm90 there may be several groups, which take turns.
#if HOPPER
constexpr int kProducers = kWarpgroup, kProducerGroups = PRODUCER_GROUPS, kConsumerGroups = kBlockM / 64;
constexpr int kThreads = (kProducerGroups + kConsumerGroups) * kWarpgroup;
#else
constexpr int kWarpRows = 32, kWarpColumns = 64;
constexpr int kThreads = kBlockM / kWarpRows * kBlockN / kWarpColumns * kWarp;
constexpr int kProducers = kThreads, kProducerGroups = 1;
#endif

WS_DEVICE uint32 producer_index() { return kProducerGroups > 1 ? threadIdx.x % kProducers : threadIdx.x; }

// One K tile of each operand. In a K-major operand a line is one row of M or N. In an MN-major one a line is one
// K element, and each 64 rows of M or N make an atom of 64 lines.
struct Stage {
  SwizzledAtom<kBlockM> a;
  SwizzledAtom<kBlockN> b;
};

// An output tile, of which only the first `rows` are wanted.
struct Tile {
  int expert, first_row, rows, first_column, k_tiles;
};

}  // namespace ws::gemm
