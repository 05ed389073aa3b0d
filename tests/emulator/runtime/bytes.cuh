// The twin of the package's runtime/bytes.cuh. A warpgroup's product ends as it begins, so a missing wait does not show.
#pragma once
#include "runtime/hopper.cuh"

inline int signed_dot(u32 x, u32 y) {
  int sum = 0;
  for (int i = 0; i < 32; i += 8) sum += (signed char)(x >> i) * (signed char)(y >> i);
  return sum;
}

inline void mma_signed(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { multiply(c, a, b0, b1, signed_dot); }

template <int SUMS> void warpgroup_signed(u32 (&d)[SUMS], const u32 (&a)[4], u64 b, bool add) {
  const uint4* all = exchange(uint4{a[0], a[1], a[2], a[3]});
  const std::vector<uint4> pieces = SharedMatrix{b, 0, 2 * SUMS, false}.read();
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < SUMS; i++) {
    const u32* row = &pieces[2 * (i / 4 * 8 + 2 * t + i % 2)].x;
    if (!add) d[i] = 0;
    for (int k = 0; k < 8; k++) d[i] += signed_dot((&all[g * 4 + k % 4].x)[i / 2 % 2 + k / 4 * 2], row[k]);
  }
}
