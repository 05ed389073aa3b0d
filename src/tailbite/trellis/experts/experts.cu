// What surrounds the products of a mixture's experts: choosing them, sorting rows by expert, and adding the results up.
// A pair is one row's choice of one expert, numbered row * top_k + choice. Constants: BF16; MAX_EXPERTS.
//
// `route` and `combine` have few blocks. They admit the next kernel only when the one before them has ended: a product
// that started earlier would find some processors taken, and put two blocks on others.
#include "runtime/mail.cuh"

constexpr int ROUTE_WARPS = 4, ROUTE_THREADS = 32 * ROUTE_WARPS, BLOCK_EXPERTS = 4;

struct Routing {
  const u16* x;       // [rows, hidden]
  const u16* router;  // [count, hidden]
  const u16* norm;    // [hidden]: an RMSNorm's weight, or null
  int* ids;           // [rows, top_k], best first
  float* weights;     // [rows, top_k]
  uint4* mail;        // [rows, gridDim.x, BLOCK_EXPERTS / 2]: two logits, each beside a Mailbox's stamp
  i64 hidden, count, top_k, normalize;
  double epsilon, norm_offset;
};

struct RouteMemory {
  float logits[MAX_EXPERTS];
  float sums[BLOCK_EXPERTS + 1][ROUTE_WARPS];
};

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
    uint2 weights[AT_ONCE][BLOCK_EXPERTS] = {}, norms[AT_ONCE] = {}, inputs[AT_ONCE] = {};
    auto place = [&](int i) { return start + (i * ROUTE_THREADS + int(threadIdx.x)) * 4; };
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (place(i) < hidden && r.norm) norms[i] = *(const uint2*)(r.norm + place(i));
      UNROLL for (int j = 0; j < BLOCK_EXPERTS; j++) {
        const int expert = blockIdx.x * BLOCK_EXPERTS + j;
        if (place(i) < hidden && expert < r.count) weights[i][j] = *(const uint2*)(r.router + expert * r.hidden + place(i));
      }
    }
    await_previous_kernel(), admit_next_kernel();
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (place(i) < hidden) inputs[i] = __ldcg((const uint2*)(x + place(i)));
    UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) {
      const float value = to_float<BF16>(inputs[i / 4], i % 4);
      const float scaled = value * (to_float<BF16>(norms[i / 4], i % 4) + offset);
      UNROLL for (int j = 0; j < BLOCK_EXPERTS; j++) sums[j] += scaled * to_float<BF16>(weights[i / 4][j], i % 4);
      sums[BLOCK_EXPERTS] += value * value;
    }
  }
}

// One warp. A lane holds every 32nd expert, and ends up with the choice of its own number.
template <int EACH> __device__ void choose(const Routing& r, const float* logits) {
  const int lane = lane_id(), count = r.count, top_k = r.top_k;
  u32 keys[EACH], best = 0, mine = 0;
  int id = 0;
  UNROLL for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane < count ? sort_key(logits[i * 32 + lane]) : 0;
#pragma unroll 1
  for (int choice = 0; choice < top_k; choice++) {
    u32 largest = 0, first = MAX_EXPERTS;
    UNROLL for (int i = 0; i < EACH; i++) largest = max(largest, keys[i]);
    largest = __reduce_max_sync(ALL_LANES, largest);
    UNROLL for (int i = EACH - 1; i >= 0; i--) first = keys[i] == largest ? i * 32 + lane : first;
    first = __reduce_min_sync(ALL_LANES, first);
    UNROLL for (int i = 0; i < EACH; i++) keys[i] = i * 32 + lane == first ? 0 : keys[i];
    best = max(best, largest);
    if (lane == choice) mine = largest, id = first;
  }
  const float weight = lane < top_k ? __expf(from_key(mine) - from_key(best)) : 0.f;
  float total = weight;
  UNROLL for (int i = 0; i < EACH; i++) total += keys[i] && !r.normalize ? __expf(from_key(keys[i]) - from_key(best)) : 0.f;
  total = warp_sum(total);
  if (lane < top_k) r.ids[blockIdx.y * top_k + lane] = id, r.weights[blockIdx.y * top_k + lane] = __fdividef(weight, total);
}

// Grid (count / BLOCK_EXPERTS, rows). Each block posts its logits, as mail.cuh explains, to the last one of its row.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS, 6) route(const __grid_constant__ Routing r) {
  constexpr int LETTERS = BLOCK_EXPERTS / 2;
  RouteMemory& memory = shared_memory<RouteMemory>();
  float* const logits = memory.logits;
  uint4* const mail = r.mail + blockIdx.y * gridDim.x * LETTERS;
  const bool collects = blockIdx.x == gridDim.x - 1;
  float sums[BLOCK_EXPERTS + 1] = {};
  multiply(sums, r);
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
    a *= scale, b *= scale;
    if (collects) logits[2 * at] = a, logits[2 * at + 1] = b;
    else store_coherent(mail + at, uint4{__float_as_uint(a), Mailbox::STAMP, __float_as_uint(b), Mailbox::STAMP});
  }
  if (!collects) return;
  for (int at = ROUTE_THREADS - 1 - threadIdx.x; at < blockIdx.x * LETTERS; at += ROUTE_THREADS) {
    Patience patience;
    uint4 letter;
    do letter = load_coherent(mail + at);
    while ((letter.y != Mailbox::STAMP || letter.w != Mailbox::STAMP) && patience.lasts());
    store_coherent(mail + at, uint4{0, 0, 0, 0});
    logits[2 * at] = __uint_as_float(letter.x), logits[2 * at + 1] = __uint_as_float(letter.z);
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  if (r.count <= 128) choose<4>(r, logits);
  else choose<MAX_EXPERTS / 32>(r, logits);
}

struct Grouping {
  const void* ids;     // [pairs]: int32, or int64 if `wide`
  const int* numbers;  // [known]: each expert's number in the stacks, or -1; null if they are the same
  int* chosen;         // [pairs]: the number in the stacks, or -1
  int* experts;        // [groups], or null if the pairs need no sorting
  int* places;         // [groups, group_rows]: pairs, or -1
  i64 wide, pairs, known, groups, group_rows;
};

struct GroupMemory {
  int counts[MAX_EXPERTS], warp_groups[MAX_EXPERTS / 32];
};

// One block. The order of an expert's pairs is left to chance: no row of a product depends on its neighbours.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS) group(const __grid_constant__ Grouping g) {
  GroupMemory& memory = shared_memory<GroupMemory>();
  const int expert = threadIdx.x, lane = lane_id(), rows = g.group_rows;
  admit_next_kernel();
  memory.counts[expert] = 0;
  __syncthreads();
  await_previous_kernel();
  for (int at = threadIdx.x; at < g.pairs; at += MAX_EXPERTS) {
    const i64 id = g.wide ? __ldcg((const i64*)g.ids + at) : __ldcg((const int*)g.ids + at);
    const int number = id < 0 || id >= g.known ? -1 : g.numbers ? g.numbers[id] : int(id);
    g.chosen[at] = number;
    if (number >= 0) atomicAdd(memory.counts + number, 1);
  }
  if (!g.experts) return;
  for (int at = threadIdx.x; at < g.groups * rows; at += MAX_EXPERTS) g.places[at] = -1;
  for (int at = threadIdx.x; at < g.groups; at += MAX_EXPERTS) g.experts[at] = -1;
  __syncthreads();

  const int groups = (memory.counts[expert] + rows - 1) / rows;
  int end = groups;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const int before = __shfl_sync(ALL_LANES, end, (lane - step) & 31);
    end += lane >= step ? before : 0;
  }
  if (lane == 31) memory.warp_groups[expert / 32] = end;
  __syncthreads();
  end += __reduce_add_sync(ALL_LANES, lane < expert / 32 ? memory.warp_groups[lane] : 0);
  for (int at = end - groups; at < end; at++) g.experts[at] = expert;
  memory.counts[expert] = (end - groups) * rows;  // from here on, the expert's next place
  __syncthreads();
  for (int at = threadIdx.x; at < g.pairs; at += MAX_EXPERTS)
    if (const int number = g.chosen[at]; number >= 0) g.places[atomicAdd(memory.counts + number, 1)] = at;
}

struct Combination {
  const u16* outputs;    // [pairs, hidden]; never written where `chosen` is negative
  const int* chosen;     // [pairs]
  const float* weights;  // [pairs]
  const u16* residual;   // [rows, hidden], or null
  u16* y;                // [rows, hidden]
  i64 hidden, top_k;
};

// Grid (rows, hidden / 512).
extern "C" __global__ void __launch_bounds__(128) combine(const __grid_constant__ Combination c) {
  constexpr int AT_ONCE = 8;
  const i64 row = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * 4;
  await_previous_kernel(), admit_next_kernel();
  if (column >= c.hidden) return;
  const uint2 residual = c.residual ? __ldcg((const uint2*)(c.residual + row * c.hidden + column)) : uint2{0, 0};
  float v[4] = {};
#pragma unroll 1
  for (int first = 0; first < c.top_k; first += AT_ONCE) {
    uint2 outputs[AT_ONCE];
    float weights[AT_ONCE];
    int chosen[AT_ONCE];
    UNROLL for (int j = 0; j < AT_ONCE; j++) {
      const i64 at = row * c.top_k + min(first + j, int(c.top_k) - 1);
      outputs[j] = __ldcg((const uint2*)(c.outputs + at * c.hidden + column));
      weights[j] = __ldcg(c.weights + at), chosen[j] = __ldcg(c.chosen + at);
    }
    UNROLL for (int j = 0; j < AT_ONCE; j++)
      UNROLL for (int i = 0; i < 4; i++)
        v[i] += first + j < c.top_k && chosen[j] >= 0 ? weights[j] * to_float<BF16>(outputs[j], i) : 0.f;
  }
  UNROLL for (int i = 0; i < 4; i++) v[i] += to_float<BF16>(residual, i);
  *(uint2*)(c.y + row * c.hidden + column) = to_pairs<BF16>(v);
}
