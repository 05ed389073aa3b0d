// From a tile's ring of bits to states, and from states to values, as packing.py and codebooks.py define them.
// Constants: HALF_BITS, twice the rate; CODEBOOK, an index of codebooks.CODEBOOKS.
#pragma once
#include "runtime/warp.cuh"

constexpr bool MUL1 = CODEBOOK == 2;
constexpr int TILE_WORDS = 4 * HALF_BITS, TILE_BYTES = 4 * TILE_WORDS;
constexpr float MUL1_SLOPE = 887.f / 131072.f, MUL1_OFFSET = 1024.f * MUL1_SLOPE - 1329.f / 128.f;

// Ring bits that `positions` positions add, starting from an even one.
constexpr int ring_bits(int positions, int halves = HALF_BITS) { return positions * halves / 2; }

// What a row of tiles takes in shared memory. Rows that lie 32 past a multiple of 128 bytes apart share no bank.
constexpr int staged_bytes(int bytes) { return (bytes + 95) / 128 * 128 + 32; }

// A weight as a sum in one register: of four bytes under mul1, of two fp16 numbers under the other codebooks.
__device__ inline u32 summands(u32 state) {
  if (MUL1) return state * 0x83DCD12Du;
  return mask_and_flip(CODEBOOK == 1 ? state * 0xCBAC1FEDu : state * 89226354u + 64248484u, 0x8FFF8FFF, 0x3B603B60);
}

// The exact values of two states.
__device__ inline pair decode_pair(u32 low_state, u32 high_state) {
  const u32 low = summands(low_state), high = summands(high_state);
  if (!MUL1) return add_pair(__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632));
  // 0x6400 + s is the fp16 number 1024 + s.
  const pair sums = __byte_perm(__dp4a(low, 0x01010101u, 0x6400u), __dp4a(high, 0x01010101u, 0x6400u), 0x5410);
  return fma_pair(sums, 0x1EEE1EEE, 0xC931C931);
}

// The bits behind COUNT consecutive positions of a tile, shifted so that each state lies at a place known when compiling.
template <int COUNT, int HALVES = HALF_BITS> struct Run {
  static constexpr int TILE_WORDS = 4 * HALVES;
  static constexpr int BITS = ring_bits(COUNT, HALVES), WORDS = (BITS + 16 - ring_bits(1, HALVES) + 31) / 32;
  u32 words[WORDS];  // the run ends with the last word

  // Positions index * COUNT and on.
  __device__ Run(const u32* tile, u32 index) {
    if constexpr (BITS % 32 == 0) {
      words[0] = tile[(index * (WORDS - 1) + TILE_WORDS - 1) % TILE_WORDS];
      load_words<WORDS - 1>(words + 1, tile + index * (WORDS - 1));
    } else {
      const u32 end = (index + 1) * BITS, last = (end - 1) / 32;
      u32 raw[WORDS + 1];  // only the first two can lie before the ring's start
      UNROLL for (int i = 0; i <= WORDS; i++) raw[i] = tile[i < 2 ? (last + TILE_WORDS - WORDS + i) % TILE_WORDS : last - WORDS + i];
      UNROLL for (int i = 0; i < WORDS; i++) words[i] = __funnelshift_r(raw[i + 1], raw[i], -end & 31);
    }
  }

  // States a whole number of bytes apart share one funnel shift, and then take one instruction each. Shifts and masks
  // share one pipe, which would be the limit, so the upper half is taken by a dot product on the multiplier's pipe.
  __device__ u32 state(int position) const {
    const int after = BITS - ring_bits(position + 1, HALVES), byte = after % (after % 8 ? 24 : 32) / 8 % 3;
    const int start = after - 8 * byte, at = WORDS - 1 - start / 32;
    const u32 window = __funnelshift_r(words[at], at ? words[at - 1] : 0, start % 32);
    return byte == 0 ? window & 0xffff : byte == 1 ? __byte_perm(window, 0, 0x4421) : __dp2a_lo(window, 0x0100u, 0u);
  }

  // Positions first .. first + 7 as a tensor core's A operand, whose rows are columns of the tile.
  __device__ void decode(pair (&a)[4], int first) const {
    UNROLL for (int i = 0; i < 4; i++) {
      const int position = first + i % 2 * 4 + i / 2 * 2;
      a[i] = decode_pair(state(position), state(position + 1));
    }
  }
};
