// Eight 16-bit numbers, which a thread moves at once. Constants: BF16.
#pragma once
#include "runtime/warp.cuh"

struct Eight {
  pair words[4] = {};

  __device__ void load(const u16* from) {
    const uint4 v = __ldcg((const uint4*)from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
  __device__ float operator[](int i) const { return to_float<BF16>(words[i / 2], i % 2); }
};

template <typename Function> __device__ void store_eight(u16* to, Function value) {
  pair words[4];
  UNROLL for (int i = 0; i < 4; i++) words[i] = to_pair<BF16>(value(2 * i), value(2 * i + 1));
  store_words<4>(to, words);
}
