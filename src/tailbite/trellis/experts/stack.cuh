// What the kernels that run both of an expert's products share: its matrices, and the way from their sums to outputs.
// Constants: GATED.
#pragma once
#include "trellis/format/rotation.cuh"

constexpr int FIRSTS = 1 + GATED;  // the matrices before the activation

constexpr int over(int a, int b) { return (a + b - 1) / b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

struct Stack {
  const u8* trellis;
  const u16 *suh, *svh, *bias;
};

// What turns a lane's four sums into outputs. Making it starts the loads.
struct Finish {
  uint2 factors, bias = {};

  Finish() = default;
  __device__ Finish(const Stack& stack, int at) : factors(*(const uint2*)(stack.svh + at)) {
    if (stack.bias) bias = *(const uint2*)(stack.bias + at);
  }
  __device__ void apply(float (&v)[4], float scale = 1.f) const {
    butterflies(v);
    UNROLL for (int i = 0; i < 4; i++) v[i] = v[i] * (scale * ROTATION_NORM) * to_float(factors, i) + to_float(bias, i);
  }
};
