// One warp's running attention for one token's query heads: an online softmax in base 2, a tile at a time.
//
// Decode has too few queries to fill the 16-row side of `mma`, so both products are arranged to waste none.
//
// Scores. The order along a dot product is free, so keys are the B operand just as they were loaded: columns
// 2n and 2n + 1 are the two halves of a line of key n. Rows h and h + 8 are the same halves of query h. The
// two sums in which the halves match fall to one lane, which adds them: lane 4h + n scores head h on key n.
//
// Output. That is also how a B operand is laid out, so the weights stay where they are, and the product is
// made transposed: output[16 columns x 8 heads] += values[16 columns x 16 keys] * weights[16 keys x 8 heads].
//
// The warps of a team each have some of the columns. They pool their parts of the scores, for one barrier a tile, and
// then each makes the same weights.
#pragma once

#include "partial.cuh"

namespace ws {

template <class Element, int kHeads, class Keys, class Values, class Result>
class Softmax {
 public:
  static constexpr int kBands = Result::kBands;
  static constexpr int kTeam = Keys::kTeam;

  // Half a line of padding puts the two heads that a quarter of a warp reads on different banks.
  static constexpr int kQueryStride = kTeam * Keys::kLines * kLineValues + kLineValues / 2;

  // Where a query's column lies in its row, so that one 16-byte read is a lane's whole A operand: two words
  // of its piece of a line's front half, interleaved with the same two of the back half.
  WS_DEVICE static int query_place(uint32 column) {
    const uint32 line = column / kLineValues, back = column / 32 % 2, piece = column / 8 % 4, word = column / 2 % 4;
    return line * kLineValues + word / 2 * 32 + piece * 8 + (word % 2 * 2 + back) * 2 + column % 2;
  }

  struct Scores {
    float of[kBands][kSteps];
  };

  // `queries` is [kHeads][kQueryStride] in shared memory; `scale(head)` includes log2(e).
  template <class Scale>
  WS_DEVICE Softmax(const Element* queries, Scale scale) : queries_(queries + Keys::first_line() * kLineValues) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      scale_[band] = scale(band * kBandHeads + quad());
      weight_[band] = {kNoScore, 0.0f};
    }
  }

  // Rows outside `first` to `last` score minus infinity, whatever they hold.
  WS_DEVICE Scores score(const Keys& keys, int first, int last) const {
    Scores scores;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const uint32 head = band * kBandHeads + quad();  // a band's spare rows repeat earlier heads
      const Element* query = queries_ + head % kHeads * kQueryStride;
      float halves[kSteps][4] = {};
#pragma unroll
      for (int part = 0; part < 2 * Keys::kLines; ++part) {
        const uint128 operand = query_operand(query, part);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const auto key = [&](int i) { return keys.piece[step][part / 2].template pair<Element>(part % 2 * 2 + i); };
          mma<Element>(halves[step], operand.word, {key(0), key(1)});
        }
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int row = step * kStepRows + member();
        const bool visible = row >= first && row <= last;
        scores.of[band][step] = visible ? (halves[step][0] + halves[step][3]) * scale_[band] : -infinity();
      }
    }
    return scores;
  }

  // A weight of zero does not hide a NaN: rows that were not visible must be finite in `values`.
  WS_DEVICE void add(Scores scores, const Values& values) {
    if constexpr (kTeam > 1) pool(scores);
    uint32 weights[kBands][2];
#pragma unroll
    for (int band = 0; band < kBands; ++band) weigh(band, scores.of[band], weights[band]);

    constexpr uint32 kLows = 0x5410, kHighs = 0x7632;  // pair a column's values from two keys
#pragma unroll
    for (int line = 0; line < Values::kLines; ++line) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto value = [&](int step) { return values.piece[step][line].template pair<Element>(w); };
        const auto paired = [&](int step, uint32 which) { return permute_bytes(value(step), value(step + 1), which); };
        const uint32 columns[4] = {paired(0, kLows), paired(0, kHighs), paired(2, kLows), paired(2, kHighs)};
#pragma unroll
        for (int band = 0; band < kBands; ++band) mma<Element>(sums_[band][line * 4 + w], columns, weights[band]);
      }
    }
  }

  WS_DEVICE void store(Result& result) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const float total = warp_sum<4>(weight_[band].total);
      if (member() == 0 && Values::first_line() == 0)
        result.weights[band * kBandHeads + quad()] = {weight_[band].peak, total};
#pragma unroll
      for (int cell = 0; cell < 2 * Values::kLines; ++cell) {
        const int line = Values::first_line() + cell / 2;
        if (line >= Result::kLines) break;
        const float *front = sums_[band][2 * cell], *back = sums_[band][2 * cell + 1];
#pragma unroll
        for (int head = 0; head < 2; ++head) {
          result.sums[Result::cell(band, line, head, cell % 2)] =
              Vector<float, kCellValues>::of({front[head], front[head + 2], back[head], back[head + 2]});
        }
      }
    }
  }

 private:
  WS_DEVICE static int quad() { return lane_index() / 4; }
  WS_DEVICE static int member() { return lane_index() % 4; }

  WS_DEVICE static uint128 query_operand(const Element* query, int part) {
    uint128 operand = *reinterpret_cast<const uint128*>(query + part * 32 + member() * kPieceValues);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = Keys::first_line() + part / 2;
      if (!Keys::holds(line * kLineValues + i % 2 * 32 + member() * kPieceValues)) operand.word[i] = 0;
    }
    return operand;
  }

  // Two buffers take turns, so that a quick warp never overwrites what a slow one has yet to read.
  WS_DEVICE void pool(Scores& scores) {
    using Four = Vector<float, kSteps>;
    __shared__ Four parts[2][kTeam][kBands][kWarp];
    turn_ ^= 1;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      parts[turn_][warp_index()][band][lane_index()] = Four::of(scores.of[band]);
    sync_block();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int warp = 0; warp < kTeam; ++warp) {
        const Four part = parts[turn_][warp][band][lane_index()];
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          scores.of[band][step] = warp ? scores.of[band][step] + part[step] : part[step];
      }
    }
  }

  // Raises the band's peaks to cover `scores`, fades what was summed under the old ones, and gives the
  // weights.
  WS_DEVICE void weigh(int band, const float (&scores)[kSteps], uint32 (&packed)[2]) {
    float peak = fmaxf(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])), weight_[band].peak);
    peak = fmaxf(peak, shuffle_xor(peak, 1));
    peak = fmaxf(peak, shuffle_xor(peak, 2));

    const float fade = fast_exp2(weight_[band].peak - peak);
    weight_[band] = {peak, weight_[band].total * fade};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float low = fast_exp2(scores[2 * half] - peak), high = fast_exp2(scores[2 * half + 1] - peak);
      weight_[band].total += low + high;
      packed[half] = pack<Element>(low, high);
    }

    // A lane scores head `quad`, but sums heads 2 * member and the next.
    const float fades[2] = {shuffle(fade, 8 * member()), shuffle(fade, 8 * member() + 4)};
#pragma unroll
    for (auto& sums : sums_[band]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] *= fades[i % 2];
    }
  }

  const Element* queries_;
  float scale_[kBands];
  int turn_ = 0;
  Weight weight_[kBands];                           // the total is over this lane's keys only
  float sums_[kBands][Values::kLines * 4][4] = {};  // two columns of two heads, for each word of a value's piece
};

}  // namespace ws
