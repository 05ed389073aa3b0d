// A new token's query, key and value, from the projections' results to the form in which they are multiplied.
#pragma once
#include "attention/decode/shared.cuh"

// Lane l has value l of each group.
template <int COUNT, int KIND = 1 + BF16> __device__ void load_head(float* x, const void* from) {
  UNROLL for (int j = 0; j < COUNT; j++) x[j] = number<KIND>(from, 32 * j + lane_id());
}

// A head on its way through Rotary.apply or, if it is a value, Rotary.normed. Other work fits between loading and using it.
struct Head {
  static constexpr bool IN_LANE = !ADJACENT && TURNED % 64 == 0;  // a lane has both channels of each of RoPE's pairs
  u32 own[GROUPS], weights[GROUPS], others[KEY_GROUPS], other_weights[KEY_GROUPS], cos[KEY_GROUPS], sin[KEY_GROUPS];

  template <int NORM> __device__ void load(const Arguments& a, int token, const u8* row, const void* norm) {
    constexpr int HALF = TURNED ? TURNED / 2 : 1;
    const auto place = [](int i) { return ADJACENT && i < TURNED ? i % HALF * 2 + i / HALF : i; };
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) {
      const int i = 32 * j + lane_id(), partner = (i + HALF) % (2 * HALF), column = TURNED % 32 ? min(i, TURNED - 1) : i;
      own[j] = bits_at(row, place(i));
      if (NORM > 0) weights[j] = bits_at<NORM>(norm, i);
      if (32 * j >= TURNED) continue;
      cos[j] = bits_at<COS_KIND>(a.cos.at(token, 0), column), sin[j] = bits_at<SIN_KIND>(a.sin.at(token, 0), column);
      if (!IN_LANE) others[j] = bits_at(row, place(partner));
      if (!IN_LANE && NORM > 0) other_weights[j] = bits_at<NORM>(norm, partner);
    }
  }

  template <int NORM> __device__ void turn(float* x, const Arguments& a) const {
    float squares = 0;
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) {
      x[j] = number(own[j]), squares += x[j] * x[j];
      if (NORM > 0) x[j] *= number<NORM>(weights[j]);
      if (32 * j >= TURNED) continue;
      const int i = 32 * j + lane_id(), partner = 64 * j < TURNED ? j + TURNED / 64 : j - TURNED / 64;
      float other = number(IN_LANE ? own[partner] : others[j]);
      if (NORM > 0) other *= number<NORM>(IN_LANE ? weights[partner] : other_weights[j]);
      if (i < TURNED) x[j] = x[j] * number<COS_KIND>(cos[j]) + (i < TURNED / 2 ? -other : other) * number<SIN_KIND>(sin[j]);
    }
    if (TURNED > 0) round<KEY_GROUPS, NORM>(x, a, squares);
  }

  __device__ void load_value(const Arguments& a, const u8* row) {
    UNROLL for (int j = 0; j < GROUPS; j++) {
      own[j] = bits_at(row, 32 * j + lane_id());
      if (VALUE_NORM_KIND > 0) weights[j] = bits_at<VALUE_NORM_KIND>(a.value_norm, 32 * j + lane_id());
    }
  }

  __device__ void norm_value(float* x, const Arguments& a) const {
    float squares = 0;
    UNROLL for (int j = 0; j < GROUPS; j++) {
      x[j] = number(own[j]), squares += x[j] * x[j];
      if (VALUE_NORM_KIND > 0) x[j] *= number<VALUE_NORM_KIND>(weights[j]);
    }
    if (VALUE_NORM_KIND > 0) round<GROUPS, VALUE_NORM_KIND>(x, a, squares);
  }

  template <int COUNT, int NORM> __device__ static void round(float* x, const Arguments& a, float squares) {
    const float shrink = NORM > 0 ? rsqrtf(warp_sum(squares) / (32 * COUNT) + float(a.eps)) : 1;
    UNROLL for (int j = 0; j < COUNT; j++) x[j] = to_float<BF16>(to_pair<BF16>(x[j] * shrink, 0));
  }

  // The norms' weights are a layer's own, so they are seldom in the L2.
  __device__ static void prefetch_norms(const Arguments& a) {
    const auto fetch = [](const void* norm, int kind, u32 size) {
      if (kind > 0 && 16 * threadIdx.x < size) prefetch(static_cast<const u8*>(norm) + (kind == 3 ? 64 : 32) * threadIdx.x);
    };
    fetch(a.query_norm, QUERY_NORM_KIND, KEY_SIZE), fetch(a.key_norm, KEY_NORM_KIND, KEY_SIZE), fetch(a.value_norm, VALUE_NORM_KIND, SIZE);
  }
};

// One of the block's queries, in the hands of one warp, on its way to shared memory in the form that its keys need.
struct Query {
  static constexpr int COUNT = KEY_GROUPS + LATENT * GROUPS;
  Head head;
  u32 latent[GROUPS];
  float x[COUNT], mean[COUNT], spread[KEY_GROUPS];

  __device__ void load(const Arguments& a, int token, int number, int seat) {
    head.load<QUERY_NORM_KIND>(a, token, a.q.at(token, number), a.query_norm);
    UNROLL for (int j = 0; j < GROUPS * LATENT; j++) latent[j] = bits_at(a.value_q.at(token, number), 32 * j + lane_id());
    if (CENTRED) load_head<KEY_GROUPS, 3>(mean, a.key_mean + a.channels(seat, key_head(), KEY_SIZE));
    if (CENTRED) load_head<KEY_GROUPS, 3>(spread, a.key_spread + a.channels(seat, key_head(), KEY_SIZE));
    if (LATENT && CENTRED) load_head<GROUPS, 3>(mean + KEY_GROUPS, a.value_mean + a.channels(seat, key_head()));
  }

  __device__ void turn(const Arguments& a) {
    head.turn<QUERY_NORM_KIND>(x, a);
    UNROLL for (int j = KEY_GROUPS; j < COUNT; j++) x[j] = number(latent[j - KEY_GROUPS]);
  }

  template <typename Stage, bool CENTRING> __device__ void share(const Arguments& a, int member) const {
    using Keys = typename Stage::Keys;
    using Values = typename Stage::Values;
    Shared& s = shared_memory<Shared>();
    float shift = 0, y[COUNT];
    u32 peak = 0;
    UNROLL for (int j = 0; j < COUNT; j++) {
      if (CENTRING) shift += x[j] * mean[j];
      y[j] = CENTRING && j < KEY_GROUPS ? x[j] * spread[j] : x[j];
      if (j < KEY_GROUPS ? Keys::PACKED : Values::PACKED) y[j] = rotate(y[j]);
      peak = max(peak, magnitude(y[j]));
    }
    // A power of two brings the largest value to 2^13, high in the range of fp16, and rounds nothing.
    const int exponent = min(max(int(__reduce_max_sync(ALL_LANES, peak) >> 23), 64), 200) - 127 - 13;
    const float lift = __uint_as_float(127 - exponent - Keys::place(lane_id() / 2) << 23), scale = float(a.scale) * LOG2_E;
    const float value_lift = __uint_as_float(127 - exponent - Values::place(lane_id() / 2) << 23);
    UNROLL for (int j = 0; j < COUNT; j++)
      reinterpret_cast<u16*>(s.q[member])[32 * j + lane_id()] =
          j < KEY_GROUPS ? to_pair<Keys::BRAIN>(y[j] * lift, 0) : to_pair<Values::BRAIN>(y[j] * value_lift, 0);
    if (CENTRING) shift = warp_sum(shift) * scale;
    if (lane_id() == 0) s.factors[member] = __uint_as_float(127 + exponent << 23) * scale * Keys::UNIT, s.shifts[member] = shift;
  }
};

// The block's queries that this warp prepares.
struct Queries {
  static constexpr int COUNT = (CHUNK + WARPS - 1) / WARPS;
  Query own[COUNT] = {};

  // Calls call(query, member).
  template <typename Call> __device__ void each(int warp, Call call) {
    UNROLL for (int i = 0, member = warp; i < COUNT; i++, member += WARPS)
      if (CHUNK % WARPS == 0 || member < CHUNK) call(own[i], member);
  }

  __device__ void load(const Arguments& a, Tokens tokens, int seat, int warp) {
    if (tokens.has(0)) each(warp, [&](Query& query, int member) { query.load(a, tokens.first + tokens.query(member), tokens.head(member, blockIdx.x), seat); });
  }

  __device__ void turn(const Arguments& a, int warp) { each(warp, [&](Query& query, int) { query.turn(a); }); }

  template <typename Source> __device__ void share(const Arguments& a, int warp) {
    each(warp, [&](Query& query, int member) { query.share<typename Source::Stage, Source::CENTRING>(a, member); });
  }
};
