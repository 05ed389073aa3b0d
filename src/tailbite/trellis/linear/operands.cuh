// Weights as fp16 operands of the tensor cores, in as few instructions as may be: a product stops its scheduler for some
// cycles, so the times of decoding and of multiplying add up.
//
// Under mul1 an operand is the bare sum of bytes, which read as fp16 is a subnormal number. `weighted` applies the
// codebook's slope and offset to a whole sum of products.
#pragma once
#include "trellis/format/format.cuh"

// As Run::state. The sums of bytes keep the multiplier's pipe busy, so this leaves it alone.
__device__ inline u32 state_by_shifts(const Run<32>& run, int position) {
  const int after = Run<32>::BITS - ring_bits(position + 1);
  const int base = 16 % HALF_BITS == 0 && after % 8 ? after % 8 + after / 24 * 24 : after - after % 32 / 8 % 3 * 8;
  const int at = Run<32>::WORDS - 1 - base / 32, byte = (after - base) / 8;
  const u32 window = __funnelshift_r(run.words[at], at ? run.words[at - 1] : 0, base % 32);
  return byte == 0 ? window & 0xffff : __byte_perm(window, 0, byte == 1 ? 0x4421 : 0x4432);
}

__device__ inline pair operand(const Run<32>& run, int low, int high) {
  if (!MUL1) return decode_pair(run.state(low), run.state(high));
  auto sum = [&](int position) { return __dp4a(summands(state_by_shifts(run, position)), 0x01010101u, 0u); };
  return __byte_perm(sum(low), sum(high), 0x5410);
}

// Positions first .. first + 7, laid out as Run::decode has them.
__device__ inline void operands(pair (&a)[4], const Run<32>& run, int first) {
  UNROLL for (int i = 0; i < 4; i++) a[i] = operand(run, first + i % 2 * 4 + i / 2 * 2, first + i % 2 * 4 + i / 2 * 2 + 1);
}

// From a sum of operands times inputs to that of weights times inputs. `total` is the sum of those inputs.
__device__ inline float weighted(float sum, float total) { return MUL1 ? fmaf(sum, MUL1_SLOPE * 0x1p24f, MUL1_OFFSET * total) : sum; }
