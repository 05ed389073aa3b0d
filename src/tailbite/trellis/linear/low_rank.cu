// Adds low-rank updates to the outputs of a product that has not done so itself, in two launches after it.
// Constants: those of product.cuh, with ROWS = 1.
#include "trellis/linear/low_rank.cuh"

// A row's products with the matrix's `down`. They lie in the place of the letters.
__device__ float* inner(const Adapted& p, int matrix, int row) {
  i64 ranks = 0, before = 0;
  UNROLL for (int i = 0; i < MATRICES; i++) ranks += p.updates.of[i].rank, before += i < matrix ? p.updates.of[i].rank : 0;
  return (float*)p.updates.letters + row * ranks + before;
}

// Grid (the highest rank / 4, rows, MATRICES).
extern "C" __global__ void __launch_bounds__(WARPS * 32) lower(const __grid_constant__ Adapted p) {
  HelperSums& shared = shared_memory<HelperSums>();
  static_assert(sizeof(shared) == SHARED_BYTES, "plan.py must agree");
  const int rank = 4 * blockIdx.x, row = blockIdx.y, matrix = blockIdx.z;
  admit_next_kernel();
  if (rank >= p.updates.of[matrix].rank) return await_previous_kernel();
  const u16* down = p.updates.of[matrix].down + rank * p.in_features;
  for (int at = (row * WARPS * 32 + threadIdx.x) * 16; at < 4 * p.in_features; at += gridDim.y * WARPS * 32 * 16) prefetch(down + at);
  await_previous_kernel();
  sum_four_ranks(p, row, down, shared);
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const float4 four = four_ranks(p, shared, 0);
  if (threadIdx.x == 0) *(float4*)(inner(p, matrix, row) + rank) = four;
}

// Grid (panels of all matrices, rows / 8), eight warps: one for each row of a panel.
extern "C" __global__ void __launch_bounds__(256) lift(const __grid_constant__ Adapted p) {
  constexpr int AT_ONCE = 16;
  int matrix = 0;
  UNROLL for (int i = 1; i < MATRICES; i++) matrix += blockIdx.x >= p.updates.of[i].first_panel;
  const Update& update = p.updates.of[matrix];
  const int row = blockIdx.y * 8 + threadIdx.x / 32, column = (blockIdx.x - int(update.first_panel)) * 128 + lane_id() * 4;
  const int ranks = update.rank, width = int(p.matrices[matrix].out_features) - column;
  uint2 weights[AT_ONCE];
  auto load = [&](int first) {
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      weights[i] = first + i / 4 * 4 < ranks ? *(const uint2*)(update.up + (first + i) * p.matrices[matrix].n + column) : uint2{0, 0};
  };
  admit_next_kernel();
  load(0);
  await_previous_kernel();
  if (row >= p.rows || !ranks) return;
  const i64 at = row * p.y_stride + p.matrices[matrix].first_output + column;
  const bool whole = width >= 4 && at % 4 == 0;
  uint2 outputs = whole ? __ldcg((const uint2*)(p.y + at)) : uint2{0, 0};
  float v[4] = {};
#pragma unroll 1
  for (int first = 0; first < ranks; first += AT_ONCE) {
    if (first) load(first);
    const float own = lane_id() < AT_ONCE && first + lane_id() < ranks ? __ldcg(inner(p, matrix, row) + first + lane_id()) : 0.f;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const float factor = __shfl_sync(ALL_LANES, own, i);
      UNROLL for (int j = 0; j < 4; j++) v[j] += factor * to_float<IN_BF16>(weights[i], j);
    }
  }
  UNROLL for (int j = 0; j < 4; j++) v[j] += to_float<IN_BF16>(outputs, j);
  if (whole) *(uint2*)(p.y + at) = to_pairs<IN_BF16>(v);
  UNROLL for (int j = 0; j < 4; j++)
    if (!whole && j < width) p.y[at + j] = to_pair<IN_BF16>(v[j] + to_float<IN_BF16>(__ldcg(p.y + at + j)), 0.f);
}
