// Numbers that pass between blocks: stamped, as in mail.cuh, but lane by lane, and perhaps to many readers.
#pragma once
#include "runtime/mail.cuh"

// Two floats, each beside a stamp.
struct Letter {
  uint4 words;
  __device__ void post(float a, float b) {
    store_coherent(&words, uint4{__float_as_uint(a), Mailbox::STAMP, __float_as_uint(b), Mailbox::STAMP});
  }
  __device__ void wipe() { store_coherent(&words, uint4{0, 0, 0, 0}); }
  __device__ static bool missing(uint4 seen) { return seen.y != Mailbox::STAMP || seen.w != Mailbox::STAMP; }

  // For a letter's only reader, who waits for it and wipes it.
  __device__ void take(float& a, float& b) {
    Patience patience;
    uint4 seen;
    do seen = load_coherent(&words);
    while (missing(seen) && patience.lasts());
    wipe();
    a = __uint_as_float(seen.x), b = __uint_as_float(seen.z);
  }
};

// Each lane of a warp waits for the letters at place(0) to place(COUNT - 1). They must be wiped later.
template <int COUNT, typename Place> __device__ void receive(float (&v)[2 * COUNT], Place place) {
  Patience patience;
  uint4 words[COUNT];
  bool waiting;
  do {
    waiting = false;
    UNROLL for (int i = 0; i < COUNT; i++) words[i] = load_coherent(&place(i)->words);
    UNROLL for (int i = 0; i < COUNT; i++) waiting |= Letter::missing(words[i]);
  } while (waiting && patience.lasts());
  __syncwarp();  // lanes that left the loop apart would stay so, and each shuffle would then take a hundred cycles
  UNROLL for (int i = 0; i < COUNT; i++) v[2 * i] = __uint_as_float(words[i].x), v[2 * i + 1] = __uint_as_float(words[i].z);
}
