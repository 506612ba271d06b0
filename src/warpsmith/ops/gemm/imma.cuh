// IMMA: packed weights times a few tokens on the integer tensor cores. No weight is ever turned into a float.
//
// Weights go straight from global memory to registers, and are the A operand of mma.m16n8k32. A lane loads whole
// vectors, so the four lanes of a quad hold four vectors of one row, each with a scale of its own. B is block-diagonal
// to keep them apart: columns 2t and 2t + 1 are zero except against lane t's part of K. Those are also the two columns
// of the result that lane t receives. So each lane gets its own vector's dot products with two planes of activations
// (planes.cuh), and applies its own scale, with no shuffle and no special layout of the weights.
#pragma once

#include "ops/gemm/planes.cuh"
#include "ops/gemm/weight_rows.cuh"
#include "ops/thread_group.cuh"

namespace ws {

constexpr int kQuad = 4, kQuads = kWarp / kQuad;
constexpr int kLaneRows = 2, kTileRows = kLaneRows * kQuads;  // of one mma
constexpr int kLineVecs = 2 * kQuad;                          // a quad takes a cache line of a row at a step

// `ImmaConfig` in imma.py chooses these, and says what each is.
template <int kTokens_, int kWarpsPerRow, int kWarps_, int kPasses_, int kLoadsInFlight_>
struct ImmaConfig {
  static constexpr int kTokens = kTokens_, kWarps = kWarps_, kSplits = kWarpsPerRow, kPasses = kPasses_;
  static constexpr int kLoadsInFlight = kLoadsInFlight_, kThreads = kWarps * kWarp;
  static constexpr int kPassTiles = kWarps / kSplits, kBlockRows = kPasses * kPassTiles * kTileRows;
};

// A block's shared memory: its input, and the sums of each split of K.
template <class Config, int kK>
struct ImmaStorage {
  Planes<Config::kTokens, kK, Config::kThreads> x;
  float partial[Config::kSplits][Config::kTokens][Config::kBlockRows];

  template <int kLaunchedBytes>
  WS_DEVICE static ImmaStorage& get() {
    static_assert(sizeof(ImmaStorage) <= kLaunchedBytes);
    return *static_cast<ImmaStorage*>(dynamic_shared());
  }

  WS_DEVICE float sum(int token, int row) const {
    float total = partial[0][token][row];
#pragma unroll
    for (int split = 1; split < Config::kSplits; ++split) total += partial[split][token][row];
    return total;
  }
};

// A lane's share of a cache line, in rows that are kWidth long: two neighbouring vectors. Past the end of a row it
// repeats the last.
template <class Packed, int kWidth>
struct Line {
  using Reader = Packed;
  static constexpr int kVec = Reader::kVec, kRowVecs = kWidth / kVec, kRowLines = ceil_div(kRowVecs, kLineVecs);
  static constexpr bool kWhole = kRowVecs % kLineVecs == 0;
  Reader half[2];

  WS_DEVICE static uint32 vec(uint32 line, int half) {
    const uint32 vec = line * kLineVecs + threadIdx.x % kQuad * 2 + half;
    return kWhole ? vec : ws::min<uint32>(vec, kRowVecs - 1);
  }

  WS_DEVICE static Line load(const Matrix& matrix, int expert, int row, int line) {
    Line loaded;
    if constexpr (kWhole) {
      Reader::load_pair(loaded.half, matrix, expert, row, vec(line, 0));
    } else {
      loaded = {Reader::load_half(matrix, expert, row, vec(line, 0)),
                Reader::load_half(matrix, expert, row, vec(line, 1))};
    }
    return loaded;
  }
};

// A warp's mainloop over kMatrices matrices side by side. A block's rows are cut into tiles, of which a lane has two
// rows. `load(tile, quad, matrix, line)` gives a `Line` of each.
template <class Config, class Line, int kMatrices, class Load>
class ImmaMainloop {
  using Reader = typename Line::Reader;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kVec = Reader::kVec, kOctets = kVec / 8, kSpans = kVec / Reader::kSpan;
  static constexpr int kLines = kMatrices * Line::kRowLines, kSteps = ceil_div(kLines, Config::kSplits);
  static constexpr int kItems = Config::kPasses * kSteps, kInFlight = ws::min(Config::kLoadsInFlight, kItems);
  using Weights = decltype((*static_cast<Load*>(nullptr))(0, 0, 0, 0));

  struct Fragments {
    uint32 a[kOctets][4];
    Affine affine[kLaneRows][kSpans];
  };

 public:
  // Issues the first loads.
  WS_DEVICE explicit ImmaMainloop(Load load) : load(load) {
#pragma unroll
    for (int item = 0; item < kInFlight; ++item) fetch(in_flight[item], item);
    keep_loads_above();
  }

  // Leaves the warp's part of each row's sum in `partial`, or adds it with kAccumulate. The rows meet the input from
  // its value kFirst on. Each line in flight is replaced as soon as it is unpacked.
  template <int kFirst = 0, bool kAccumulate = false, class Storage>
  WS_DEVICE void run(Storage& storage) {
    float acc[kTokens][kLaneRows] = {};
#pragma unroll 1
    for (uint32 first = 0; first < kItems; first += kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32 item = first + i, step = kInFlight % kSteps ? item % kSteps : i % kSteps;
        if (kItems % kInFlight && item >= kItems) break;
        const uint32 line = line_of(step), k = kFirst + matrix_of(step) * Line::kRowVecs * kVec;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const bool within = Line::kWhole || line * kLineVecs + 2 * slot() + half < Line::kRowVecs;
          const Fragments weights = unpack(in_flight[i], half, within);
          if (half == 1) {
            if (item + kInFlight < kItems) fetch(in_flight[i], item + kInFlight);
            keep_loads_above();
          }
          if (!has(step)) continue;
          const uint32 start = k + Line::vec(line, Line::kWhole ? 0 : half) * kVec;
          multiply(acc, weights, storage.x, start, Line::kWhole ? half * kVec : 0);
        }
        if (step < kSteps - 1) continue;

#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          const float sum = ThreadGroup<kWarp, kQuad>::sum(acc[token]);
          if (slot() < kLaneRows) {
            float& partial = storage.partial[split][token][tile(item) * kTileRows + slot() * kQuads + quad()];
            partial = kAccumulate ? partial + sum : sum;
          }
#pragma unroll
          for (float& row : acc[token]) row = 0.0f;
        }
      }
    }
  }

 private:
  Load load;
  const uint32 warp = uniform(warp_index()), split = warp % Config::kSplits;
  Weights in_flight[kInFlight] = {};
  Vector<uint8, kVec> b[2] = {};  // lanes off the diagonal never load, and so keep these zeros

  WS_DEVICE static uint32 quad() { return threadIdx.x % kWarp / kQuad; }
  WS_DEVICE static uint32 slot() { return threadIdx.x % kQuad; }
  WS_DEVICE uint32 tile(uint32 item) const { return item / kSteps * Config::kPassTiles + warp / Config::kSplits; }

  // The warps of a row take its lines in turn, so that they read neighbouring ones at the same time.
  WS_DEVICE uint32 index(uint32 step) const { return step * Config::kSplits + split; }
  WS_DEVICE bool has(uint32 step) const { return kLines % Config::kSplits == 0 || index(step) < kLines; }
  WS_DEVICE uint32 matrix_of(uint32 step) const { return kMatrices == 1 ? 0 : index(step) / Line::kRowLines; }
  WS_DEVICE uint32 line_of(uint32 step) const { return kMatrices == 1 ? index(step) : index(step) % Line::kRowLines; }

  WS_DEVICE void fetch(Weights& weights, uint32 item) const {
    if (const uint32 step = item % kSteps; has(step))
      weights = load(tile(item), quad(), matrix_of(step), line_of(step));
  }

  // A lane past the end of a row gets a scale of zero.
  WS_DEVICE static Fragments unpack(const Weights& weights, int half, bool within) {
    Fragments fragments;
    weights.each([&](int row, const Line& line) {
      const Reader& reader = line.half[half];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const Octet codes = reader.format.octet(reader.codes, i);
        fragments.a[i][row] = codes.word[0], fragments.a[i][row + 2] = codes.word[1];
      }
#pragma unroll
      for (int span = 0; span < kSpans; ++span)
        fragments.affine[row][span] = within ? reader.format.affine(span) : Affine{};
    });
    return fragments;
  }

  // acc += scale * (codes . x - kZero * sum(x)) + offset * sum(x), for each span of the vectors that start at k +
  // ahead. `ahead` is a constant, which the loads take as an offset.
  template <class Input>
  WS_DEVICE void multiply(float (&acc)[kTokens][kLaneRows], const Fragments& weights, const Input& x, uint32 k,
                          int ahead) {
    const uint128* chunks = x.chunks + quad() % 2 * Input::kStride + k / sizeof(uint128) + ahead / sizeof(uint128);
    const PlaneScale* scales = x.scales + k / kStepValues + ahead / kStepValues;
    int dots[Input::kColumns / 2][kSpans][4] = {};
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
#pragma unroll
      for (int pair = (kPlanes * token + 1) / 2; pair <= (kPlanes * token + kPlanes - 1) / 2; ++pair) {
        auto& planes = b[pair % 2];
        if (quad() / 2 == slot()) {
#pragma unroll
          for (int i = 0; i < planes.kChunks; ++i)
            planes.chunk[i] = load_shared(chunks + 2 * pair * Input::kStride + i);
        }
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          imma(dots[pair][i * kSpans / kOctets], weights.a[i], {planes.word(2 * i), planes.word(2 * i + 1)});
        }
      }

      const PlaneScale scale = scales[token * Input::kScales];
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const bool second_half = kVec < kStepValues ? (k + ahead) % kStepValues : span;
        const float x_sum = Reader::kSpan == kStepValues ? scale.sum
                            : second_half                ? scale.half_sum[1]
                                                         : scale.half_sum[0];
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          const auto plane = [&](int p) {
            const int column = kPlanes * token + p;
            return dots[column / 2][span][2 * row + column % 2];
          };
          float dot = fmaf(256 * plane(1) + plane(0), scale.step, Reader::kZero ? -Reader::kZero * x_sum : 0.0f);
          dot = fmaf(plane(2), 65536.0f * scale.step, dot);
          acc[token][row] = fmaf(weights.affine[row][span].scale, dot, acc[token][row]);
          if constexpr (Reader::kOffset)
            acc[token][row] = fmaf(weights.affine[row][span].offset, x_sum, acc[token][row]);
        }
      }
    }
  }
};

template <class Config, class Line, int kMatrices = 1, class Load>
WS_DEVICE auto start_imma(Load load) {
  return ImmaMainloop<Config, Line, kMatrices, Load>(load);
}

// The mainloop over kBlockRows rows of one matrix, from `first_row` on.
template <class Config, class Reader, int kN, int kK>
WS_DEVICE auto start_imma(const Matrix& matrix, int first_row) {
  return start_imma<Config, Line<Reader, kK>>([=](int tile, int row, int, int line) {
    row += first_row + tile * kTileRows;
    return Rows<Line<Reader, kK>, kLaneRows>::template load<kN, kQuads>(matrix, 0, row, line);
  });
}

}  // namespace ws
