// GEMM on the tensor cores: `run_gemm(problem)` computes the tiles of A B^T in a persistent grid. The pipeline of
// stages runs on from one tile into the next, so loads overlap each epilogue. A problem has:
//
//   tiles(), tile(index)   how many output tiles there are, and each `Tile`
//   tile_counter()         if kDynamic, a counter at zero, from which blocks take their next tile
//   a(tile, k_tile)        the load fragments of each operand, from `fetch_k_major` or `fetch_mn_major`, as kMnMajorA
//   b(tile, k_tile)        and kMnMajorB say
//   load(row, fragment)    what the epilogue needs from memory for an `AccFragment`, ahead of any store
//   epilogue(tile, row)    a function that finishes a fragment of that row, given what was loaded. If kPaired, the
//                          tile's halves are the same columns of two results, and it takes a fragment of each.
//
// A row is -1 for lanes that are past the tile's last, which still take part in shuffles.
#pragma once

#include "ops/gemm/accumulator.cuh"
#include "ops/gemm/loaders.cuh"

namespace ws::gemm {

struct ProblemDefaults {
  static constexpr bool kMnMajorA = false, kMnMajorB = false, kPaired = false, kDynamic = false;

  struct Nothing {};
  WS_DEVICE Nothing load(int, const AccFragment&) const { return {}; }
};

// A tile scheduler gives a block its next tile. `prepare` is called some K tiles before `after`.
struct StaticScheduler {
  WS_DEVICE void prepare(int) {}
  WS_DEVICE int after(int index) { return index + gridDim.x; }
};

// Walks over the K tiles of all this block's tiles, and stops at every kProducerGroups-th from the `first` on. It
// fetches each of those when the one before it is taken.
template <class Problem, class Scheduler = StaticScheduler>
class TileIterator {
  const Problem& problem_;
  Scheduler scheduler_;
  const int tiles_;
  int index_ = blockIdx.x, k_tile_ = 0, tiles_passed_ = 0;
  Tile tile_ = {};

 public:
  using LoadFragment = Concatenated<decltype(problem_.a(tile_, 0)), decltype(problem_.b(tile_, 0))>;
  static_assert(LoadFragment::kChunks * sizeof(uint128) == sizeof(Stage));

  WS_DEVICE explicit TileIterator(const Problem& problem, Scheduler scheduler = {}, int first = 0)
      : problem_(problem), scheduler_(scheduler), tiles_(problem.tiles()) {
    enter();
    for (int i = 0; i < first; ++i) step();
    fetch();
  }
  WS_DEVICE bool more() const { return index_ < tiles_; }

  // These describe the K tile that comes next. One of the groups stops at the start of the tile after the last.
  WS_DEVICE const Tile& tile() const { return tile_; }
  WS_DEVICE bool starts_tile() const { return k_tile_ == 0; }
  WS_DEVICE uint32 tiles_passed() const { return tiles_passed_; }

  WS_DEVICE LoadFragment take() {
    const LoadFragment taken = next_;
#pragma unroll 1
    for (int i = 0; i < kProducerGroups; ++i) step();
    fetch();
    return taken;
  }

 private:
  LoadFragment next_;

  WS_DEVICE void step() {
    if (++k_tile_ == tile_.k_tiles && more()) k_tile_ = 0, ++tiles_passed_, index_ = scheduler_.after(index_);
    enter();
  }

  WS_DEVICE void enter() {
    if (!more()) return;
    if (k_tile_ == 0) tile_ = problem_.tile(index_);
    if (k_tile_ == ws::max(tile_.k_tiles - kProducerGroups, 0)) scheduler_.prepare(tiles_);
  }

  WS_DEVICE void fetch() {
    if (more()) next_ = {problem_.a(tile_, k_tile_), problem_.b(tile_, k_tile_)};
  }
};

struct PipelineState {
  int stage = 0, phase = 0;

  WS_DEVICE void advance(int stages = 1) {
    if ((stage += stages) >= kStages) stage -= kStages, ++phase;
  }
};

}  // namespace ws::gemm

#if HOPPER
#include "ops/gemm/mainloop_sm90.cuh"
#else
#include "ops/gemm/mainloop_sm80.cuh"
#endif
