// How a team of warps makes one row of a series' inputs: the norm or the activation, `suh`, the rotation and the rounding.
// Constants: those of the headers; IN_BF16; NORMED.
#pragma once
#include "rowwise/activation.cuh"
#include "trellis/experts/dealt/jobs.cuh"
#include "trellis/experts/letter.cuh"
#include "trellis/linear/terms.cuh"

constexpr int TEAM = 4;

struct Mixture : Choices {
  const u16* x;     // [rows, HIDDEN]
  const u16* norm;  // [HIDDEN]
  double epsilon, norm_offset;
  Letter* middles;  // [pairs, Up::JOBS, 32]: the outputs of gate and up, four in each. `combine` wipes them
  u16* outputs;     // [pairs, HIDDEN]
};

// The activations, and what each warp of the team has found out about its runs of them.
struct Row {
  u8 runs[larger(Up::RUNS, Down::RUNS)][256];
  u32 peaks[TEAM], totals[TEAM];
  float squares[TEAM];
  alignas(16) int pair;  // or -1 if the row is empty

  __device__ float peak() const { return __uint_as_float(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]))); }
  __device__ int total() const { return totals[0] + totals[1] + totals[2] + totals[3]; }
  __device__ float inverse_rms(float epsilon) const {
    return rsqrtf((squares[0] + squares[1] + squares[2] + squares[3]) * (1.f / HIDDEN) + epsilon);
  }
};

// One warp of a team. Making it starts the loads of the constants.
template <typename P> struct Feeder {
  static constexpr int ROUNDS = over(P::RUNS, TEAM), PARTS = P::IS_DOWN ? FIRSTS : 1;
  static constexpr bool NORMS = NORMED && !P::IS_DOWN;
  const int warp;
  uint2 factors[ROUNDS] = {}, norm[ROUNDS] = {}, x[ROUNDS][PARTS] = {};

  __device__ int run(int round) const { return round * TEAM + warp; }
  __device__ int place(int round) const { return run(round) * 128 + 4 * lane_id(); }
  __device__ bool has(int round) const { return (round + 1) * TEAM <= P::RUNS || run(round) < P::RUNS; }
  __device__ bool inside(int round) const { return (round + 1) * TEAM * 128 <= P::INPUTS || place(round) < P::INPUTS; }

  __device__ Feeder(const Mixture& m, Job job, int warp) : warp(warp) {
    const u16* suh = m.stack(job.group.expert, job.matrix).suh + m.place(job.group.expert) * (128 * P::RUNS);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      if (inside(round)) factors[round] = *(const uint2*)(suh + place(round));
      if (NORMS && inside(round)) norm[round] = *(const uint2*)(m.norm + place(round));
    }
  }

  __device__ void load(const Mixture& m, int pair) {
    if constexpr (P::IS_DOWN) {
      const Letter* middles = m.middles + pair * (Up::JOBS * 32) + lane_id();
      float words[2 * ROUNDS * PARTS];
      auto letter = [&](int i) { return middles + (i % PARTS * P::RUNS + (has(i / PARTS) ? run(i / PARTS) : 0)) * 32; };
      receive<ROUNDS * PARTS>(words, letter);
      UNROLL for (int i = 0; i < ROUNDS * PARTS; i++)
        if (inside(i / PARTS)) x[i / PARTS][i % PARTS] = {__float_as_uint(words[2 * i]), __float_as_uint(words[2 * i + 1])};
    } else {
      const u16* row = m.x + u32(pair) / u32(m.pairs.top_k) * HIDDEN;
      UNROLL for (int round = 0; round < ROUNDS; round++)
        if (inside(round)) x[round][0] = __ldcg((const uint2*)(row + place(round)));
    }
  }

  // The norm's division by the RMS can wait for the outputs.
  __device__ void store(const Mixture& m, Row& row, int barrier) const {
    float v[ROUNDS][4], squares = 0;
    u32 peak = magnitude(1e-30f), total = 0;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      UNROLL for (int i = 0; i < 4; i++) {
        float value = to_float<IN_BF16>(x[round][0], i);
        if (NORMS) squares += value * value, value *= to_float<IN_BF16>(norm[round], i) + float(m.norm_offset);
        if (P::IS_DOWN) value = activated(value, [&] { return to_float<IN_BF16>(x[round][PARTS - 1], i); });
        v[round][i] = value * to_float(factors[round], i);
      }
      butterflies(v[round]);
      UNROLL for (int i = 0; i < 4; i++) peak = max(peak, magnitude(v[round][i]));
    }
    row.peaks[warp] = __reduce_max_sync(ALL_LANES, peak);
    if (NORMS) row.squares[warp] = warp_sum(squares);
    sync_named(barrier, 32 * TEAM);
    const float scale = __fdividef(PEAK, row.peak());
    UNROLL for (int round = 0; round < ROUNDS; round++)
      if (has(round)) total += store_activations(row.runs[run(round)], lane_id(), v[round], scale);
    row.totals[warp] = total;
  }
};
