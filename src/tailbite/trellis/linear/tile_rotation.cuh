// The 128-point rotation of 16 rows that a warp holds as eight A operands, without its division by sqrt(128): a 16-point
// one inside these tiles, done by the tensor cores, and an 8-point one across them, done in registers.
#pragma once
#include "runtime/warp.cuh"

using Quad = float[4];

// The 8-point rotation across tiles.
template <typename T, int COUNT, typename Butterfly> __device__ void rotate_across(T (&x)[8][COUNT], Butterfly butterfly) {
  UNROLL for (int m = 1; m < 8; m *= 2)
    UNROLL for (int tile = 0; tile < 8; tile++)
      UNROLL for (int i = 0; i < COUNT; i++)
        if (!(tile & m)) butterfly(x[tile][i], x[tile + m][i]);
}

__device__ inline void rotate_across(pair (&a)[8][4]) {
  rotate_across(a, [](pair& low, pair& high) {
    const pair sum = add_pair(low, high);
    high = sub_pair(low, high), low = sum;
  });
}

// Rotates the 16 entries that each A operand has along its k. Lane (g, t) gets entries 4t .. 4t + 3 of rows g and g + 8.
__device__ inline void rotate_within(Quad (&v)[8][2], const pair (&a)[8][4]) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  UNROLL for (int half = 0; half < 2; half++) {
    const int to = g / 2 * 4 + half * 2 + g % 2;
    auto signs = [&](int from) { return 0x3C003C00u | u32(__popc(from & to) % 2) << 15 | u32(__popc((from + 1) & to) % 2) << 31; };
    const pair b0 = signs(2 * t), b1 = signs(2 * t + 8);
    UNROLL for (int tile = 0; tile < 8; tile++) {
      float c[4] = {};
      mma(c, a[tile], b0, b1);
      UNROLL for (int i = 0; i < 4; i++) v[tile][i / 2][half * 2 + i % 2] = c[i];
    }
  }
}

// Bit 2 of a column moves up to bit 4, across the tiles. The rotation treats all bits alike, and this way a lane ends up
// with eight neighbouring columns: from 16 * tile + 8t on, in an even tile and the next.
__device__ inline int moved_column(int column) { return column & 0x63 | (column & 4) << 2 | (column & 0x18) >> 1; }
