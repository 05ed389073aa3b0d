// A block's pass over a run of tiles. Its warps take them in turn, each through its own ring.
#pragma once
#include "attention/decode/heads.cuh"

// A warp's running softmax for queries 2t and 2t + 1. The tops are the warp's, and the totals this lane's.
template <typename Stage> struct Softmax {
  using Keys = typename Stage::Keys;
  using Values = typename Stage::Values;
  typename Keys::Queries q;
  typename Values::Queries value_q;
  float factors[2] = {}, shifts[2] = {}, tops[2] = {FLOOR, FLOOR}, totals[2] = {};
  typename Values::Sums sums;

  __device__ Softmax() {
    const Shared& s = shared_memory<Shared>();
    const int g = lane_id() / 4, t = lane_id() % 4;
    const u8* row = s.q[min(g, CHUNK - 1)];
    q.load(row, g < CHUNK);
    if (LATENT) value_q.load(row + 2 * KEY_SIZE, g < CHUNK);
    UNROLL for (int i = 0; i < 2; i++)
      if (2 * t + i < CHUNK) factors[i] = s.factors[2 * t + i], shifts[i] = s.shifts[2 * t + i];
  }

  // sees(row, i) says whether query 2t + i sees that key.
  template <typename Sees> __device__ void add(const Arguments& a, const Stage& stage, Sees sees) {
    float scores[4] = {}, best[2];
    stage.keys.multiply(scores, q);
    if constexpr (LATENT) {
      float more[4] = {};
      stage.values.multiply(more, value_q);
      UNROLL for (int i = 0; i < 4; i++) scores[i] += more[i] * (Values::UNIT / Keys::UNIT);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const float score = scores[i] * factors[i % 2] + shifts[i % 2], cap = float(a.soft_cap) * LOG2_E;
      scores[i] = CAPPED ? cap * tanhf(__fdividef(score, cap)) : score;
      if (!sees(lane_id() / 4 + i / 2 * 8, i % 2)) scores[i] = negative_infinity();
    }
    UNROLL for (int i = 0; i < 2; i++) best[i] = fmaxf(tops[i], fmaxf(scores[i], scores[i + 2]));
    if (__any_sync(ALL_LANES, best[0] > tops[0] || best[1] > tops[1])) {
      float shrink[2];
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int m = 4; m < 32; m *= 2) best[i] = fmaxf(best[i], __shfl_xor_sync(ALL_LANES, best[i], m));
        shrink[i] = fast_exp2(tops[i] - best[i]), tops[i] = best[i], totals[i] *= shrink[i];
      }
      sums.shrink(shrink);
    }
    pair weights[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const float even = fast_exp2(scores[2 * h] - tops[0]), odd = fast_exp2(scores[2 * h + 1] - tops[1]);
      totals[0] += even, totals[1] += odd;
      weights[h] = transposed(to_pair<Values::BRAIN>(even * Values::MIDDLE, odd * Values::MIDDLE));
    }
    stage.values.add_to(sums, weights);
  }
};

// A warp's way through the tiles source.begin to source.end - 1.
template <typename Source> struct Pass {
  using Stage = typename Source::Stage;
  using Ring = typename Source::Ring;
  static constexpr int WORKERS = Ring::WORKERS, STAGES = Ring::STAGES;
  int pages;  // lane i % 32 has the page of the warp's tile number i, for the 32 that are being fetched

  __device__ void look_up(const Source& source, int warp, int first = 0) { pages = source.page(source.begin + warp + (first + lane_id()) * WORKERS); }

  __device__ void fetch(const Source& source, int warp, int number, int slot) const {
    const int tile = source.begin + warp + number * WORKERS, page = __shfl_sync(ALL_LANES, pages, number);
    if (warp < WORKERS && tile < source.end) source.fetch(Ring::stages(warp)[slot], tile, page);
    commit_copies();
  }

  __device__ void start(const Source& source, int warp) const {
    UNROLL for (int i = 0; i < STAGES; i++) fetch(source, warp, i, i);
  }

  // Needs the queries in shared memory, and leaves the warp's result there.
  __device__ void run(const Arguments& a, const Source& source, int warp) {
    if (warp >= WORKERS) return;
    Stage* stages = Ring::stages(warp);
    Softmax<Stage> softmax;
    int positions[2];
    UNROLL for (int i = 0; i < 2; i++) positions[i] = source.length - source.tokens.size() + source.tokens.query(lane_id() % 4 * 2 + i);
    _Pragma("unroll 1") for (int slot = 0, tile = source.begin + warp, later = STAGES; tile < source.end; tile += WORKERS, later++) {
      if (later % 32 == 0) look_up(source, warp, later);
      await_copies<STAGES - 1>();
      __syncwarp();
      source.complete(stages[slot], tile);
      softmax.add(a, stages[slot], [&](int row, int i) { return SEVERAL ? source.sees(positions[i], tile, row) : source.live(tile, row); });
      __syncwarp();
      fetch(source, warp, later, slot);
      slot = slot + 1 < STAGES ? slot + 1 : 0;
    }
    UNROLL for (int i = 0; i < 2; i++) {
      UNROLL for (int m = 4; m < 32; m *= 2) softmax.totals[i] += __shfl_xor_sync(ALL_LANES, softmax.totals[i], m);
      if (lane_id() < 4) shared_memory<Shared>().weights[warp][2 * lane_id() + i] = {softmax.tops[i], softmax.totals[i]};
    }
    softmax.sums.each([&](int member, int channel, float sum) {
      if (member < CHUNK) Ring::result(warp)[member][channel] = sum;
    });
  }
};
