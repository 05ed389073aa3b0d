// The 128-point Hadamard rotation of rotation.py.
#pragma once
#include "runtime/warp.cuh"

constexpr float ROTATION_NORM = 0.08838834764831845f;  // 1 / sqrt(128)

// A warp's 128 values, four consecutive ones a lane. The caller multiplies by ROTATION_NORM.
__device__ inline void butterflies(float (&v)[4]) {
  const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
  v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
  UNROLL for (int m = 1; m < 32; m *= 2) {
    const float sign = lane_id() & m ? -1.f : 1.f;
    UNROLL for (int i = 0; i < 4; i++) v[i] = fmaf(sign, v[i], __shfl_xor_sync(ALL_LANES, v[i], m));
  }
}
