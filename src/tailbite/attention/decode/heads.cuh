// A new token's query, key and value, from the projections' results to the form in which they are multiplied.
#pragma once
#include "attention/decode/shared.cuh"

using Head = float[GROUPS];  // lane l has value l of each group

__device__ inline int key_head() { return blockIdx.x / CHUNKS; }

template <int COUNT, int KIND = 1 + BF16> __device__ void load_head(float* x, const void* from) {
  UNROLL for (int j = 0; j < COUNT; j++) x[j] = number<KIND>(from, 32 * j + lane_id());
}

// Rotary.apply on a head.
template <int NORM> __device__ void load_turned(float* x, const Arguments& a, int token, const u8* row, const void* norm) {
  load_head<KEY_GROUPS>(x, row);
  if constexpr (TURNED > 0) {
    float squares = 0;
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) {
      const int i = 32 * j + lane_id(), partner = (i + TURNED / 2) % TURNED, column = min(i, TURNED - 1);
      const auto place = [](int i) { return ADJACENT && i < TURNED ? i % (TURNED / 2) * 2 + i / (TURNED / 2) : i; };
      if (ADJACENT) x[j] = number(row, place(i));
      float other = number(row, place(partner));
      squares += x[j] * x[j];
      if constexpr (NORM > 0) x[j] *= number<NORM>(norm, i), other *= number<NORM>(norm, partner);
      const float cos = number<COS_KIND>(a.cos.at(token, 0), column), sin = number<SIN_KIND>(a.sin.at(token, 0), column);
      if (i < TURNED) x[j] = x[j] * cos + (i < TURNED / 2 ? -other : other) * sin;
    }
    const float shrink = NORM > 0 ? rsqrtf(warp_sum(squares) / KEY_SIZE + float(a.eps)) : 1;
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) x[j] = to_float<BF16>(to_pair<BF16>(x[j] * shrink, 0));
  }
}

// Rotary.normed on a value.
__device__ inline void load_value(Head& x, const Arguments& a, const u8* row) {
  load_head<GROUPS>(x, row);
  if constexpr (VALUE_NORM_KIND > 0) {
    float squares = 0;
    UNROLL for (int j = 0; j < GROUPS; j++) squares += x[j] * x[j], x[j] *= number<VALUE_NORM_KIND>(a.value_norm, 32 * j + lane_id());
    const float shrink = rsqrtf(warp_sum(squares) / SIZE + float(a.eps));
    UNROLL for (float& value : x) value = to_float<BF16>(to_pair<BF16>(value * shrink, 0));
  }
}

// One of the block's queries, in the hands of one warp, on its way to shared memory in the form that its keys need.
template <typename Stage, bool CENTRING> struct Query {
  using Keys = typename Stage::Keys;
  using Values = typename Stage::Values;
  static constexpr int COUNT = KEY_GROUPS + LATENT * GROUPS;
  float x[COUNT], mean[COUNT], spread[KEY_GROUPS];

  __device__ void load(const Arguments& a, int token, int head, int seat) {
    if (CENTRING) load_head<KEY_GROUPS, 3>(mean, a.key_mean + a.channels(seat, key_head(), KEY_SIZE));
    if (CENTRING) load_head<KEY_GROUPS, 3>(spread, a.key_spread + a.channels(seat, key_head(), KEY_SIZE));
    if (LATENT && CENTRING) load_head<GROUPS, 3>(mean + KEY_GROUPS, a.value_mean + a.channels(seat, key_head()));
    if (LATENT) load_head<GROUPS>(x + KEY_GROUPS, a.value_q.at(token, head));
    load_turned<QUERY_NORM_KIND>(x, a, token, a.q.at(token, head), a.query_norm);
  }

  __device__ void share(const Arguments& a, int member) {
    Shared& s = shared_memory<Shared>();
    float shift = 0;
    u32 peak = 0;
    UNROLL for (int j = 0; j < COUNT; j++) {
      if (CENTRING) shift += x[j] * mean[j];
      if (CENTRING && j < KEY_GROUPS) x[j] *= spread[j];
      if (j < KEY_GROUPS ? Keys::PACKED : Values::PACKED) x[j] = rotate(x[j]);
      peak = max(peak, magnitude(x[j]));
    }
    // A power of two brings the largest value to 2^13, high in the range of fp16, and rounds nothing.
    const int exponent = min(max(int(__reduce_max_sync(ALL_LANES, peak) >> 23), 64), 200) - 127 - 13;
    const float lift = __uint_as_float(127 - exponent - Keys::place(lane_id() / 2) << 23), scale = float(a.scale) * LOG2_E;
    const float value_lift = __uint_as_float(127 - exponent - Values::place(lane_id() / 2) << 23);
    UNROLL for (int j = 0; j < COUNT; j++)
      reinterpret_cast<u16*>(s.q[member])[32 * j + lane_id()] =
          j < KEY_GROUPS ? to_pair<Keys::BRAIN>(x[j] * lift, 0) : to_pair<Values::BRAIN>(x[j] * value_lift, 0);
    if (CENTRING) shift = warp_sum(shift) * scale;
    if (lane_id() == 0) s.factors[member] = __uint_as_float(127 + exponent << 23) * scale * Keys::UNIT, s.shifts[member] = shift;
  }
};
