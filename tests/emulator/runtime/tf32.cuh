// The twin of the package's runtime/tf32.cuh.
#pragma once
#include "runtime/ptx.cuh"

inline void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  u32 rounded[4];
  for (int i = 0; i < 4; i++) {
    const u32 bits = __float_as_uint(a[i]);
    rounded[i] = a[i] != a[i] ? bits : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu, c[i] = 0;
  }
  multiply(c, rounded, __float_as_uint(b0), __float_as_uint(b1), [](u32 x, u32 y) { return __uint_as_float(x) * __uint_as_float(y); });
}
