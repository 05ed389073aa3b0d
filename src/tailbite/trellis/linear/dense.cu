// Decodes W = diag(suh) P Q P diag(svh) to 16 bits, for a matrix product with many rows. With the rotations in W,
// the inputs and outputs need no pass of their own.
//
// A block takes 128 x 128 weights. Constants: those of format.cuh; IN_BF16; SHARED_BYTES.
#include "trellis/format/format.cuh"
#include "trellis/linear/tile_rotation.cuh"

struct Dense {
  const u32* trellis;    // [k / 16, n / 16, TILE_WORDS]
  const u16 *suh, *svh;  // [k], [n]
  u16* weight;           // [k, 128 * gridDim.x]: the columns from `first_column` on
  i64 n, first_column;
};

using Transposed = u16[128][136];  // [column][row] of P Q; 8 spare entries keep the columns in different banks
static_assert(sizeof(Transposed) == SHARED_BYTES, "plan.py must agree");

// Grid (columns / 128, k / 128), eight warps.
extern "C" __global__ void __launch_bounds__(256, 3) dense(const Dense d) {
  Transposed& transposed = shared_memory<Transposed>();
  const int lane = lane_id(), g = lane / 4, t = lane % 4, mine = warp_id() * 16;
  const i64 first_row = blockIdx.y * 128ll, first_column = d.first_column + blockIdx.x * 128ll;
  pair a[8][4];
  Quad v[8][2];

  UNROLL for (int tile = 0; tile < 8; tile++)
    Run<8>(d.trellis + ((first_row / 16 + tile) * (d.n / 16) + (first_column + mine) / 16) * TILE_WORDS, lane).decode(a[tile], 0);
  const float row_factors[2] = {to_float(d.suh[first_row + mine + g]) / 128, to_float(d.suh[first_row + mine + g + 8]) / 128};
  rotate_across(a);  // in fp16: these values are small, and half as many instructions
  rotate_within(v, a);
  const int moved = moved_column(mine + g);
  UNROLL for (int i = 0; i < 16; i++) *(uint2*)&transposed[moved + i % 2 * 4][i / 2 * 16 + 4 * t] = to_pairs(v[i / 2][i % 2]);
  __syncthreads();

  UNROLL for (int tile = 0; tile < 8; tile++)
    load_transposed(a[tile], &transposed[tile * 16 + lane / 16 * 8 + lane % 8][mine + lane / 8 % 2 * 8]);
  await_previous_kernel();
  rotate_within(v, a);
  rotate_across(v, [](Quad& low, Quad& high) {
    UNROLL for (int i = 0; i < 4; i++) {
      const float sum = low[i] + high[i];
      high[i] = low[i] - high[i], low[i] = sum;
    }
  });
  UNROLL for (int tile = 0; tile < 8; tile += 2) {
    const int column = tile * 16 + 8 * t;
    const uint4 both = __ldg((const uint4*)(d.svh + first_column + column));
    const uint2 factors[2] = {{both.x, both.y}, {both.z, both.w}};
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 8; i++) v[tile + i / 4][half][i % 4] *= row_factors[half] * to_float(factors[i / 4], i % 4);
      const uint2 low = to_pairs<IN_BF16>(v[tile][half]), high = to_pairs<IN_BF16>(v[tile + 1][half]);
      u16* row = d.weight + ((first_row + mine + half * 8 + g) * gridDim.x + blockIdx.x) * 128;
      *(uint4*)(row + column) = uint4{low.x, low.y, high.x, high.y};
    }
  }
}
