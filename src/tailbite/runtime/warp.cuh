// Small pieces that the kernels share: wide moves, sums over a warp, and the numbers of a softmax.
#pragma once
#include "runtime/ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr u32 ALL_LANES = 0xffffffff;

__device__ inline int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees. Call it only where the whole warp is present.
__device__ inline int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// The value, which the compiler must then keep and cannot work out again in each turn of a loop. Nor can it split off
// a part that the whole warp shares: with such a target, ptxas 13.0 compiles copy_async_once to an illegal instruction.
__device__ inline u32 opaque(u32 value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

// Moves COUNT words between registers and memory by the widest accesses that COUNT allows; memory is aligned to match.
template <int COUNT> __device__ void load_words(u32* to, const void* from) {
  constexpr int WIDTH = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
  UNROLL for (int i = 0; i < COUNT; i += WIDTH) {
    if constexpr (WIDTH == 4) {
      const uint4 v = static_cast<const uint4*>(from)[i / 4];
      to[i] = v.x, to[i + 1] = v.y, to[i + 2] = v.z, to[i + 3] = v.w;
    } else if constexpr (WIDTH == 2) {
      const uint2 v = static_cast<const uint2*>(from)[i / 2];
      to[i] = v.x, to[i + 1] = v.y;
    } else {
      to[i] = static_cast<const u32*>(from)[i];
    }
  }
}

template <int COUNT> __device__ void store_words(void* to, const u32* from) {
  constexpr int WIDTH = COUNT % 4 == 0 ? 4 : COUNT % 2 == 0 ? 2 : 1;
  UNROLL for (int i = 0; i < COUNT; i += WIDTH) {
    if constexpr (WIDTH == 4) static_cast<uint4*>(to)[i / 4] = uint4{from[i], from[i + 1], from[i + 2], from[i + 3]};
    else if constexpr (WIDTH == 2) static_cast<uint2*>(to)[i / 2] = uint2{from[i], from[i + 1]};
    else static_cast<u32*>(to)[i] = from[i];
  }
}

// Four 16-bit floats in two registers, and eight in four.
template <bool BFLOAT = false> __device__ float to_float(uint2 four, int i) {
  return to_float<BFLOAT>(i < 2 ? four.x : four.y, i % 2);
}

template <bool BFLOAT = false> __device__ float to_float(const uint4& eight, int i) {
  return to_float<BFLOAT>(i < 4 ? uint2{eight.x, eight.y} : uint2{eight.z, eight.w}, i % 4);
}

template <bool BFLOAT = false> __device__ uint2 to_pairs(const float (&v)[4]) {
  return uint2{to_pair<BFLOAT>(v[0], v[1]), to_pair<BFLOAT>(v[2], v[3])};
}

__device__ inline void add(float (&v)[4], float4 term) { v[0] += term.x, v[1] += term.y, v[2] += term.z, v[3] += term.w; }

// The bits of a magnitude. They order as the magnitudes do, with NaN on top, so a NaN is not lost in a maximum.
__device__ inline u32 magnitude(float v) { return __float_as_uint(v) & 0x7fffffff; }

__device__ inline float warp_sum(float v) {
  UNROLL for (int m = 16; m; m /= 2) v += __shfl_xor_sync(ALL_LANES, v, m);
  return v;
}

// Over the four lanes that share a row of a tensor core's sums.
__device__ inline float quad_max(float v) {
  v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, 1));
  return fmaxf(v, __shfl_xor_sync(ALL_LANES, v, 2));
}

__device__ inline float quad_sum(float v) {
  v += __shfl_xor_sync(ALL_LANES, v, 1);
  return v + __shfl_xor_sync(ALL_LANES, v, 2);
}

// Over this lane and those before it.
__device__ inline int sum_up_to_lane(int v) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_sync(ALL_LANES, v, (lane_id() - step) & 31);
    v += lane_id() >= step ? before : 0;
  }
  return v;
}

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float FLOOR = -3e38f;  // a softmax's largest score before any key: finite, since -inf - -inf is NaN

__device__ inline float negative_infinity() { return __uint_as_float(0xff800000); }
__device__ inline float sigmoid(float v) { return __fdividef(1.f, 1.f + __expf(-v)); }
