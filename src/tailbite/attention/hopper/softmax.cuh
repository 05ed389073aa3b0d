// The running softmax of the Hopper prefill kernel, and the writing of its result. A thread has parts of two rows, 8
// apart; element i of a product belongs to row i / 2 % 2 and to column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once
#include "attention/hopper/work.cuh"

using Scores = float[KEYS / 2];
using Sums = float[VALUES / 2];

// The thread's upper row in the tile.
__device__ inline int own_row() { return (threadIdx.x - 128) / 32 * 16 + lane_id() / 4; }

// This thread's first two of a head's statistics; the next two lie 8 further on.
__device__ inline const float2* channels(const float* statistic, const Arguments& a, const Work& w) {
  return reinterpret_cast<const float2*>(statistic + (w.seat * a.heads + w.head) * SIZE) + lane_id() % 4;
}

__device__ inline float factor_at(const float* factor) { return factor ? __ldcg(factor) : 1.f; }

// The factors that take a product to a score in units of log2: before the soft cap's tanh, and after it.
struct Units {
  float inner, outer;

  static __device__ Units of(const Arguments& a) {
    const float scale = float(a.scale) * factor_at(a.score_factor);
    Units units{2 * LOG2_E * scale * quick_reciprocal(a.soft_cap), LOG2_E * (CAPPED ? float(a.soft_cap) : scale)};
    if (CAPPED) pin(units.inner);
    pin(units.outer);  // or each step would convert the doubles again
    return units;
  }
};

struct Softmax {
  Units units;
  float top[2] = {FLOOR, FLOOR};  // in units of log2
  float total[2] = {0, 0};        // of this thread's columns
  // With centring: the exact tokens' part of the total, and what the keys' mean adds to a paged key's score.
  // Without a cap that is left out of the scores, and `top` is lowered by it.
  float uncentred[2] = {0, 0}, shift[2] = {0, 0};

  // From here on, a product times `factor` plus `offset` is what it would have been with the keys restored.
  __device__ void start_centred(float factor, const float (&offset)[2]) {
    float& unit = CAPPED ? units.inner : units.outer;
    UNROLL for (int r = 0; r < 2; r++) {
      uncentred[r] = total[r], shift[r] = offset[r] * unit;
      if (!CAPPED) top[r] -= shift[r];
    }
    unit *= factor;
  }

  // Caps and hides the products with the keys from `first`, and gives the factor of earlier sums.
  __device__ void raise_top(const Arguments& a, const Work& w, int first, bool clear, Scores& s, float (&shrink)[2]) {
    if (CAPPED)  // tanh by an exponential: the card's own has only 11 bits
      UNROLL for (int i = 0; i < KEYS / 2; i++)
        s[i] = 1 - 2 * quick_reciprocal(1 + fast_exp2(s[i] * units.inner + shift[i / 2 % 2]));
    if (!clear) hide(a, w, first, s);
    UNROLL for (int r = 0; r < 2; r++) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < KEYS / 2; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      const float best = fmaxf(quad_max(fmaxf(even, odd)) * units.outer, top[r]);
      shrink[r] = fast_exp2(top[r] - best), top[r] = best, total[r] *= shrink[r];
      if (EXACT) uncentred[r] *= shrink[r];
    }
  }

  __device__ void weigh(Scores& s) const {
    UNROLL for (int i = 0; i < KEYS / 2; i++) s[i] = fast_exp2(fmaf(s[i], units.outer, -top[i / 2 % 2]));
  }

  __device__ void add_up(const Scores& s) {
    float odd[2] = {s[1], s[3]};
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (i % 2 == 0) total[i / 2 % 2] += s[i];
      else if (i > 3) odd[i / 2 % 2] += s[i];
    total[0] += odd[0], total[1] += odd[1];
  }

  // A bit for each of this thread's elements in a row of a block, set where start <= column < stop.
  static __device__ u32 between(int start, int stop) {
    auto before = [](int column) {
      column = min(max(column - lane_id() % 4 * 2, 0), KEYS);
      return u32((u64(1) << column / 8 * 2 + min(column % 8, 2)) - 1);
    };
    return before(stop) & ~before(start);
  }

  static __device__ void hide(const Arguments& a, const Work& w, int first, Scores& s) {
    UNROLL for (int r = 0; r < 2; r++) {
      const int stop = w.offset + int(u32(w.first_row + own_row() + 8 * r) / GROUP) + 1;
      const int start = max(stop - int(a.window), 0), recent = stop - (EXACT ? int(a.latest) : 0);
      u32 seen = between(max(start, w.live) - first, (a.causal ? recent : w.length) - first);
      if (EXACT && first < w.begin) {  // one run of slots among the first tokens, and one among the recent ones
        const int slot = first - w.begin + w.lead, key = slot - first_slots(a) + w.recent;
        seen = between(start - slot, min(stop, int(a.first)) - slot) | between(max(max(start, recent), w.recent) - key, stop - key);
      }
      UNROLL for (int i = 0; i < KEYS / 4; i++)
        if (!(seen & 1u << i)) s[i / 2 * 4 + 2 * r + i % 2] = negative_infinity();
    }
  }

  __device__ void write(const Arguments& a, const Work& w, Sums& sums) const {
    if (EXACT && a.value_mean) {
      const float paged[2] = {quad_sum(total[0] - uncentred[0]), quad_sum(total[1] - uncentred[1])};
      UNROLL for (int i = 0; i < VALUES / 2; i += 2) {
        const float2 mean = __ldg(channels(a.value_mean, a, w) + i / 4 * 4);
        sums[i] += paged[i / 2 % 2] * mean.x, sums[i + 1] += paged[i / 2 % 2] * mean.y;
      }
    }
    float sum[2], best[2], gain[2];
    UNROLL for (int r = 0; r < 2; r++)
      sum[r] = quad_sum(total[r]), best[r] = EXACT && !CAPPED ? top[r] + shift[r] : top[r], gain[r] = float(a.v_scale) * factor_at(a.value_factor);
    if (a.sinks)
      UNROLL for (int r = 0; r < 2; r++) {
        const float sink = read_sink(a, w.head * GROUP + u32(w.first_row + own_row() + 8 * r) % GROUP) * LOG2_E;
        const float share = fast_exp2(fminf(best[r] - sink, 0));
        best[r] = fmaxf(best[r], sink), sum[r] = sum[r] * share + fast_exp2(sink - best[r]), gain[r] *= share;
      }
    if (a.lse.data) {
      const int r = lane_id() % 4, row = w.first_row + own_row() + 8 * r;
      const float lse = ((r ? best[1] : best[0]) + quick_log2(r ? sum[1] : sum[0])) * (1 / LOG2_E);
      if (r < 2 && row < w.rows) *reinterpret_cast<float*>(row_in(a.lse, w, row)) = lse;
    }
    UNROLL for (int r = 0; r < 2; r++) {
      gain[r] *= quick_reciprocal(fmaxf(sum[r], 1e-30f));  // the best key's weight is about 1: the floor is for rows without one
      const int row = w.first_row + own_row() + 8 * r;
      const bool real = row < w.rows;
      u8* out = row_in(a.out, w, row) + lane_id() % 4 * 16;
      UNROLL for (int j = 0; j < VALUES / 32; j++) {
        pair four[4];
        UNROLL for (int i = 0; i < 4; i++)
          four[i] = to_pair<BFLOAT16>(sums[16 * j + 4 * i + 2 * r] * gain[r], sums[16 * j + 4 * i + 2 * r + 1] * gain[r]);
        transpose(four);
        if (real) store_words<4>(out + 64 * j, four);
      }
    }
  }

  static __device__ float read_sink(const Arguments& a, int head) {
    if (a.sinks_type == 2) return static_cast<const float*>(a.sinks)[head];
    const pair bits = static_cast<const u16*>(a.sinks)[head];
    return a.sinks_type ? to_float<true>(bits) : to_float(bits);
  }

  // Among the four lanes of a row, so that each holds 16 bytes in a run.
  static __device__ void transpose(pair (&four)[4]) {
    UNROLL for (int m = 1; m < 4; m *= 2)
      UNROLL for (int i = 0; i < 4; i++) {
        if (i & m) continue;
        const bool upper = lane_id() & m;
        const pair other = __shfl_xor_sync(ALL_LANES, upper ? four[i] : four[i + m], m);
        four[i] = upper ? other : four[i], four[i + m] = upper ? four[i + m] : other;
      }
  }
};
