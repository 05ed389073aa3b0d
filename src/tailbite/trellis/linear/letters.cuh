// How the blocks of a crew in sliced.cu add up a row of a panel: each posts a letter with its 128 sums, and one warp
// collects them all. As in mail.cuh the sums travel with a stamp, which the receiver wipes, so scratch needs no clearing.
// These letters are many, so four sums of 24 bits share a stamp in a piece of 16 bytes.
// Constants: SLICES, the letters that are added up.
#pragma once
#include "runtime/mail.cuh"
#include "runtime/whole.cuh"

struct Letters {
  static constexpr int PIECES = 34;  // of a letter: 32 of sums, one with the slice's sum of squares, and one to fill its sector
  uint4* pieces;

  __device__ static uint4 sealed(const float (&v)[4]) {
    const u32 last = __float_as_uint(v[3]);
    return {__byte_perm(__float_as_uint(v[0]), last, 0x3215), __byte_perm(__float_as_uint(v[1]), last, 0x3216),
            __byte_perm(__float_as_uint(v[2]), last, 0x3217), Mailbox::STAMP};
  }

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
    store_whole(pieces + slice * PIECES + 32 + second, second ? uint4{0, 0, 0, 0} : sealed({squares, 0, 0, 0}));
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
      auto blank = [&](int i, bool due) { return uint4{0, 0, 0, due && (SLICES % AT_ONCE == 0 || first + i < SLICES) ? 0 : Mailbox::STAMP}; };
      uint4 sums[AT_ONCE], last = blank(lane_id(), SQUARES && lane_id() < AT_ONCE);
      UNROLL for (int i = 0; i < AT_ONCE; i++) sums[i] = blank(i, true);
      for (Patience patience; patience.lasts(); let_others_run()) {
        UNROLL for (int i = 0; i < AT_ONCE; i++)
          if (sums[i].w != Mailbox::STAMP) sums[i] = load_whole(pieces + (first + i) * PIECES + lane_id());
        if (last.w != Mailbox::STAMP) last = load_whole(pieces + (first + lane_id()) * PIECES + 32);
        u32 missing = last.w ^ Mailbox::STAMP;
        UNROLL for (int i = 0; i < AT_ONCE; i++) missing |= sums[i].w ^ Mailbox::STAMP;
        if (!missing) break;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const float4 term = opened(sums[i]);
        v[0] += term.x, v[1] += term.y, v[2] += term.z, v[3] += term.w;
      }
      const float4 part = opened(last);  // all four are used, as load_whole asks
      squares += part.x + part.y + part.z + part.w;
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
