// What both int8 products do around their tensor cores: weights become bytes before, and sums become outputs after.
// Constants: those of job.cuh and format.cuh; BIASED, if any matrix is; RESIDUAL.
#pragma once
#include "runtime/bytes.cuh"
#include "trellis/format/format.cuh"
#include "trellis/linear/int8/job.cuh"
#include "trellis/linear/tile_rotation.cuh"

static_assert(MUL1, "only mul1 has weights that are whole numbers");

constexpr int WARPS = 8, PANEL_BYTES = 8 * TILE_BYTES;

// A step's even rows of tiles, and then its odd ones. They lie 32 past a multiple of 128 bytes apart, and so share no bank.
using Weights = u8[8][(PANEL_BYTES + 95) / 128 * 128 + 32];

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
    auto scaled = [&](int position) { return __dp4a(summands(state(position)), 0x40404040u, u32(-509 * 64)); };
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

// A patch's sums in fp16, as [moved column][row / 8]. Of each 32 rows, row 8j + 2t + i stands in place 8t + 2j + i.
struct Sums {
  uint4 pieces[128][ROWS / 8];

  // The swizzle spreads over all banks both two lines of four pieces, and eight lines of one.
  __device__ uint4& at(int line, int piece) { return pieces[line][piece ^ (line % 2 * 4 | line / 2 % 4)]; }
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

// A warp's way from 16 places of a patch's sums to y. Making it starts the loads, which the sums can then overtake.
// A lane has two rows, and of each 32 columns eight neighbours.
struct Outputs {
  u16* to[2];
  int width[2];  // the outputs that are left in the row
  Scale scales[2];
  uint4 svh[4], bias[4] = {}, residual[2][4] = {};

  __device__ Outputs(const Job& job, const Patch& patch, int first_place) {
    const Matrix& matrix = job.matrices[patch.matrix];
    const int column = 128 * patch.panel + lane_id() % 4 * 8;
    UNROLL for (int i = 0; i < 4; i++) {
      svh[i] = __ldg((const uint4*)(matrix.svh + column) + 4 * i);
      if (BIASED && matrix.bias) bias[i] = __ldg((const uint4*)(matrix.bias + column) + 4 * i);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      const int mine = Sums::row(first_place + 8 * half + lane_id() / 4), row = patch.group * ROWS + mine;
      const i64 at = row * job.y_stride + (int(matrix.first_output) + column);
      to[half] = job.y + at, width[half] = row < int(job.rows) ? int(matrix.out_features) - column : 0;
      scales[half] = job.scales[patch.slot(job) * ROWS + mine];
      UNROLL for (int i = 0; i < 4; i++)
        if (RESIDUAL && 32 * i < width[half]) residual[half][i] = ((const uint4*)(job.residual + at))[4 * i];
    }
  }

  // `piece(line, half)` finds the first or the second eight places in shared memory.
  template <typename Piece> __device__ void write(Piece piece) const {
    const int lane = lane_id();
    const uint4* first = piece(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    pair a[8][4];
    Quad v[8][2];
    UNROLL for (int tile = 0; tile < 8; tile++) load_transposed(a[tile], first + tile * (piece(16, 0) - piece(0, 0)));
    rotate_across(a);
    rotate_within(v, a);
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int half = 0; half < 2; half++) {
        float y[8];
        UNROLL for (int j = 0; j < 8; j++) y[j] = v[2 * i + j / 4][half][j % 4] * scales[half].unit;
        if (i == 0 && lane % 4 == 0) y[0] += scales[half].shift * 128;  // what all sums share is rotated into the first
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
#pragma unroll 1
  for (int place = 16 * warp; place < ROWS; place += 16 * WARPS) {
    const Outputs outputs(job, patch, place);
    if (place == 16 * warp) await_sums();
    outputs.write([&](int line, int half) { return &sums.at(line, place / 8 + half); });
  }
}

// Adds up the runs of the patches that were cut. Grid (those patches, ROWS / 64), eight warps.
extern "C" __global__ void __launch_bounds__(256) finish(const __grid_constant__ Job job) {
  auto& lines = shared_memory<uint4[128][8]>();  // the same swizzle as in Sums
  const int warp = warp_id(), number = int(job.whole) + blockIdx.x, steps = job.steps, run = job.run;
  await_previous_kernel();
  admit_next_kernel();
  float sums[4][8] = {};
#pragma unroll 4
  for (int from = blockIdx.x * steps / run; from * run < (blockIdx.x + 1) * steps; from++)
    UNROLL for (int i = 0; i < 4; i++)
      add(sums[i], Sums::of_run(job, from, number).pieces[32 * i + threadIdx.x / 8][8 * blockIdx.y + threadIdx.x % 8]);
  UNROLL for (int i = 0; i < 4; i++) lines[32 * i + threadIdx.x / 8][threadIdx.x % 8] = to_pairs(sums[i]);
  __syncthreads();
  if (warp < 4)
    Outputs(job, Patch(job, number), 64 * blockIdx.y + 16 * warp).write([&](int line, int half) {
      return &lines[line][2 * warp + half ^ (line % 2 * 4 | line / 2 % 4)];
    });
}
