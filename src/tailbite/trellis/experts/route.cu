// Chooses each row's experts, as `route` in plain.py defines it.
// Constants: BF16; WIDE, whether the router is in fp32 and not in the type of x; EACH, the experts that a lane holds
// when they are chosen; RULE, an index of plain.RULES; HASHED, whether the rule has a table; SHARED_BYTES.
//
// It has few blocks, and admits the next kernel only when the one before it has ended: a product that started earlier
// would find some processors taken, and put two blocks on others.
#include "runtime/mail.cuh"

constexpr int ROUTE_WARPS = 4, ROUTE_THREADS = 32 * ROUTE_WARPS, BLOCK_EXPERTS = 4;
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

struct Routing {
  const u16* x;       // [rows, hidden]
  // [count, hidden / 4], and a shared expert's gate or null, which is multiplied as one more row
  const Weights *router, *gate;
  const u16* norm;    // [hidden]: an RMSNorm's weight, or null
  int* ids;           // [rows, top_k + lists_shared], best first
  float* weights;     // the same
  float* gates;       // [rows], if there is a gate and the shared expert is not listed
  uint4* mail;        // [rows, gridDim.x, BLOCK_EXPERTS / 2]: two scores, each beside a Mailbox's stamp
  i64 hidden, count, top_k, normalize, lists_shared;
  double epsilon, norm_offset;
  const float* numbers;  // [count]. This and the rest are the fields of a Rule, and read only if its kind has them
  i64 groups, top_groups;
  double scale, cap;
  const i64* table;   // [vocabulary, top_k]
  const int* tokens;  // [rows]
};

struct RouteMemory {
  float scores[32 * EACH + BLOCK_EXPERTS];  // the logits themselves, unless SCORED
  float numbers[32 * EACH];
  float sums[BLOCK_EXPERTS + 1][ROUTE_WARPS];
};
static_assert(sizeof(RouteMemory) == SHARED_BYTES, "cuda.py must agree");

__device__ inline float sigmoid(float v) { return __fdividef(1.f, 1.f + __expf(-v)); }

__device__ inline float score(const Routing& r, int expert, float logit) {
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

// A thread's part of the products of a row with the block's experts, and last of the row's sum of squares.
__device__ void multiply(float (&sums)[BLOCK_EXPERTS + 1], const Routing& r) {
  constexpr int AT_ONCE = 4;
  const int hidden = r.hidden;
  const u16* x = r.x + blockIdx.y * r.hidden;
  const float offset = r.norm ? float(r.norm_offset) : 1.f;
#pragma unroll 1
  for (int start = 0; start < hidden; start += AT_ONCE * ROUTE_THREADS * 4) {
    Weights weights[AT_ONCE][BLOCK_EXPERTS] = {};
    uint2 norms[AT_ONCE] = {}, inputs[AT_ONCE] = {};
    auto place = [&](int i) { return start + (i * ROUTE_THREADS + int(threadIdx.x)) * 4; };
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (place(i) < hidden && r.norm) norms[i] = *(const uint2*)(r.norm + place(i));
      UNROLL for (int j = 0; j < BLOCK_EXPERTS; j++) {
        const int expert = blockIdx.x * BLOCK_EXPERTS + j;
        const Weights* row = expert < r.count ? r.router + expert * (r.hidden >> 2) : r.gate;
        if (place(i) < hidden && (expert < r.count || r.gate)) weights[i][j] = row[place(i) >> 2];
      }
    }
    await_previous_kernel(), admit_next_kernel();
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (place(i) < hidden) inputs[i] = __ldcg((const uint2*)(x + place(i)));
    UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) {
      const float value = to_float<BF16>(inputs[i / 4], i % 4);
      const float scaled = value * (to_float<BF16>(norms[i / 4], i % 4) + offset);
      UNROLL for (int j = 0; j < BLOCK_EXPERTS; j++) sums[j] += scaled * weights[i / 4][j][i % 4];
      sums[BLOCK_EXPERTS] += value * value;
    }
  }
}

// One warp, with a lane for each group. Returns a bit for each of the groups whose best two experts sum highest.
__device__ u32 best_groups(const Routing& r, const RouteMemory& memory, int size) {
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

// One warp. A lane holds every 32nd expert, and ends up with the choice of its own number: `listed`, if HASHED.
__device__ void choose(const Routing& r, const RouteMemory& memory, int listed) {
  const int lane = lane_id(), count = r.count, top_k = r.top_k;
  u32 keys[EACH], best = 0, mine = 0;  // a key of 0 is out of the running
  int id = 0;
  UNROLL for (int i = 0; i < EACH; i++) {
    const int expert = i * 32 + lane;
    keys[i] = expert >= count ? 0 : sort_key(SCORED || BIASED ? memory.scores[expert] + memory.numbers[expert] : memory.scores[expert]);
  }
  if (SCORED && r.top_groups < r.groups) {
    const int size = count / int(r.groups);
    const u32 allowed = best_groups(r, memory, size);
    UNROLL for (int i = 0; i < EACH; i++) keys[i] = keys[i] && (allowed >> (i * 32 + lane) / size & 1) ? keys[i] : 0;
  }
#pragma unroll 1
  for (int choice = 0; choice < top_k && !HASHED; choice++) {
    u32 largest = 0, first = 32 * EACH;
    UNROLL for (int i = 0; i < EACH; i++) largest = max(largest, keys[i]);
    largest = __reduce_max_sync(ALL_LANES, largest);
    UNROLL for (int i = EACH - 1; i >= 0; i--) first = keys[i] == largest ? i * 32 + lane : first;
    first = __reduce_min_sync(ALL_LANES, first);
    UNROLL for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane == first ? 0 : keys[i];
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
  const int at = blockIdx.y * (top_k + int(r.lists_shared)) + lane;
  if (lane < top_k) r.ids[at] = id, r.weights[at] = weight;
}

// Grid (count / BLOCK_EXPERTS, rows). Each block posts its scores, as mail.cuh explains, to the last one of its row.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS, WIDE ? 4 : 6) route(const __grid_constant__ Routing r) {
  constexpr int LETTERS = BLOCK_EXPERTS / 2;
  RouteMemory& memory = shared_memory<RouteMemory>();
  float* const scores = memory.scores;
  uint4* const mail = r.mail + blockIdx.y * gridDim.x * LETTERS;
  const bool collects = blockIdx.x == gridDim.x - 1;
  if (RULE != 0 && collects)
    for (int at = threadIdx.x; at < r.count; at += ROUTE_THREADS) memory.numbers[at] = r.numbers[at];
  float sums[BLOCK_EXPERTS + 1] = {};
  multiply(sums, r);
  const bool looks_up = HASHED && collects && threadIdx.x < r.top_k;  // while the other blocks' scores are on their way
  const int listed = looks_up ? r.table[__ldcg(r.tokens + blockIdx.y) * r.top_k + threadIdx.x] : 0;
  UNROLL for (int j = 0; j <= BLOCK_EXPERTS; j++) memory.sums[j][threadIdx.x / 32] = warp_sum(sums[j]);
  __syncthreads();
  if (threadIdx.x < LETTERS) {
    float a = 0, b = 0, squares = 0;
    UNROLL for (int warp = 0; warp < ROUTE_WARPS; warp++) {
      a += memory.sums[2 * threadIdx.x][warp], b += memory.sums[2 * threadIdx.x + 1][warp];
      squares += memory.sums[BLOCK_EXPERTS][warp];
    }
    const float scale = r.norm ? rsqrtf(__fdividef(squares, float(int(r.hidden))) + float(r.epsilon)) : 1.f;
    const int at = blockIdx.x * LETTERS + threadIdx.x;
    a = score(r, 2 * at, a * scale), b = score(r, 2 * at + 1, b * scale);
    if (collects) scores[2 * at] = a, scores[2 * at + 1] = b;
    else store_coherent(mail + at, uint4{__float_as_uint(a), Mailbox::STAMP, __float_as_uint(b), Mailbox::STAMP});
  }
  if (!collects) return;
  for (int at = ROUTE_THREADS - 1 - threadIdx.x; at < blockIdx.x * LETTERS; at += ROUTE_THREADS) {
    Patience patience;
    uint4 letter;
    do letter = load_coherent(mail + at);
    while ((letter.y != Mailbox::STAMP || letter.w != Mailbox::STAMP) && patience.lasts());
    store_coherent(mail + at, uint4{0, 0, 0, 0});
    scores[2 * at] = __uint_as_float(letter.x), scores[2 * at + 1] = __uint_as_float(letter.z);
  }
  __syncthreads();
  if (threadIdx.x < 32) choose(r, memory, listed);
  if (threadIdx.x != 32) return;
  const float gate = r.gate ? sigmoid(scores[r.count]) : 1.f;
  const i64 last = blockIdx.y * (r.top_k + 1) + r.top_k;
  if (r.lists_shared) r.ids[last] = r.count, r.weights[last] = gate;
  else if (r.gate) r.gates[blockIdx.y] = gate;
}
