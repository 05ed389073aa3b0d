// From a row's logits to its experts, as `route` in plain.py defines it.
// Constants: BF16; WIDE, whether the router is in fp32 and not in the type of x; EACH, the experts that a lane holds
// when they are chosen; RULE, an index of plain.RULES; HASHED, whether the rule has a table.
#pragma once
#include "runtime/warp.cuh"

constexpr bool BIASED = RULE == 1, SCALED = RULE == 2, SCORED = RULE >= 3, ROOT = RULE == 4;

// Four neighbours in a row of the router.
template <bool FP32> struct Four {
  uint2 bits;
  __device__ float operator[](int i) const { return to_float<BF16>(bits, i); }
};
template <> struct Four<true> {
  float4 v;
  __device__ float operator[](int i) const { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
};
using Weights = Four<WIDE>;

struct Router {
  // [count, hidden / 4], and a shared expert's gate or null, which is multiplied as one more row
  const Weights *weights, *gate;
  const u16* norm;  // [hidden]: an RMSNorm's weight, or null
  double epsilon, norm_offset;
  i64 hidden, count, top_k, normalize, lists_shared;
  const float* numbers;  // [count]. This and the rest are the fields of a Rule, and read only if its kind has them
  i64 groups, top_groups;
  double scale, cap;
  const i64* table;   // [vocabulary, top_k]
  const int* tokens;  // [rows]

  // Null past the last.
  __device__ const Weights* row(int expert) const { return expert < count ? weights + expert * (hidden >> 2) : gate; }
};

struct Scores {
  float scores[32 * EACH + 4];  // the logits themselves, unless SCORED; then that of the gate
  float numbers[32 * EACH];
};

struct Choice {
  int id;
  float weight;
};

__device__ inline float score(const Router& r, int expert, float logit) {
  const float cap = r.cap;
  if (SCALED && expert < r.count) return logit * float(r.scale);
  if (!SCORED || expert >= r.count) return logit;
  const float v = cap > 0 ? cap * (2.f * sigmoid(__fdividef(2.f * logit, cap)) - 1.f) : logit;
  return ROOT ? sqrtf(v > 20.f ? v : log1pf(__expf(v))) : sigmoid(v);
}

// Orders as the number does, and gives NaN a place, so that a row always gets top_k different experts.
__device__ inline u32 sort_key(float v) {
  const u32 bits = __float_as_uint(v);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}
__device__ inline float from_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// One warp, with a lane for each group. Returns a bit for each of the groups whose best two experts sum highest.
__device__ u32 best_groups(const Router& r, const Scores& memory, int size) {
  const int lane = lane_id();
  u32 first = 0, second = 0;
  // Lanes start at different members, and so in different banks.
  for (int i = 0, member = lane % size; i < size && lane < r.groups; i++, member = member + 1 < size ? member + 1 : 0) {
    const u32 key = sort_key(memory.scores[lane * size + member] + memory.numbers[lane * size + member]);
    second = max(second, min(first, key)), first = max(first, key);
  }
  const u32 mine = sort_key(from_key(first) + from_key(second));
  int ahead = 0;
  for (int group = 0; group < r.groups; group++) {
    const u32 other = __shfl_sync(ALL_LANES, mine, group);
    ahead += other > mine || (other == mine && group < lane);
  }
  return __reduce_add_sync(ALL_LANES, lane < r.groups && ahead < r.top_groups ? 1u << lane : 0u);
}

// A warp's view of the experts in the running: a lane holds the sort keys of every 32nd, and 0 for one that is out.
struct Candidates {
  u32 keys[EACH];

  __device__ Candidates(const Router& r, const Scores& memory) {
    const int lane = lane_id(), count = r.count;
    UNROLL for (int i = 0; i < EACH; i++) {
      const int expert = i * 32 + lane;
      const u32 key = sort_key(SCORED || BIASED ? memory.scores[expert] + memory.numbers[expert] : memory.scores[expert]);
      keys[i] = expert < count ? key : 0;
    }
    if (SCORED && r.top_groups < r.groups) {
      const int size = count / int(r.groups);
      const u32 allowed = best_groups(r, memory, size);
      UNROLL for (int i = 0; i < EACH; i++) keys[i] = keys[i] && (allowed >> (i * 32 + lane) / size & 1) ? keys[i] : 0;
    }
  }

  __device__ int first_with(u32 key) const {
    u32 first = 32 * EACH;
    UNROLL for (int i = EACH - 1; i >= 0; i--) first = keys[i] == key ? i * 32 + lane_id() : first;
    return __reduce_min_sync(ALL_LANES, first);
  }

  // The largest key below `bound`, for which 0 stands for no bound. The subtraction wraps such keys round to the top.
  __device__ u32 largest(u32 bound = 0) const {
    u32 most = 0;
    UNROLL for (int i = 0; i < EACH; i++) most = max(most, keys[i] - bound);
    return __reduce_max_sync(ALL_LANES, most) + bound;
  }

  // Takes the best out of the running, whose key is given. Of equal ones the first goes first.
  __device__ int take(u32 key) {
    const int first = first_with(key);
    UNROLL for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane_id() == first ? 0 : keys[i];
    return first;
  }

  // The expert that `place` others are ahead of. Unless some of those tie, that takes one reduction for each.
  __device__ int at(int place) {
    u32 key = 0;
    bool falls = true;
#pragma unroll 1
    for (int i = 0; i <= place; i++) {
      const u32 next = largest(key);
      falls &= next - 1 < key - 1, key = next;
    }
    int ahead = 0, id = first_with(key);
    UNROLL for (int i = 0; i < EACH; i++) ahead += keys[i] > key;
    if (__reduce_add_sync(ALL_LANES, ahead) == place && falls) return id;
#pragma unroll 1
    for (int i = 0; i <= place; i++) id = take(largest());
    return id;
  }
};

// One warp. A lane ends up with the choice of its own number: `listed`, if HASHED.
__device__ Choice choose(const Router& r, const Scores& memory, int listed) {
  const int lane = lane_id(), top_k = r.top_k;
  Candidates candidates(r, memory);
  const u32(&keys)[EACH] = candidates.keys;
  u32 best = 0, mine = 0;
  int id = 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k && !HASHED; choice++) {
    const u32 largest = candidates.largest();
    const int first = candidates.take(largest);
    best = max(best, largest);
    if (lane == choice) mine = largest, id = first;
  }
  if (HASHED && lane < top_k) id = listed;
  float weight;
  if (SCORED) {
    weight = lane < top_k ? memory.scores[id] : 0.f;
    weight = __fdividef(weight, r.normalize ? warp_sum(weight) + 1e-20f : 1.f) * float(r.scale);
  } else {
    float total = weight = lane < top_k ? __expf(from_key(mine) - from_key(best)) : 0.f;
    UNROLL for (int i = 0; i < EACH; i++) total += keys[i] && !r.normalize ? __expf(from_key(keys[i]) - from_key(best)) : 0.f;
    weight = __fdividef(weight, warp_sum(total));
    if (SCALED) weight *= memory.numbers[id];
  }
  return {id, weight};
}
