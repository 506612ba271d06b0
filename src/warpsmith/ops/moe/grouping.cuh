// What `moe_sort` hands to the matrix core.
#pragma once

#include "ops/moe/shape.cuh"

struct Grouping {
  int* pairs;   // sorted by expert, less those that have none
  int* starts;  // of each expert's, and then the end of the last
  PairTile* tiles;
  int* tile_count;
  uint32* drawn;  // zero between launches
};
