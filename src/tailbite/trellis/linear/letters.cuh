// How the blocks of a crew in sliced.cu add up a row of a panel: each posts a letter with its 128 sums, and one warp
// collects them all. As in mail.cuh the sums travel with a stamp, which the receiver wipes, so scratch needs no clearing.
// These letters are many, so four sums of 24 bits share a stamp in a piece of 16 bytes. A letter counts only once one
// look has found all its stamps. The two pieces of a sector arrive together, so other data must still match 64 bits.
// Constants: SLICES, the letters that are added up.
#pragma once
#include "runtime/mail.cuh"

struct Letters {
  static constexpr int PIECES = 34;  // of a letter: 32 of sums, one with the slice's sum of squares, and one to fill its sector
  uint4* pieces;

  __device__ static uint4 sealed(const float (&v)[4]) {
    const u32 last = __float_as_uint(v[3]);
    return {__byte_perm(__float_as_uint(v[0]), last, 0x3215), __byte_perm(__float_as_uint(v[1]), last, 0x3216),
            __byte_perm(__float_as_uint(v[2]), last, 0x3217), Mailbox::STAMP};
  }

  __device__ static uint4 stamped(float x) { return {__float_as_uint(x), Mailbox::STAMP, Mailbox::STAMP, Mailbox::STAMP}; }
  __device__ static u32 missing_stamps(uint4 piece) { return (piece.y ^ Mailbox::STAMP) | (piece.z ^ Mailbox::STAMP) | (piece.w ^ Mailbox::STAMP); }

  // The first three keep a byte of the fourth, which is as good as their own last byte.
  __device__ static float4 opened(uint4 piece) {
    return {__uint_as_float(piece.x), __uint_as_float(piece.y), __uint_as_float(piece.z),
            __uint_as_float(__byte_perm(__byte_perm(piece.x, piece.y, 0x0400), piece.z, 0x4210))};
  }

  // The sums of columns 2i, 2i + 1, 2i + 8 and 2i + 9 of a tile.
  __device__ void post(int slice, int tile, int i, const float (&v)[4]) const {
    store_whole(pieces + slice * PIECES + tile * 4 + i % 2 * 2 + i / 2, sealed(v));
  }

  // By two lanes, of which one is the `second`.
  __device__ void post_squares(int slice, bool second, float squares) const {
    store_whole(pieces + slice * PIECES + 32 + second, second ? uint4{0, 0, 0, 0} : stamped(squares));
  }

  // A look at a letter that is not in the L2 would wait for memory.
  __device__ void warm() const {
    for (int at = lane_id() * 2; at < SLICES * PIECES; at += 64) prefetch(pieces + at);
  }

  // Waits for the letters, and adds them in the order of their slices. A lane gets four columns in a row, and if
  // there are SQUARES, a part of their sum.
  template <bool SQUARES> __device__ void collect(float (&v)[4], float& squares) const {
    constexpr int AT_ONCE = SLICES < 16 ? SLICES : 16;
#pragma unroll 1
    for (int first = 0; first < SLICES; first += AT_ONCE) {
      const int count = min(AT_ONCE, SLICES - first);
      uint4 sums[AT_ONCE] = {}, last = SQUARES && lane_id() < count ? uint4{0, 0, 0, 0} : stamped(0);
      u32 missing = (1u << count) - 1;  // a bit for each letter
      for (Patience patience; patience.lasts(); let_others_run()) {
        UNROLL for (int i = 0; i < AT_ONCE; i++)
          if (missing >> i & 1) sums[i] = load_whole(pieces + (first + i) * PIECES + lane_id());
        if (missing_stamps(last)) last = load_whole(pieces + (first + lane_id()) * PIECES + 32);
        u32 own = 0;
        UNROLL for (int i = 0; i < AT_ONCE; i++) own |= u32(sums[i].w != Mailbox::STAMP) << i;
        missing &= __reduce_or_sync(ALL_LANES, own);
        if (!__any_sync(ALL_LANES, missing || missing_stamps(last))) break;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) add(v, opened(sums[i]));
      squares += __uint_as_float(last.x);
    }
    const bool upper = lane_id() & 2;
    UNROLL for (int i = 0; i < 2; i++) {
      const float got = __shfl_xor_sync(ALL_LANES, upper ? v[i] : v[i + 2], 2);
      v[i] = upper ? got : v[i], v[i + 2] = upper ? v[i + 2] : got;
    }
  }

  __device__ void wipe() const {
    UNROLL for (int at = 0; at < SLICES * PIECES; at += 32)
      if (at + lane_id() < SLICES * PIECES) store_whole(pieces + at + lane_id(), uint4{0, 0, 0, 0});
  }
};
