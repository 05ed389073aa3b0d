// Chooses the experts of many rows, in two launches: `make_scores` is a matrix product, and `choose_rows` has a warp for a row.
// Constants: those of router.cuh; WARPS, ROWS and EXPERTS of a block of the first;
// CHOOSERS, the warps of the second. 8 divides the hidden size, and all rows start at multiples of 16 bytes.
#include "trellis/experts/router.cuh"

struct Routing : Router {
  const u16* x;   // [rows, hidden]
  float* scores;  // [rows, count + 1]: the last is the gate's logit
  int* ids;       // [rows, top_k + lists_shared], best first
  float* shares;  // the same: their weights
  float* gates;   // [rows], if there is a gate and the shared expert is not listed
  i64 rows;
};

template <typename Half> struct alignas(16) Eight {
  Half halves[2];
  __device__ float operator[](int i) const { return halves[i / 4][i % 4]; }
};

// Two numbers as the sums of two bf16 each, which keep 16 bits of any size.
__device__ inline void split(float a, float b, pair& high, pair& low) {
  high = to_pair<true>(a, b);
  low = to_pair<true>(a - to_float<true>(high), b - to_float<true>(high, true));
}

struct ScoreMemory {
  float sums[WARPS][ROWS][EXPERTS + 4];  // the first spare float, which keeps the rows in different banks, holds the squares
};

// Grid (rows / ROWS, (count + 1) / EXPERTS). A warp takes every WARPS-th run of 32 inputs, and a lane eight of them.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) make_scores(const __grid_constant__ Routing r) {
  ScoreMemory& memory = shared_memory<ScoreMemory>();
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, eights = r.hidden / 8, outputs = int(r.count) + (r.gate != nullptr);
  const Eight<Weights>* weight_rows[EXPERTS / 8];
  const Eight<Four<false>>* x_rows[ROWS / 8];
  UNROLL for (int i = 0; i < EXPERTS / 8; i++) weight_rows[i] = (const Eight<Weights>*)r.row(min(int(blockIdx.y) * EXPERTS + 8 * i + g, outputs - 1));
  UNROLL for (int i = 0; i < ROWS / 8; i++) x_rows[i] = (const Eight<Four<false>>*)(r.x + min(i64(blockIdx.x) * ROWS + 8 * i + g, r.rows - 1) * r.hidden);
  const float offset = r.norm ? float(r.norm_offset) : 1.f;
  float sums[EXPERTS / 16][ROWS / 8][4] = {}, squares[ROWS / 8] = {};
  await_previous_kernel(), admit_next_kernel();
#pragma unroll 2
  for (int start = 4 * warp; start < eights; start += 4 * WARPS) {
    const int at = min(start + t, eights - 1);
    const bool inside = start + t < eights;
    const Eight<Four<false>> norm = r.norm ? ((const Eight<Four<false>>*)r.norm)[at] : Eight<Four<false>>{};
    pair high[ROWS / 8][4], low[ROWS / 8][4];
    UNROLL for (int i = 0; i < ROWS / 8; i++) {
      const Eight<Four<false>> x = inside ? x_rows[i][at] : Eight<Four<false>>{};
      UNROLL for (int j = 0; j < 8; j++) squares[i] += x[j] * x[j];
      UNROLL for (int j = 0; j < 8; j += 2) split(x[j] * (norm[j] + offset), x[j + 1] * (norm[j + 1] + offset), high[i][j / 2], low[i][j / 2]);
    }
    UNROLL for (int tile = 0; tile < EXPERTS / 16; tile++) {
      const Eight<Weights> weights[2] = {weight_rows[2 * tile][at], weight_rows[2 * tile + 1][at]};
      UNROLL for (int j = 0; j < 4; j += 2) {
        pair upper[4], lower[4];
        UNROLL for (int i = 0; i < 4; i++) split(weights[i % 2][2 * j + i / 2 * 2], weights[i % 2][2 * j + i / 2 * 2 + 1], upper[i], lower[i]);
        UNROLL for (int i = 0; i < ROWS / 8; i++) {
          if (WIDE || !BF16) mma<true>(sums[tile][i], lower, high[i][j], high[i][j + 1]);
          mma<true>(sums[tile][i], upper, low[i][j], low[i][j + 1]);
          mma<true>(sums[tile][i], upper, high[i][j], high[i][j + 1]);
        }
      }
    }
  }
  UNROLL for (int i = 0; i < ROWS / 8; i++) {
    UNROLL for (int j = 0; j < EXPERTS / 4; j++) memory.sums[warp][8 * i + 2 * t + j % 2][j / 2 * 8 + g] = sums[j / 4][i][j % 4];
    UNROLL for (int m = 1; m < 4; m *= 2) squares[i] += __shfl_xor_sync(ALL_LANES, squares[i], m);
    if (t == 0) memory.sums[warp][8 * i + g][EXPERTS] = squares[i];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < ROWS * EXPERTS; at += WARPS * 32) {
    const int row = blockIdx.x * ROWS + at / EXPERTS, expert = blockIdx.y * EXPERTS + at % EXPERTS;
    float logit = 0, all_squares = 0;
    UNROLL for (int i = 0; i < WARPS; i++) logit += memory.sums[i][at / EXPERTS][at % EXPERTS], all_squares += memory.sums[i][at / EXPERTS][EXPERTS];
    if (r.norm) logit *= rsqrtf(__fdividef(all_squares, float(int(r.hidden))) + float(r.epsilon));
    if (row < r.rows && expert < outputs) r.scores[row * (r.count + 1) + expert] = score(r, expert, logit);
  }
}

// Grid (rows / CHOOSERS).
extern "C" __global__ void __launch_bounds__(CHOOSERS * 32) choose_rows(const __grid_constant__ Routing r) {
  const int warp = warp_id(), lane = lane_id();
  const i64 row = i64(blockIdx.x) * CHOOSERS + warp, first = row * (r.top_k + r.lists_shared);
  Scores& memory = shared_memory<Scores[CHOOSERS]>()[warp];
  await_previous_kernel(), admit_next_kernel();
  if (row >= r.rows) return;
  const float* scores = r.scores + row * (r.count + 1);
  UNROLL for (int i = 0; i < EACH; i++) {
    const int at = 32 * i + lane;
    if (at < r.count) memory.scores[at] = __ldcg(scores + at), memory.numbers[at] = RULE ? r.numbers[at] : 0.f;
  }
  const float gate = r.gate ? sigmoid(__ldcg(scores + r.count)) : 1.f;
  const int listed = HASHED && lane < r.top_k ? r.table[__ldcg(r.tokens + row) * r.top_k + lane] : 0;
  __syncwarp();
  const Choice choice = choose(r, memory, listed);
  if (lane < r.top_k) r.ids[first + lane] = choice.id, r.shares[first + lane] = choice.weight;
  if (lane) return;
  if (r.lists_shared) r.ids[first + r.top_k] = r.count, r.shares[first + r.top_k] = gate;
  else if (r.gate) r.gates[row] = gate;
}
