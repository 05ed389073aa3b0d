// Passes floats from one block to another of the same launch, in one trip through the L2 and with no state to keep.
//
// Each float travels beside a stamp, in 8 bytes that move as one. The receiver waits for the stamps and wipes them, so
// no scratch that a kernel has left holds any, and the mailboxes can be memory that was never cleared. Other data would
// have to match at least 64 bits of stamp, a signalling NaN that no arithmetic makes, to be taken for a letter.
//
// Unless its launch is cooperative, a block may wait only for blocks of lower index: they started before it, so they do
// not need its place to run. CUDA does not promise that order, so every wait is bounded by a Patience.
#pragma once
#include "runtime/warp.cuh"

// Counts a thread's looks in vain, and traps after some tens of seconds of them. It counts no time, which also passes
// while the launch is held by a debugger or by another process's turn, and a sanitizer slows looks as it does the sender.
struct Patience {
  u32 looks = 1 << 26;
  __device__ bool lasts() {
    if (--looks == 0) trap();
    return true;
  }
};

// Four floats for each lane of a warp.
struct Mailbox {
  static constexpr u32 STAMP = 0xff9d71b5;
  uint4 halves[2][32];

  struct Letter {
    uint4 a, b;
    __device__ bool arrived() const { return (a.y == STAMP) & (a.w == STAMP) & (b.y == STAMP) & (b.w == STAMP); }
  };

  __device__ void post(float4 v) {
    store_coherent(&halves[0][lane_id()], uint4{__float_as_uint(v.x), STAMP, __float_as_uint(v.y), STAMP});
    store_coherent(&halves[1][lane_id()], uint4{__float_as_uint(v.z), STAMP, __float_as_uint(v.w), STAMP});
  }

  __device__ Letter look() const { return {load_coherent(&halves[0][lane_id()]), load_coherent(&halves[1][lane_id()])}; }

  // Empties the box, once a look has found that the letter has arrived.
  __device__ float4 take(Letter letter) {
    UNROLL for (int i = 0; i < 2; i++) store_coherent(&halves[i][lane_id()], uint4{0, 0, 0, 0});
    return {__uint_as_float(letter.a.x), __uint_as_float(letter.a.z), __uint_as_float(letter.b.x), __uint_as_float(letter.b.z)};
  }
};

// Waits for the letter in box(i), for each i that is `due`. If TOGETHER, the lanes of a warp leave as one.
template <bool TOGETHER = false, int COUNT, typename Due, typename Box>
__device__ void await_letters(Mailbox::Letter (&letters)[COUNT], Due due, Box box) {
  Patience patience;
  bool waiting;
  do {
    waiting = false;
    UNROLL for (int i = 0; i < COUNT; i++)
      if (due(i)) letters[i] = box(i)->look();
    UNROLL for (int i = 0; i < COUNT; i++) waiting |= due(i) & !letters[i].arrived();
  } while ((TOGETHER ? __any_sync(ALL_LANES, waiting) : waiting) && patience.lasts());
}

// Waits for the letters in `count` boxes that lie `apart`, and adds them to v in that order.
__device__ inline void collect(float (&v)[4], Mailbox* boxes, int apart, int count) {
  constexpr int AT_ONCE = 4;
#pragma unroll 1
  for (; count > 0; count -= AT_ONCE, boxes += AT_ONCE * apart) {
    Mailbox::Letter letters[AT_ONCE] = {};
    await_letters(letters, [&](int i) { return i < count; }, [&](int i) { return boxes + i * apart; });
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (i >= count) break;
      add(v, boxes[i * apart].take(letters[i]));
    }
  }
}
