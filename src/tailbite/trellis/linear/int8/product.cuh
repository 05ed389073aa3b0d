// What both int8 products do around their tensor cores: weights become bytes before, and sums become outputs after.
// Constants: those of job.cuh and format.cuh; BIASED, if any matrix is; RESIDUAL.
#pragma once
#include "trellis/format/format.cuh"
#include "trellis/linear/int8/job.cuh"
#include "trellis/linear/operands.cuh"
#include "trellis/linear/tile_rotation.cuh"

static_assert(MUL1, "only mul1 has weights that are whole numbers");

constexpr int WARPS = 8, PANEL_BYTES = 8 * TILE_BYTES;

// A step's even rows of tiles, and then its odd ones.
using Weights = u8[8][staged_bytes(PANEL_BYTES)];

// Where a patch's weights are.
struct Panel {
  const u8* start;
  u32 row_bytes;

  __device__ Panel(const Job& job, const Patch& patch)
      : start(job.matrices[patch.matrix].trellis + patch.panel * PANEL_BYTES),
        row_bytes(int(job.matrices[patch.matrix].n) / 16 * TILE_BYTES) {}
  __device__ const u8* row(int step, int i) const { return start + u64(u32(8 * step + i % 4 * 2 + i / 4)) * row_bytes; }
};

// Half a step of one column of tiles. Lane (g, t) has all 16 inputs of columns g and g + 8, in the half's t-th tile.
struct Half : Run<32> {
  __device__ Half(const Weights& weights, int half, int tile)
      : Run<32>((const u32*)weights[4 * half + lane_id() % 4] + tile * TILE_WORDS, lane_id() / 4) {}

  // The A operand for the 32 bytes of Inputs from 64 * second + 32 * half on.
  __device__ void to_bytes(u32 (&a)[4], int second) const {
    // 64 (s - 509), whose second byte is the rounded weight.
    auto scaled = [&](int position) { return __dp4a(summands(state_by_shifts(*this, position)), 0x40404040u, u32(-509 * 64)); };
    UNROLL for (int i = 0; i < 4; i++) {
      const int at = second * 16 + i % 2 * 4 + i / 2 * 2;
      a[i] = __byte_perm(__byte_perm(scaled(at), scaled(at + 1), 0x51), __byte_perm(scaled(at + 8), scaled(at + 9), 0x51), 0x5410);
    }
  }
};

// The sums of bytes, in the unit of the wide steps.
template <typename Whole, int COUNT> __device__ void narrow(float (&to)[COUNT], const Whole (&sums)[COUNT], const Job& job) {
  const float factor = narrowing(job);
  UNROLL for (int i = 0; i < COUNT; i++) to[i] = int(sums[i]) * factor;
}

// Once `prepare` has ended, one warp of the product clears the stamps of its votes.
__device__ inline void wipe_votes(const Job& job) {
  for (int at = blockIdx.x * 32 + lane_id(); at < MATRICES * SAMPLES * 2 * int(job.steps); at += gridDim.x * 32) job.votes[at] = uint4{0, 0, 0, 0};
}

// The sums of 16 places in fp16, as [moved column][place / 8].
struct Slab {
  uint4 pieces[256];

  // The swizzle spreads over all banks both two lines of two slabs, and eight lines of one piece.
  __device__ static int index(int slab, int line, int half) { return (line ^ slab % 2 * 2) * 2 + (half ^ line / 4 % 2); }
};

// A patch's sums. Of each 32 rows, row 8j + 2t + i stands in place 8t + 2j + i.
struct Sums {
  Slab slabs[ROWS / 16];

  __device__ uint4& at(int line, int piece) { return slabs[piece / 2].pieces[Slab::index(piece / 2, line, piece % 2)]; }
  __device__ static int row(int place) { return place & ~30 | (place & 6) << 2 | (place & 24) >> 2; }

  // A warp's sums of one tile of columns, as the tensor cores leave them.
  template <int COUNT> __device__ void put(const float (&sums)[COUNT], int tile, int first_row) {
    auto two = [&](int i) { return to_pair(sums[i], sums[i + 1]); };
    const int line = moved_column(16 * tile + lane_id() / 4), piece = first_row / 8 + lane_id() % 4;
    UNROLL for (int i = 0; i < COUNT; i += 16)
      UNROLL for (int half = 0; half < 2; half++) {
        const int j = i + 2 * half;
        at(line + 4 * half, piece + i / 4) = uint4{two(j), two(j + 4), two(j + 8), two(j + 12)};
      }
  }

  // Where a block leaves its part of a patch that is cut.
  __device__ static Sums& of_run(const Job& job, int block, int patch) {
    return reinterpret_cast<Sums*>(job.pieces)[block + patch - int(job.whole)];
  }
};

template <bool BFLOAT = false> __device__ void add(float (&v)[8], const uint4& eight) {
  UNROLL for (int i = 0; i < 8; i++) v[i] += to_float<BFLOAT>(eight, i);
}

template <bool BFLOAT = false> __device__ uint4 to_pairs(const float (&v)[8]) {
  return uint4{to_pair<BFLOAT>(v[0], v[1]), to_pair<BFLOAT>(v[2], v[3]), to_pair<BFLOAT>(v[4], v[5]), to_pair<BFLOAT>(v[6], v[7])};
}

// A warp's way from 16 places of a patch's sums to y, for QUARTERS of its columns from `quarter` on. Making it starts
// the loads, which the sums can then overtake. A lane has two rows, and of each quarter eight neighbours.
template <int QUARTERS> struct Outputs {
  const int slab, quarter;
  u16* to[2];
  int width[2];  // the outputs that are left in the row
  Scale scales[2];
  uint4 svh[QUARTERS], bias[QUARTERS] = {}, residual[2][QUARTERS] = {};

  __device__ Outputs(const Job& job, const Patch& patch, int slab, int quarter = 0) : slab(slab), quarter(quarter) {
    const Matrix& matrix = job.matrices[patch.matrix];
    const int column = 128 * patch.panel + 32 * quarter + lane_id() % 4 * 8;
    UNROLL for (int i = 0; i < QUARTERS; i++) {
      svh[i] = __ldg((const uint4*)(matrix.svh + column) + 4 * i);
      if (BIASED && matrix.bias) bias[i] = __ldg((const uint4*)(matrix.bias + column) + 4 * i);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const int mine = Sums::row(16 * slab + 8 * half + lane_id() / 4), row = patch.group * ROWS + mine;
      const i64 at = row * job.y_stride + (int(matrix.first_output) + column);
      to[half] = job.y + at, width[half] = row < int(job.rows) ? int(matrix.out_features) - column : 0;
      const uint2 scale = __ldcg((const uint2*)(job.scales + patch.slot(job) * ROWS + mine));
      scales[half] = {__uint_as_float(scale.x), __uint_as_float(scale.y)};
      UNROLL for (int i = 0; i < QUARTERS; i++)
        if (RESIDUAL && 32 * i < width[half]) residual[half][i] = __ldcg((const uint4*)(job.residual + at) + 4 * i);
    }
  }

  // The sums lie in shared memory.
  __device__ void write(const Slab& sums) const {
    const int lane = lane_id();
    const uint4* first = sums.pieces + Slab::index(slab, lane / 16 * 8 + lane % 8, lane / 8 % 2);
    pair a[8][4];
    Quad v[8][2];
    UNROLL for (int tile = 0; tile < 8; tile++) load_transposed(a[tile], first + 32 * tile);
    // These signs move the quarter to the front of the rotation's result.
    if (QUARTERS < 4) UNROLL for (int i = 0; i < 32; i++) a[i / 4][i % 4] ^= __popc(i / 8 & quarter) % 2 ? 0x80008000 : 0;
    rotate_across(a);
    rotate_within(v, a);
    UNROLL for (int i = 0; i < QUARTERS; i++)
      UNROLL for (int half = 0; half < 2; half++) {
        float y[8];
        UNROLL for (int j = 0; j < 8; j++) y[j] = v[2 * i + j / 4][half][j % 4] * scales[half].unit;
        if (i + quarter == 0 && lane % 4 == 0) y[0] += scales[half].shift * 128;  // what all sums share is rotated into the first
        UNROLL for (int j = 0; j < 8; j++) y[j] *= to_float(svh[i], j);
        if (BIASED) add(y, bias[i]);
        if (RESIDUAL) add<IN_BF16>(y, residual[half][i]);
        const uint4 packed = to_pairs<IN_BF16>(y);
        if (32 * i < width[half]) ((uint4*)to[half])[4 * i] = packed;
      }
  }
};

// A warp's share of a whole patch.
template <typename Wait> __device__ void write_patch(const Job& job, const Patch& patch, Sums& sums, int warp, Wait await_sums) {
  constexpr int QUARTERS = ROWS < 128 ? ROWS / 32 : 4, PARTS = 4 / QUARTERS, SLABS = ROWS / 16;
  const Outputs<QUARTERS> first(job, patch, warp / PARTS, warp % PARTS * QUARTERS);
  if constexpr (SLABS <= WARPS) {
    await_sums();
    first.write(sums.slabs[first.slab]);
  } else {
    const Outputs<QUARTERS> second(job, patch, min(warp + WARPS, SLABS - 1));
    await_sums();
    first.write(sums.slabs[first.slab]);
    if (warp + WARPS < SLABS) second.write(sums.slabs[second.slab]);
  }
}

// Adds up the runs of the patches that were cut. Grid (those patches, ROWS / 16), four warps. It starts only once the
// product has awaited all before it.
extern "C" __global__ void __launch_bounds__(128, 8) finish(const __grid_constant__ Job job) {
  constexpr int AT_ONCE = 5;
  Slab& total = shared_memory<Slab>();
  const u32 number = int(job.whole) + blockIdx.x, steps = job.steps, run = job.run;
  const int first = blockIdx.x * steps / run, last = ((blockIdx.x + 1) * steps - 1) / run;
  admit_next_kernel();
  const Outputs<1> outputs(job, Patch(job, number), blockIdx.y, warp_id());
  await_previous_kernel();
  pair sums[2][4] = {};
#pragma unroll 1
  for (int from = first; from <= last; from += AT_ONCE) {
    uint4 pieces[AT_ONCE][2] = {};
    UNROLL for (int i = 0; i < 2 * AT_ONCE; i++)
      if (from + i / 2 <= last) pieces[i / 2][i % 2] = __ldcg(Sums::of_run(job, from + i / 2, number).slabs[blockIdx.y].pieces + i % 2 * 128 + threadIdx.x);
    UNROLL for (int i = 0; i < 8; i++) {
      float low = to_float(sums[i / 4][i % 4]), high = to_float(sums[i / 4][i % 4], true);
      UNROLL for (int j = 0; j < AT_ONCE; j++) low += to_float(pieces[j][i / 4], i % 4 * 2), high += to_float(pieces[j][i / 4], i % 4 * 2 + 1);
      sums[i / 4][i % 4] = to_pair(low, high);
    }
  }
  UNROLL for (int i = 0; i < 2; i++) store_words<4>(total.pieces + 128 * i + threadIdx.x, sums[i]);
  __syncthreads();
  outputs.write(total);
}
