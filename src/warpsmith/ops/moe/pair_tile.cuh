// What `sort_pairs` hands to the staged products.
#pragma once

#include "ops/moe/layer.cuh"

// The host knows only how many tiles there may be. Those left over have no pairs.
struct Sorted {
  int* pairs;
  PairTile* tiles;
};
