// What the kernels of this folder pass to each other.
//
// A pair is one row's choice of one expert. Its *place* is its rank among the pairs sorted by expert, where each expert
// starts at a multiple of 8. A *group* is a run of one expert's places, which a product takes at once.
//
// The inputs and the sums of a product are fp16 *strips*: [width / 64, places, 64]. So a group's part of a strip is one
// run of memory, which is swizzled as the tensor cores want it. Both are rotated, and scaled place by place.
#pragma once
#include "runtime/warp.cuh"

constexpr int LINE_BYTES = 128;  // of one place in one strip

struct alignas(16) Group {
  int expert, first, rows;  // 8 divides the last two
};

// Where a byte of a line lies, from the start of a strip or of a group in it.
__device__ inline u32 in_strip(u32 place, u32 byte) { return place * LINE_BYTES + (byte ^ place % 8 * 16); }

// The orders in which a warp may hold 128 values, four a lane.
enum Order {
  PLAIN,
  SUMS,    // as a product stores them: columns c and c + 8 of a tile are neighbours
  INPUTS,  // bits 1 and 4 of the index have changed places, so that a lane's four are neighbours where a product reads them
};

// Each lane's part of the two matrices of a Rotation, as `mma` takes them.
struct alignas(16) RotationTable {
  pair lanes[32][2][4] = {};

  // From an index along a product's operand to that of the value.
  static constexpr int plain(int k) { return k & 1 | k >> 2 & 2 | k << 1 & 12; }
  static constexpr u32 sign(int bits) { return (0x6996 >> bits & 1) << 15; }

  constexpr RotationTable(Order from, Order to) {
    for (int entry = 0; entry < 256; entry++) {
      const int lane = entry / 8, i = entry / 2 % 4, j = entry % 2, m = lane / 4 + i % 2 * 8, k = lane % 4 * 2 + i / 2 * 8 + j;
      const int source = from == SUMS ? plain(k) >> 1 | j << 3 : plain(k), n = to == INPUTS ? m & 6 | m >> 3 | m << 3 & 8 : m;
      lanes[lane][0][i] |= (0x2C00 | sign(plain(m) & source)) << 16 * j;           // 1/16
      lanes[lane][1][i] |= (n ^ k) & 8 ? 0 : (0x3C00 | sign(n & k & 7)) << 16 * j;  // 1
    }
  }
};

template <Order FROM, Order TO> __device__ constexpr RotationTable ROTATION_TABLE(FROM, TO);

// The Hadamard rotation times 2^-1/2, as two products: of 16 points and then of 8. Nothing grows in the first.
template <Order FROM, Order TO> struct Rotation {
  pair matrices[2][4];

  __device__ Rotation() { load_words<8>(matrices[0], ROTATION_TABLE<FROM, TO>.lanes[lane_id()]); }

  __device__ void operator()(float (&v)[4], uint2 values) const {
    float halfway[4] = {};
    mma(halfway, matrices[0], values.x, values.y);
    const uint2 rounded = to_pairs(halfway);
    UNROLL for (int i = 0; i < 4; i++) v[i] = 0;
    mma(v, matrices[1], rounded.x, rounded.y);
  }
};

// Where a lane's four of place 0 lie, in a run of 128 sums that it holds in the order SUMS. Strips have under 2 GiB in all.
__device__ inline u32 of_sums(u32 places, u32 run) { return (2 * run + lane_id() / 16) * places * LINE_BYTES | lane_id() % 16 * 8; }

// The same for inputs in the order INPUTS. In a line, product j of 16 inputs has pairs j and j + 4 from each of four rows of
// tiles, since a lane decodes all the inputs of one tile.
__device__ inline u32 of_inputs(u32 places, u32 run) {
  const u32 lane = lane_id();
  return (2 * run + lane / 16) * places * LINE_BYTES | lane & 8 | lane << 3 & 48 | lane << 6 & 64;
}
