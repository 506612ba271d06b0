// One warp's online softmax and output for the query heads of one token. It works in base 2, one KV tile at a time.
//
// Decode has too few queries to fill the 16 rows of `mma`, so both products are arranged to waste none.
//
// S = Q @ K^T. The order along a dot product is free, so keys are the B operand just as they were loaded: columns 2n
// and 2n + 1 are the two halves of a segment of key n. Rows h and h + 8 are the same halves of query h. The two sums in
// which the halves match fall to one lane, which adds them: lane 4h + n scores head h on key n.
//
// O^T += V^T @ P^T. S already has the layout of a B operand, so the probabilities stay in their lanes, and the product
// is transposed: O[16 columns x 8 heads] += V[16 columns x 16 keys] @ P[16 keys x 8 heads].
//
// Warps that share a row each have some of its columns. They add up their parts of S, at one barrier a tile, and then
// each computes the same P.
#pragma once

#include "partial.cuh"

namespace ws {

template <class Element, int kBlockHeads, class Keys, class Values, class Partial>
class OnlineSoftmax {
 public:
  static constexpr int kHeadTiles = Partial::kHeadTiles;
  static constexpr int kWarpsPerRow = Keys::kWarpsPerRow;

  // Half a segment of padding puts the two heads that a quarter of a warp reads on different banks.
  static constexpr int kQueryStride = kWarpsPerRow * Keys::kSegments * kSegmentColumns + kSegmentColumns / 2;

  // Where a query's column lies in its row of shared memory, so that one 16-byte read is a lane's whole A operand: two
  // words of its vector in a segment's front half, interleaved with the same two of the back half.
  WS_DEVICE static int query_place(uint32 column) {
    const uint32 segment = column / kSegmentColumns, back = column / 32 % 2;
    const uint32 vec = column / 8 % 4, word = column / 2 % 4;
    return segment * kSegmentColumns + word / 2 * 32 + vec * 8 + (word % 2 * 2 + back) * 2 + column % 2;
  }

  struct Scores {
    float of[kHeadTiles][kSteps];
  };

  // `queries` is [kBlockHeads][kQueryStride] in shared memory; `scale(head)` includes log2(e).
  template <class Scale>
  WS_DEVICE OnlineSoftmax(const Element* queries, Scale scale)
      : queries_(queries + Keys::first_segment() * kSegmentColumns) {
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) {
      scale_[m] = scale(m * kMmaHeads + quad());
      state_[m] = {kInitialMax, 0.0f};
    }
  }

  // Rows outside `first` to `last` score minus infinity, whatever they hold.
  WS_DEVICE Scores score(const Keys& keys, int first, int last) const {
    Scores scores;
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) {
      const uint32 head = m * kMmaHeads + quad();  // a tile's spare rows repeat earlier heads
      const Element* query = queries_ + head % kBlockHeads * kQueryStride;
      float halves[kSteps][4] = {};
#pragma unroll
      for (int part = 0; part < 2 * Keys::kSegments; ++part) {
        const uint128 operand = query_operand(query, part);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const auto key = [&](int i) { return keys.vec[step][part / 2].template pair<Element>(part % 2 * 2 + i); };
          mma<Element>(halves[step], operand.word, {key(0), key(1)});
        }
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int row = step * kStepRows + member();
        const bool visible = row >= first && row <= last;
        scores.of[m][step] = visible ? (halves[step][0] + halves[step][3]) * scale_[m] : -infinity();
      }
    }
    return scores;
  }

  // Adds a tile to O. A probability of zero does not hide a NaN, so masked rows must be finite in `values`.
  WS_DEVICE void add(Scores scores, const Values& values) {
    if constexpr (kWarpsPerRow > 1) reduce_scores(scores);
    uint32 probs[kHeadTiles][2];
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) softmax_step(m, scores.of[m], probs[m]);

    constexpr uint32 kLows = 0x5410, kHighs = 0x7632;  // pair a column's values from two keys
#pragma unroll
    for (int segment = 0; segment < Values::kSegments; ++segment) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto value = [&](int step) { return values.vec[step][segment].template pair<Element>(w); };
        const auto paired = [&](int step, uint32 which) { return permute_bytes(value(step), value(step + 1), which); };
        const uint32 columns[4] = {paired(0, kLows), paired(0, kHighs), paired(2, kLows), paired(2, kHighs)};
#pragma unroll
        for (int m = 0; m < kHeadTiles; ++m) mma<Element>(output_[m][segment * 4 + w], columns, probs[m]);
      }
    }
  }

  WS_DEVICE void store(Partial& result) const {
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) {
      const float row_sum = warp_sum<4>(state_[m].row_sum);
      if (member() == 0 && Values::first_segment() == 0)
        result.states[m * kMmaHeads + quad()] = {state_[m].row_max, row_sum};
#pragma unroll
      for (int index = 0; index < 2 * Values::kSegments; ++index) {
        const int segment = Values::first_segment() + index / 2;
        if (segment >= Partial::kSegments) break;
        const float *front = output_[m][2 * index], *back = output_[m][2 * index + 1];
#pragma unroll
        for (int head = 0; head < 2; ++head) {
          result.output[Partial::vec_index(m, segment, head, index % 2)] =
              Vector<float, kPartialVec>::of({front[head], front[head + 2], back[head], back[head + 2]});
        }
      }
    }
  }

 private:
  WS_DEVICE static int quad() { return lane_index() / 4; }
  WS_DEVICE static int member() { return lane_index() % 4; }

  WS_DEVICE static uint128 query_operand(const Element* query, int part) {
    uint128 operand = *reinterpret_cast<const uint128*>(query + part * 32 + member() * kVec);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int segment = Keys::first_segment() + part / 2;
      if (!Keys::holds(segment * kSegmentColumns + i % 2 * 32 + member() * kVec)) operand.word[i] = 0;
    }
    return operand;
  }

  // Adds up the warps' parts of S. Two buffers take turns, so that a quick warp never overwrites what a slow one has
  // yet to read.
  WS_DEVICE void reduce_scores(Scores& scores) {
    using Four = Vector<float, kSteps>;
    __shared__ Four parts[2][kWarpsPerRow][kHeadTiles][kWarp];
    turn_ ^= 1;
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) parts[turn_][warp_index()][m][lane_index()] = Four::of(scores.of[m]);
    sync_block();
#pragma unroll
    for (int m = 0; m < kHeadTiles; ++m) {
#pragma unroll
      for (int warp = 0; warp < kWarpsPerRow; ++warp) {
        const Four part = parts[turn_][warp][m][lane_index()];
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          scores.of[m][step] = warp ? scores.of[m][step] + part[step] : part[step];
      }
    }
  }

  // Raises row_max to cover `scores`, rescales row_sum and O, and gives P = exp2(S - row_max).
  WS_DEVICE void softmax_step(int m, const float (&scores)[kSteps], uint32 (&packed)[2]) {
    float row_max = fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), state_[m].row_max);
    row_max = fmaxf(row_max, shuffle_xor(row_max, 1));
    row_max = fmaxf(row_max, shuffle_xor(row_max, 2));

    const float rescale = fast_exp2(state_[m].row_max - row_max);
    state_[m] = {row_max, state_[m].row_sum * rescale};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float low = fast_exp2(scores[2 * half] - row_max), high = fast_exp2(scores[2 * half + 1] - row_max);
      state_[m].row_sum += low + high;
      packed[half] = pack<Element>(low, high);
    }

    // A lane scores head `quad`, but sums heads 2 * member and the next.
    const float rescales[2] = {shuffle(rescale, 8 * member()), shuffle(rescale, 8 * member() + 4)};
#pragma unroll
    for (auto& sums : output_[m]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] *= rescales[i % 2];
    }
  }

  const Element* queries_;
  float scale_[kHeadTiles];
  int turn_ = 0;
  SoftmaxState state_[kHeadTiles];                           // row_sum is over this lane's keys only
  float output_[kHeadTiles][Values::kSegments * 4][4] = {};  // two columns of two heads, for each word of a vector of V
};

}  // namespace ws
