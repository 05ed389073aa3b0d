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
    const u8* row = s.q[Values::Queries::HELD ? g : min(g, CHUNK - 1)];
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
      if (!sees(lane_id() / 4 + i / 2 * 8, i % 2)) scores[i] = __uint_as_float(0xff800000);  // -inf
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

// Joins the warps' results and stores them as the block's part.
template <typename Rings> __device__ void store_part(const Arguments& a, Tokens tokens) {
  const Shared& s = shared_memory<Shared>();
  __syncthreads();
  for (u32 i = threadIdx.x; i < CHUNK * SIZE / 2; i += 32 * WARPS) {
    const int member = i / (SIZE / 2), channel = i % (SIZE / 2) * 2;
    if (!tokens.has(member)) break;
    float top = FLOOR, total = 0;
    float2 sum{0, 0};
    UNROLL for (int warp = 0; warp < Rings::WORKERS; warp++) top = fmaxf(top, s.weights[warp][member].x);
    UNROLL for (int warp = 0; warp < Rings::WORKERS; warp++) {
      const float2 weight = s.weights[warp][member], own = *reinterpret_cast<float2*>(&Rings::result(warp)[member][channel]);
      const float share = fast_exp2(weight.x - top);
      total += weight.y * share, sum.x += own.x * share, sum.y += own.y * share;
    }
    const u32 at = a.part_at(tokens.query(member) * int(a.heads) + tokens.head(member), blockIdx.y);
    *reinterpret_cast<float2*>(a.sums + times(at, SIZE) + channel) = sum;
    if (channel == 0) a.weights[at] = {top, total};
  }
}

// Attends to the tiles source.begin to source.end - 1.
template <typename Source> __device__ void attend(const Arguments& a, Source& source) {
  using Stage = typename Source::Stage;
  using Ring = typename Source::Ring;
  constexpr int WORKERS = Ring::WORKERS, STAGES = Ring::STAGES;
  const Tokens tokens = source.tokens;
  if (!tokens.has(0)) return;
  const int warp = warp_id(), end = warp < WORKERS ? source.end : 0;
  int tile = source.begin + warp, pages[STAGES];
  Stage* stages = Ring::stages(warp);
  Query<Stage, Source::CENTRING> query;
  UNROLL for (int i = 0; i < STAGES; i++) pages[i] = source.page(tile + i * WORKERS);
  if (warp < CHUNK) query.load(a, tokens.first + tokens.query(warp), tokens.head(warp), source.seat);
  UNROLL for (int i = 0; i < STAGES; i++) {
    if (tile + i * WORKERS < end) source.fetch(stages[i], tile + i * WORKERS, pages[i]);
    commit_copies();
  }
  source.prepare(warp);
  if (warp < CHUNK) query.share(a, warp);
  __syncthreads();

  if (warp < WORKERS) {
    Softmax<Stage> softmax;
    int positions[2];
    UNROLL for (int i = 0; i < 2; i++) positions[i] = source.length - tokens.size() + tokens.query(lane_id() % 4 * 2 + i);
    _Pragma("unroll 1") for (int slot = 0; tile < end; tile += WORKERS, slot = slot + 1 < STAGES ? slot + 1 : 0) {
      const int later = tile + STAGES * WORKERS, page = source.page(later);
      await_copies<STAGES - 1>();
      __syncwarp();
      source.complete(stages[slot], tile);
      softmax.add(a, stages[slot], [&](int row, int i) { return SEVERAL ? source.sees(positions[i], tile, row) : source.live(tile, row); });
      __syncwarp();
      if (later < end) source.fetch(stages[slot], later, page);
      commit_copies();
    }
    UNROLL for (int i = 0; i < 2; i++) {
      UNROLL for (int m = 4; m < 32; m *= 2) softmax.totals[i] += __shfl_xor_sync(ALL_LANES, softmax.totals[i], m);
      if (lane_id() < 4) shared_memory<Shared>().weights[warp][2 * lane_id() + i] = {softmax.tops[i], softmax.totals[i]};
    }
    softmax.sums.each([&](int member, int channel, float sum) {
      if (member < CHUNK) Ring::result(warp)[member][channel] = sum;
    });
  }
  source.finish(warp);
  store_part<Ring>(a, tokens);
}
