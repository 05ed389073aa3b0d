// Products of up to four rows, in which no weight is ever formed.
//
// Each is a sum (format.cuh), whose terms go to the tensor core as they are, against an activation repeated for each
// term: a weight costs one bit field, one multiply and, but for mul1, one mask. Under mul1 the terms are bytes, and an
// activation keeps 16 bits as a high and a low int8 column.
#pragma once
#include "trellis/format/format.cuh"

// Activations are scaled to this peak, which fits int16 (with the low byte's carry) and fp16 alike.
constexpr float PEAK = 32000.f;

template <bool BYTES> struct Accumulator { using type = float; };
template <> struct Accumulator<true> { using type = int; };
using Sum = Accumulator<MUL1>::type;

// Scales activations 4 * at to 4 * at + 3, and stores them. Each 16 take 32 bytes: fp16 numbers, or 16 high bytes and
// then 16 low ones. Under mul1 it gives the warp's total.
__device__ inline int store_activations(u8* activations, u32 at, float (&v)[4], float scale) {
  if constexpr (MUL1) {
    // Adding 1.5 * 2^23 leaves a whole number in the low bits. The low byte counts as signed, so 128 more carry into the high one.
    constexpr u32 SHIFT = 0x4b400080;
    u32 q[4];
    UNROLL for (int i = 0; i < 4; i++) q[i] = __float_as_uint(fmaf(v[i], scale, __uint_as_float(SHIFT)));
    const u32 early = __byte_perm(q[0], q[1], 0x5140), late = __byte_perm(q[2], q[3], 0x5140);
    u32* to = (u32*)activations + at * 2 - at % 4;
    to[0] = __byte_perm(early, late, 0x7632), to[4] = __byte_perm(early, late, 0x5410) ^ 0x80808080;
    return __reduce_add_sync(ALL_LANES, q[0] + q[1] + q[2] + q[3]) - 128 * SHIFT;
  } else {
    UNROLL for (int i = 0; i < 4; i++) v[i] *= scale;
    ((uint2*)activations)[at] = to_pairs(v);
    return 0;
  }
}

// Where a lane's activations lie in a step of 64. Columns 2r and 2r + 1 of the tensor core's B operand belong to row r.
template <int COUNT> __device__ int activations_place(int row_bytes) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  return g / 2 % COUNT * row_bytes + t * 32 + (MUL1 ? g % 2 * 16 : 0);
}

// Adds the stream's next step of 64 inputs. Lane (g, t) has the sums of row t for each tile's columns g and g + 8.
template <int HALVES = HALF_BITS, int TILES, typename Stream>
__device__ void multiply_step(Sum (&sums)[TILES][4], const u8* activations, Stream& stream) {
  u32 stored[MUL1 ? 4 : 8], repeated[16];
  load_words<MUL1 ? 4 : 8>(stored, activations);
  UNROLL for (int i = 0; i < 16; i++)
    repeated[i] = MUL1 ? __byte_perm(stored[i / 4], 0, i % 4 * 0x1111) : twice(stored[i / 2], i % 2);
  const u32* tiles = stream.next();
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    const Run<32, HALVES> run(tiles + tile * 4 * HALVES, lane_id() / 4);
    UNROLL for (int i = 0; i < 8; i++) {
      const int at = i / 2 * 8 + i % 2 * 2, input = i / 2 * 2 + i % 2 * 8;
      const u32 a[4] = {summands(run.state(at)), summands(run.state(at + 4)), summands(run.state(at + 1)),
                        summands(run.state(at + 5))};
      mma(sums[tile], a, repeated[input], repeated[input + 1]);
    }
  }
  stream.refill();
}
