// How the blocks of a row pass numbers to each other: stamped, as in mail.cuh, but to many readers, and to earlier blocks.
// Constants: CHOICES of a row; SHARERS, the blocks of each choice; LOGITS; HIDDEN_RUNS and INNER_RUNS of 128; GATED;
// MAIL_BYTES.
#pragma once
#include "runtime/mail.cuh"

constexpr int over(int a, int b) { return (a + b - 1) / b; }
constexpr int FIRSTS = 1 + GATED;  // the matrices before the activation

// Two floats, each beside a stamp.
struct Letter {
  uint4 words;
  __device__ void post(float a, float b) {
    store_coherent(&words, uint4{__float_as_uint(a), Mailbox::STAMP, __float_as_uint(b), Mailbox::STAMP});
  }
  __device__ void wipe() { store_coherent(&words, uint4{0, 0, 0, 0}); }
};

// Each lane of a warp waits for the letters at place(0) to place(COUNT - 1).
template <int COUNT, typename Place> __device__ void receive(float (&v)[2 * COUNT], Place place) {
  Patience patience;
  uint4 words[COUNT];
  bool waiting;
  do {
    waiting = false;
    UNROLL for (int i = 0; i < COUNT; i++) words[i] = load_coherent(&place(i)->words);
    UNROLL for (int i = 0; i < COUNT; i++) waiting |= words[i].y != Mailbox::STAMP || words[i].w != Mailbox::STAMP;
  } while (waiting && patience.lasts());
  __syncwarp();  // lanes that left the loop apart would stay so, and each shuffle would then take a hundred cycles
  UNROLL for (int i = 0; i < COUNT; i++) v[2 * i] = __uint_as_float(words[i].x), v[2 * i + 1] = __uint_as_float(words[i].z);
}

// The sums of 128 columns. A lane reads four neighbours, two from each half.
struct Panel {
  Letter halves[2][32];
  __device__ Letter& of(int column) { return halves[column / 2 % 2][column / 4]; }
  __device__ void wipe() { halves[0][lane_id()].wipe(), halves[1][lane_id()].wipe(); }
};

// Of the router's logits. All blocks read them, so there are several copies.
constexpr int LETTERS = over(LOGITS, 2), COPIES = 4;

struct Mail {
  Panel middles[CHOICES][INNER_RUNS * FIRSTS], outputs[CHOICES][HIDDEN_RUNS];
  Letter logits[COPIES][over(LETTERS, 8) * 8];
  Letter receipts[CHOICES][over(SHARERS, 8) * 8];  // a block's word that it has read its middles, so they may be wiped
};
static_assert(sizeof(Mail) == MAIL_BYTES, "launch.py must agree");
