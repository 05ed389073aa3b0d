// How the blocks of a row pass numbers to each other. They wait for later blocks too.
// Constants: CHOICES of a row; SHARERS, the blocks of each choice; LOGITS; HIDDEN_RUNS and INNER_RUNS of 128; GATED;
// MAIL_BYTES.
#pragma once
#include "trellis/experts/letter.cuh"
#include "trellis/experts/stack.cuh"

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
