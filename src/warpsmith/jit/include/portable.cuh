// `mma` for a GPU with no tensor cores, from shuffles and FP32 multiply-adds. Only decode attention relies on it;
// products have schedules of their own there.
#pragma once

namespace ws {

// A lane's quad holds its two rows of a, and two other quads its columns of b. Each member of those has a quarter of
// the terms. Unrolled, the loop lets a compiler make a whole tile's shuffles first, and their results spill.
template <class Element>
WS_DEVICE void mma(float (&sums)[4], const uint32 (&a)[4], const uint32 (&b)[2]) {
  const int quad = threadIdx.x % kWarp / 4, first_column = threadIdx.x % 4 * 2;
  sync_warp();  // keeps operands in shared memory from being hoisted out of a loop, into registers that are scarce
#pragma unroll 1
  for (int member = 0; member < 4; ++member) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pair rows[2], columns[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows[i] = unpack<Element>(shuffle(a[2 * half + i], 4 * quad + member));
        columns[i] = unpack<Element>(shuffle(b[half], 4 * (first_column + i) + member));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(rows[i / 2].high, columns[i % 2].high, fmaf(rows[i / 2].low, columns[i % 2].low, sums[i]));
      }
    }
  }
}

}  // namespace ws
