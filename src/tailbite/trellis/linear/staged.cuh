// The launches round a product for a moderate number of rows: `prepare` rotates the inputs once, and `finish` adds up
// the blocks' sums and rotates the outputs. Between them runs gemm.cu or gemm_hopper.cu, which starts early.
// Constants: those of product.cuh, with ROWS a multiple of 8; ROUNDS. The includer defines prepared_byte.
#pragma once
#include "trellis/linear/operands.cuh"
#include "trellis/linear/product.cuh"

constexpr int ROW_TILES = ROWS / 8, PREPARE_WARPS = 16;

// Where a row's input, one of the 64 of a step, lies among the step's ROWS * 128 bytes. Even inputs start a pair.
__device__ int prepared_byte(int row, int input);

// One group's inputs for one matrix, in fp16 and step by step, and then each row's scale and the sum of its inputs.
struct Prepared {
  u8* inputs;
  float *scales, *totals;

  __device__ Prepared(const Product& p, int group, int matrix)
      : inputs(p.prepared + (group * MATRICES + matrix) * (ROWS * (2 * p.k + 8))), scales((float*)(inputs + ROWS * 2 * p.k)),
        totals(scales + ROWS) {}
};

struct PrepareMemory {
  u32 peaks[PREPARE_WARPS];
  float squares[PREPARE_WARPS], totals[PREPARE_WARPS];
};

// Grid (ROWS, groups, MATRICES). A row is scaled to a peak of 256 before a rotation that grows it at most 128 times, so
// neither large bf16 inputs nor small ones leave the range of fp16. ROUNDS runs of inputs a warp stay in registers between
// finding the peak and rotating; the rest of a longer row is read twice.
extern "C" __global__ void __launch_bounds__(PREPARE_WARPS * 32) prepare(const __grid_constant__ Product p) {
  constexpr int SPAN = PREPARE_WARPS * 128;
  PrepareMemory& memory = shared_memory<PrepareMemory>();
  const int row = blockIdx.x, group = blockIdx.y, warp = warp_id(), k = p.k;
  admit_next_kernel();
  if (!ROUTED)
    for (int at = threadIdx.x * 64; at < k; at += PREPARE_WARPS * 32 * 64) prefetch(p.matrices[blockIdx.z].suh + at);
  await_previous_kernel();
  const int output_row = p.output_row(group, row);
  if (output_row < 0) return;
  const u16 *x = p.input(output_row), *suh = p.matrix(blockIdx.z, group).suh + p.expert(group) * p.k;
  float v[ROUNDS][4];
  auto load = [&](int start) {
    Factors factors[ROUNDS];
    Inputs inputs[ROUNDS];
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      const int at = start + i * SPAN + threadIdx.x * 4;
      if (at < k) factors[i].load(p, suh, at), inputs[i].load(p, x, at);
    }
    UNROLL for (int i = 0; i < ROUNDS; i++) inputs[i].scale(v[i], p, factors[i]);
  };
  u32 largest = magnitude(1e-30f);
#pragma unroll 1
  for (int start = (k - 1) / (ROUNDS * SPAN) * (ROUNDS * SPAN); start >= 0; start -= ROUNDS * SPAN) {
    load(start);
    UNROLL for (int i = 0; i < 4 * ROUNDS; i++) largest = max(largest, magnitude(v[i / 4][i % 4]));
  }
  memory.peaks[warp] = __reduce_max_sync(ALL_LANES, largest);
  if (NORMED) memory.squares[warp] = sum_of_squares<PREPARE_WARPS * 32>(p, x);
  __syncthreads();

  const Prepared prepared(p, group, blockIdx.z);
  const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, memory.peaks[lane_id() % PREPARE_WARPS]));
  const float norm = NORMED ? inverse_rms(p, warp_sum(lane_id() < PREPARE_WARPS ? memory.squares[lane_id()] : 0.f)) : 1.f;
  if (threadIdx.x == 0) prepared.scales[row] = peak * norm * (ROTATION_NORM / 256.f);
  const float scale = __fdividef(256.f, peak);
  float total = 0;
#pragma unroll 1
  for (int start = 0; start < k; start += ROUNDS * SPAN) {
    if (start) load(start);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
      UNROLL for (int j = 0; j < 4; j++) v[i][j] *= scale;
      butterflies(v[i]);
      const int at = start + i * SPAN + threadIdx.x * 4;
      u8* step = prepared.inputs + at / 64 * (ROWS * 128ll);
      UNROLL for (int j = 0; j < 4; j += 2) {
        const pair rounded = to_pair(v[i][j], v[i][j + 1]);
        if (at < k) *(pair*)(step + prepared_byte(row, threadIdx.x % 16 * 4 + j)) = rounded;
        total += to_float(rounded) + to_float(rounded, true);
      }
    }
  }
  if (!MUL1) return;
  memory.totals[warp] = warp_sum(total);
  __syncthreads();
  total = 0;
  UNROLL for (int i = 0; i < PREPARE_WARPS; i++) total += memory.totals[i];
  if (threadIdx.x == 0) prepared.totals[row] = total;
}

// The panels of the matrices before matrix `index`.
__device__ inline int panels_before(const Product& p, int index) {
  int panels = 0;
  UNROLL for (int i = 0; i < MATRICES; i++) panels += i < index ? int(p.matrices[i].n) / 128 : 0;
  return panels;
}

// The sums that a block leaves for a row of a panel. From one such piece of a matrix to the next, the
// rank or the panel rises, so their sum tells the pieces apart.
__device__ inline float* piece(const Product& p, int index, int panel, int rank, int row) {
  const int before = panels_before(p, index) + (index ? int(p.matrices[index - 1].blocks_end) : 0);
  const i64 at = i64(blockIdx.y) * (panels_before(p, MATRICES) + p.matrices[MATRICES - 1].blocks_end) + before + panel + rank;
  return (float*)p.sums + (at * ROWS + row) * 128;
}

// Grid (panels of all matrices * ROWS / 8, groups), eight warps: one for each row of a panel.
extern "C" __global__ void __launch_bounds__(256) finish(const __grid_constant__ Product p) {
  const int row = blockIdx.x % ROW_TILES * 8 + warp_id();
  int index = 0;
  UNROLL for (int i = 1; i < MATRICES; i++) index += blockIdx.x / ROW_TILES >= panels_before(p, i);
  const Matrix& matrix = p.matrices[index];
  const u32 panel = blockIdx.x / ROW_TILES - panels_before(p, index), panel_units = p.k / 128;
  const int first = panel * panel_units / u32(matrix.units), last = ((panel + 1) * panel_units - 1) / u32(matrix.units);
  admit_next_kernel();
  await_previous_kernel();
  const int output_row = p.output_row(blockIdx.y, row);
  if (output_row < 0) return;
  const Outputs outputs(p, p.matrix(index, blockIdx.y), p.expert(blockIdx.y), panel, output_row);
  const Prepared prepared(p, blockIdx.y, index);
  const float scale = __ldcg(prepared.scales + row), total = MUL1 ? __ldcg(prepared.totals + row) : 0.f;
  float v[4] = {};
  constexpr int AT_ONCE = 5;
#pragma unroll 1
  for (int rank = first; rank <= last; rank += AT_ONCE) {
    float4 pieces[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (rank + i <= last) pieces[i] = __ldcg((const float4*)piece(p, index, panel, rank + i, row) + lane_id());
    UNROLL for (int i = 0; i < AT_ONCE; i++) add(v, pieces[i]);
  }
  UNROLL for (int i = 0; i < 4; i++) v[i] = weighted(v[i], total) * scale;
  outputs.write(v);
}
