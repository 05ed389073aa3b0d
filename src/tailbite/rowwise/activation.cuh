// An MLP's activation, as `Activation` in reference.py defines it.
// Constants: FUNCTION, an index of ACTIVATIONS; GATED; LATE; and LIMIT, SHARPNESS and LIFT as the bits of floats.
#pragma once
#include "runtime/warp.cuh"

// These keep a NaN, which fminf and fmaxf would drop.
__device__ inline float at_most(float v, float limit) { return v > limit ? limit : v; }
__device__ inline float at_least(float v, float limit) { return v < limit ? limit : v; }

// `second` gives the value that the gate x multiplies.
template <typename Second> __device__ float activated(float x, Second second) {
  constexpr bool SILU = FUNCTION == 0, SQUARED = FUNCTION == 2, SHARPENED = SHARPNESS != 0x3f800000;
  const float limit = __uint_as_float(LIMIT);
  if (LIMIT != 0 && !LATE) x = at_most(x, limit);
  const float z = SHARPENED ? x * __uint_as_float(SHARPNESS) : x;
  // SiLU and the tanh form of GELU are both the value times a sigmoid.
  const float argument = SILU ? z : 1.5957691216f * z * (1.f + 0.044715f * z * z);
  x = SQUARED ? at_least(x, 0.f) * at_least(z, 0.f) : __fdividef(x, 1.f + __expf(-argument));
  if (LIMIT != 0 && LATE) x = at_most(x, limit);
  if (!GATED) return x;
  float up = second();
  if (LIMIT != 0) up = at_least(at_most(up, limit), -limit);
  if (LIFT != 0) up += __uint_as_float(LIFT);
  return x * up;
}
