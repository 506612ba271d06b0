// What `sort_pairs` hands to the staged products.
#pragma once

#include "ops/moe/layer.cuh"

// Some of the pairs that chose one expert: `size` of them, from `first` on in the sorted list.
struct PairTile {
  int expert, first, size;
};

// The host knows only how many tiles there may be. Those left over have no pairs.
struct Sorted {
  int* pairs;
  PairTile* tiles;
};
