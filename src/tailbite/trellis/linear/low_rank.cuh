// Adds a low-rank update, (x down^T) up, to the product of gemv.cu within the same launch.
//
// The first blocks of the grid, its helpers, take no weights. They multiply x by `down`, four ranks at a time, and post
// those to every panel of the matrix. Ranks 4l to 4l + 3 travel in the place of lane l, so one letter holds them all.
// The warp that writes a panel's outputs multiplies its letter by `up`.
#pragma once
#include "runtime/mail.cuh"
#include "trellis/linear/product.cuh"

struct Update {
  const u16 *down, *up;  // [rank, in_features] and [rank, n], of the type of x
  i64 rank;              // a multiple of 4 up to 128; 0 for a matrix that has no update
  i64 first_panel;       // its place in `letters`
};

struct Updates {
  Update of[MATRICES];
  void* letters;  // scratch: a Mailbox for each row of each panel
  i64 helpers;
};

struct Adapted : Product {
  Updates updates;

  __device__ Mailbox& box(int matrix, int panel, int row) const {
    return ((Mailbox*)updates.letters)[(updates.of[matrix].first_panel + panel) * ROWS + row];
  }
};

// Each warp's sums for four ranks, and its sum of the squares of x.
using HelperSums = float[ROWS][5][WARPS];

__device__ inline void sum_four_ranks(const Product& p, int first_row, const u16* down, HelperSums& shared) {
  constexpr int AT_ONCE = ROWS == 1 ? 4 : 4 / ROWS, SPAN = WARPS * 128;
  constexpr u32 ONES = 0x3c003c00;
  const int width = p.in_features;
  float sums[ROWS][5] = {};
#pragma unroll 1
  for (int start = threadIdx.x * 4; start < width; start += AT_ONCE * SPAN) {
    uint2 weights[AT_ONCE][4] = {};
    Factors factors[AT_ONCE];
    Inputs inputs[AT_ONCE][ROWS];
    UNROLL for (int j = 0; j < AT_ONCE; j++) {
      const int at = start + j * SPAN;
      if (at >= width) continue;
      factors[j].suh = {ONES, ONES};
      if (NORMED) factors[j].norm = *(const uint2*)(p.norm + at);
      UNROLL for (int rank = 0; rank < 4; rank++) weights[j][rank] = *(const uint2*)(down + rank * width + at);
      UNROLL for (int row = 0; row < ROWS; row++)
        if (row < p.rows) inputs[j][row].load(p, p.input(first_row + row), at);
    }
    UNROLL for (int j = 0; j < AT_ONCE; j++)
      UNROLL for (int row = 0; row < ROWS; row++) {
        float v[4];
        inputs[j][row].scale(v, p, factors[j]);
        UNROLL for (int i = 0; i < 4; i++) {
          const float x = to_float<IN_BF16>(inputs[j][row].x, i);
          UNROLL for (int rank = 0; rank < 4; rank++) sums[row][rank] += v[i] * to_float<IN_BF16>(weights[j][rank], i);
          sums[row][4] += x * x;
        }
      }
  }
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int i = 0; i < 4 + NORMED; i++) shared[row][i][threadIdx.x / 32] = warp_sum(sums[row][i]);
}

// What all the warps' sums come to for a row.
__device__ inline float4 four_ranks(const Product& p, const HelperSums& shared, int row) {
  float sums[5];
  UNROLL for (int i = 0; i < 4 + NORMED; i++) sums[i] = warp_sum(lane_id() < WARPS ? shared[row][i][lane_id()] : 0.f);
  const float scale = NORMED ? inverse_rms(p, sums[4]) : 1.f;
  return {sums[0] * scale, sums[1] * scale, sums[2] * scale, sums[3] * scale};
}

// Calls work(matrix, first rank) for this block's share of all the matrices' ranks.
template <typename Work> __device__ void for_own_ranks(const Updates& updates, Work work) {
  int rank = 4 * blockIdx.x;
#pragma unroll 1
  for (int matrix = 0; matrix < MATRICES; rank -= int(updates.of[matrix++].rank))
#pragma unroll 1
    for (; rank < updates.of[matrix].rank; rank += 4 * int(updates.helpers)) work(matrix, rank);
}

__device__ inline void help(const Adapted& p) {
  HelperSums& shared = shared_memory<HelperSums>();
  auto down = [&](int matrix, int rank) { return p.updates.of[matrix].down + rank * p.in_features; };
  for_own_ranks(p.updates, [&](int matrix, int rank) {
    for (int at = threadIdx.x * 32; at < 4 * p.in_features; at += WARPS * 32 * 32) prefetch(down(matrix, rank) + at);
  });
  await_previous_kernel();
  for_own_ranks(p.updates, [&](int matrix, int rank) {
    sum_four_ranks(p, 0, down(matrix, rank), shared);
    sync_named(1, 32 * WARPS);
    UNROLL for (int row = 0; row < ROWS; row++) {
      const float4 four = four_ranks(p, shared, row);
      if (row >= p.rows || lane_id() != rank / 4) continue;
#pragma unroll 1
      for (int panel = threadIdx.x / 32; panel < p.matrices[matrix].n / 128; panel += WARPS) p.box(matrix, panel, row).post(four);
    }
    sync_named(1, 32 * WARPS);
  });
}

__device__ inline void prefetch_update(const Adapted& p, int matrix, int panel) {
  const Update& update = p.updates.of[matrix];
#pragma unroll 1
  for (int rank = lane_id() / 4; rank < update.rank; rank += 8)
    prefetch(update.up + rank * p.matrices[matrix].n + panel * 128 + lane_id() % 4 * 32);
}

// Adds the update of a lane's four outputs of a panel's row to v.
__device__ inline void add_update(float (&v)[4], const Adapted& p, int matrix, int panel, int row) {
  constexpr int AT_ONCE = 16;
  const int ranks = p.updates.of[matrix].rank;
  const u16* up = p.updates.of[matrix].up + panel * 128 + lane_id() * 4;
  float4 own = {};
#pragma unroll 1
  for (int first = 0; first < ranks; first += AT_ONCE) {
    uint2 weights[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (first + i / 4 * 4 < ranks) weights[i] = *(const uint2*)(up + (first + i) * p.matrices[matrix].n);
    if (first == 0 && lane_id() * 4 < ranks) {
      Mailbox& box = p.box(matrix, panel, row);
      Mailbox::Letter letter;
      Patience patience;
      do letter = box.look();
      while (!letter.arrived() && patience.lasts());
      own = box.take(letter);
    }
    const float four[4] = {own.x, own.y, own.z, own.w};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const float factor = __shfl_sync(ALL_LANES, four[i % 4], (first + i) / 4);
      UNROLL for (int column = 0; column < 4; column++) v[column] += factor * to_float<IN_BF16>(weights[i], column);
    }
  }
}
