// The matrix core's tiles; `Core` in core.py chooses these.
#pragma once

#if HOPPER
#include "hopper.cuh"
#else
#include "matrix.cuh"
#endif

namespace ws::core {

using Element = ELEMENT;  // of both operands

constexpr int kRows = TILE_ROWS, kColumns = TILE_COLUMNS;  // of the result, that a block holds in registers
constexpr int kStages = STAGES;                            // slices in shared memory
constexpr int kResident = RESIDENT;                        // blocks that should share an SM

constexpr int kPieceTerms = sizeof(uint128) / sizeof(Element);
constexpr int kSlice = kLinePieces * kPieceTerms;  // terms that are loaded together: a line of a panel
constexpr int kStep = 16;                          // terms of one instruction

// The first kLoaders threads of a block fill the stages.
#if HOPPER
constexpr int kLoaders = kWarpgroup, kThreads = kLoaders + kRows / 64 * kWarpgroup;
#else
constexpr int kWarpRows = 32, kWarpColumns = 64;
constexpr int kThreads = kRows / kWarpRows * kColumns / kWarpColumns * kWarp, kLoaders = kThreads;
#endif

// One slice of each operand. Where terms run along the lines, a line is a row of a or a column of b. Where they run
// across, a line is a term, and each 64 rows or columns are 64 lines of their own.
struct Stage {
  SwizzledAtom<kRows> a;
  SwizzledAtom<kColumns> b;
};

// What every job says of a tile. Only the first `rows` are wanted.
struct Tile {
  int expert, first_row, rows, first_column, slices;
};

}  // namespace ws::core
