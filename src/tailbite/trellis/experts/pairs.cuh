// The pairs that kernels sort by expert. A pair is one row's choice of one expert, numbered row * top_k + choice.
#pragma once
#include "runtime/warp.cuh"

struct Pairs {
  const void* ids;     // [count]: int32, or int64 if `wide`
  const int* numbers;  // [known]: each expert's number in the stacks, or -1; null if they are the same
  i64 wide, count, top_k, known;

  // The numbers of the experts of COUNT pairs that lie `apart`, or -1. Each kind of load is started for all of them at once.
  template <int COUNT> __device__ void look_up(int (&found)[COUNT], int first, int apart) const {
    const int end = count, words = wide ? 2 : 1;
    u32 low[COUNT], high[COUNT];
    UNROLL for (int i = 0; i < COUNT; i++) {
      const u32* id = (const u32*)ids + (first + i * apart) * words;
      low[i] = first + i * apart < end ? __ldcg(id) : ~0u;
      high[i] = first + i * apart < end && wide ? __ldcg(id + 1) : 0;
    }
    UNROLL for (int i = 0; i < COUNT; i++) found[i] = high[i] || low[i] >= u32(known) ? -1 : low[i];
    UNROLL for (int i = 0; i < COUNT; i++)
      if (numbers && found[i] >= 0) found[i] = __ldcg(numbers + found[i]);
  }

  __device__ int number(int pair) const {
    int found[1];
    look_up(found, pair, 0);
    return found[0];
  }
};
