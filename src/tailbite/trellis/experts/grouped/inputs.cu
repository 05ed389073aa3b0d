// Makes the inputs of the products: `spread` those of gate and up from x, and `activate` those of down from their sums.
// A block takes ROWS places, which have one expert, and holds all their values. A warp takes every WARPS-th run of 128.
// Constants: those of activation.cuh; FEATURES, the inputs without their padding; BF16; NORMED; BIASED; WARPS; ROWS, which
// divides 8; BLOCKS that fit a processor.
#include "rowwise/activation.cuh"
#include "trellis/experts/grouped/layout.cuh"

constexpr int MATRICES = 1 + GATED, RUNS = (FEATURES + 127) / 128, K = 128 * RUNS, ROUNDS = (RUNS + WARPS - 1) / WARPS;

// What both kernels are told.
struct Target {
  const int* expert_at;
  u8* inputs;     // [matrices, K / 64, places, LINE_BYTES]
  float* scales;  // [matrices, places]: what the rotated sums are to be multiplied by
  i64 places;
};

struct Memory {
  u32 peaks[MATRICES][ROWS][WARPS];
  float squares[ROWS][WARPS];
};

using Values = float[ROUNDS][ROWS][4];

// Whether the thread's four values of a round lie before `end`.
__device__ inline bool within(int round, int end) { return (round + 1) * WARPS * 128 <= end || round * WARPS * 128 + threadIdx.x * 4 < end; }

// Zeros in the padding.
__device__ inline uint2 load_factors(const u16* factors, int round) {
  return within(round, FEATURES) ? __ldg((const uint2*)factors + threadIdx.x + round * WARPS * 32) : uint2{0, 0};
}

// Moves `at` from place 0 to one of the block's, in terms that leave little to work out for each.
template <typename Byte> __device__ Byte* in_batch(Byte* strips, u32 at, int row) {
  const u32 first = blockIdx.x * ROWS;
  return strips + (first * LINE_BYTES + (at ^ first % 8 * 16 ^ row * 16)) + row * LINE_BYTES;
}

// Scales each row to a peak at which no sum of K products can leave the range of fp16, and rotates it.
// `more` gives a further factor of a row's sums.
template <typename More> __device__ void write(Values& v, const Target& to, int matrix, More more) {
  u32(&peaks)[ROWS][WARPS] = shared_memory<Memory>().peaks[matrix];
  const Rotation<PLAIN, INPUTS> rotate;
  const u32 warp = threadIdx.x / 32, first = blockIdx.x * ROWS, places = to.places;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float largest = 1e-30f;
    UNROLL for (int i = 0; i < 4 * ROUNDS; i++) largest = fmaxf(largest, fabsf(v[i / 4][row][i % 4]));
    peaks[row][warp] = __reduce_max_sync(ALL_LANES, __float_as_uint(largest));
  }
  __syncthreads();
  u32 peak = 0;
  UNROLL for (int i = 0; i < WARPS; i++) peak = max(peak, peaks[lane_id() % ROWS][i]);
  const float step = __uint_as_float(peak) * (K / 16384.f), scales = __fdividef(1.f, step);
  if (threadIdx.x < ROWS) to.scales[matrix * places + first + threadIdx.x] = 2.f * step * more(threadIdx.x);
  UNROLL for (int row = 0; row < ROWS; row++) {
    const float scale = __shfl_sync(ALL_LANES, scales, row);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      float(&four)[4] = v[round][row];
      UNROLL for (int i = 0; i < 4; i++) four[i] *= scale;
      rotate(four, to_pairs(four));
      const u32 at = of_inputs(places, matrix * RUNS + round * WARPS + warp);
      if (within(round, K)) *(uint2*)in_batch(to.inputs, at, row) = to_pairs(four);
    }
  }
}

struct Spreading {
  Target to;
  const int* row_at;
  const u16 *x, *norm;       // [rows, FEATURES], and [FEATURES] if NORMED
  const u16* suh[MATRICES];  // [experts, K]
  double epsilon, norm_offset;
};

// Grid (places / ROWS).
extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS) spread(const __grid_constant__ Spreading s) {
  Memory& memory = shared_memory<Memory>();
  await_previous_kernel(), admit_next_kernel();
  const int expert = __ldcg(s.to.expert_at + blockIdx.x * ROWS / 8), sources = __ldcg(s.row_at + blockIdx.x * ROWS + lane_id() % ROWS);
  if ((expert | sources) < 0) return;  // only the expert can be, but so neither load waits for the other
  uint2 x[ROUNDS][ROWS] = {}, suh[MATRICES][ROUNDS], norm[ROUNDS];
  UNROLL for (int row = 0; row < ROWS; row++) {
    const uint2* from = (const uint2*)s.x + threadIdx.x + i64(__shfl_sync(ALL_LANES, sources, row)) * (FEATURES / 4);
    UNROLL for (int round = 0; round < ROUNDS; round++)
      if (within(round, FEATURES)) x[round][row] = __ldcg(from + round * WARPS * 32);
  }
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    if (NORMED) norm[round] = load_factors(s.norm, round);
    UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) suh[matrix][round] = load_factors(s.suh[matrix] + expert * K, round);
  }
  auto input = [&](int row, int i) { return to_float<BF16>(x[i / 4][row], i % 4); };
  UNROLL for (int row = 0; row < ROWS && NORMED; row++) {
    float squares = 0;
    UNROLL for (int i = 0; i < 4 * ROUNDS; i++) squares += input(row, i) * input(row, i);
    memory.squares[row][threadIdx.x / 32] = warp_sum(squares);
  }
  auto inverse_rms = [&](int row) {
    float squares = 0;
    UNROLL for (int i = 0; i < WARPS && NORMED; i++) squares += memory.squares[row][i];
    return NORMED ? rsqrtf(squares * (1.f / FEATURES) + float(s.epsilon)) : 1.f;
  };
  UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
    Values v;
    UNROLL for (int i = 0; i < 4 * ROUNDS; i++) {
      float factor = to_float(suh[matrix][i / 4], i % 4);
      if (NORMED) factor *= to_float<BF16>(norm[i / 4], i % 4) + float(s.norm_offset);
      UNROLL for (int row = 0; row < ROWS; row++) v[i / 4][row][i % 4] = input(row, i) * factor;
    }
    write(v, s.to, matrix, inverse_rms);
  }
}

struct Activating {
  Target to;
  const u8* sums;       // [MATRICES, K / 64, places, LINE_BYTES]
  const float* scales;  // [MATRICES, places]
  const u16 *svh[MATRICES], *bias[MATRICES], *suh;  // [experts, K]; a bias may be null
};

// Grid (places / ROWS).
extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS) activate(const __grid_constant__ Activating a) {
  const Rotation<SUMS, PLAIN> rotate;
  const u32 warp = threadIdx.x / 32, first = blockIdx.x * ROWS, places = a.to.places;
  await_previous_kernel(), admit_next_kernel();
  const int expert = __ldcg(a.to.expert_at + first / 8);
  uint2 sums[ROUNDS][ROWS][MATRICES] = {};
  float scales[MATRICES];
  UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
    scales[matrix] = __ldcg(a.scales + matrix * places + first + lane_id() % ROWS);
    UNROLL for (int i = 0; i < ROUNDS * ROWS; i++) {
      const int round = i / ROWS, row = i % ROWS;
      const u32 at = of_sums(places, matrix * RUNS + round * WARPS + warp);
      if (within(round, K)) sums[round][row][matrix] = __ldcg((const uint2*)in_batch(a.sums, at, row));
    }
  }
  if (expert < 0) return;
  Values v;
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    const uint2 suh = load_factors(a.suh + expert * K, round);
    uint2 svh[MATRICES], bias[MATRICES] = {};
    UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
      svh[matrix] = load_factors(a.svh[matrix] + expert * K, round);
      if (BIASED && a.bias[matrix]) bias[matrix] = load_factors(a.bias[matrix] + expert * K, round);
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      float halves[MATRICES][4];
      UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
        const float scale = __shfl_sync(ALL_LANES, scales[matrix], row);
        rotate(halves[matrix], sums[round][row][matrix]);
        UNROLL for (int i = 0; i < 4; i++) halves[matrix][i] = halves[matrix][i] * to_float(svh[matrix], i) * scale + to_float(bias[matrix], i);
      }
      UNROLL for (int i = 0; i < 4; i++) v[round][row][i] = activated(halves[0][i], [&] { return halves[GATED][i]; }) * to_float(suh, i);
    }
  }
  write(v, a.to, 0, [](int) { return 1.f; });
}
