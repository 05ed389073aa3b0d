// Chooses each row's experts. Constants: those of router.cuh; SHARED_BYTES.
//
// It has few blocks, and admits the next kernel only when the one before it has ended: a product that started earlier
// would find some processors taken, and put two blocks on others.
#include "trellis/experts/letter.cuh"
#include "trellis/experts/router.cuh"

constexpr int ROUTE_WARPS = 4, ROUTE_THREADS = 32 * ROUTE_WARPS, BLOCK_EXPERTS = 4;

struct Routing : Router {
  const u16* x;    // [rows, hidden]
  int* ids;        // [rows, top_k + lists_shared], best first
  float* shares;   // the same: their weights
  float* gates;    // [rows], if there is a gate and the shared expert is not listed
  Letter* mail;    // [rows, gridDim.x, BLOCK_EXPERTS / 2]: two scores in each
};

struct RouteMemory : Scores {
  float sums[BLOCK_EXPERTS + 1][ROUTE_WARPS];
};
static_assert(sizeof(RouteMemory) == SHARED_BYTES, "cuda.py must agree");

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
        const Weights* row = r.row(expert);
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

// Grid (count / BLOCK_EXPERTS, rows). Each block posts its scores to the last one of its row.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS, WIDE ? 4 : 6) route(const __grid_constant__ Routing r) {
  constexpr int LETTERS = BLOCK_EXPERTS / 2;
  RouteMemory& memory = shared_memory<RouteMemory>();
  float* const scores = memory.scores;
  Letter* const mail = r.mail + blockIdx.y * gridDim.x * LETTERS;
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
    else mail[at].post(a, b);
  }
  if (!collects) return;
  for (int at = ROUTE_THREADS - 1 - threadIdx.x; at < blockIdx.x * LETTERS; at += ROUTE_THREADS)
    mail[at].take(scores[2 * at], scores[2 * at + 1]);
  __syncthreads();
  if (threadIdx.x < 32) {
    const Choice choice = choose(r, memory, listed);
    const int at = blockIdx.y * int(r.top_k + r.lists_shared) + threadIdx.x;
    if (threadIdx.x < r.top_k) r.ids[at] = choice.id, r.shares[at] = choice.weight;
  }
  if (threadIdx.x != 32) return;
  const float gate = r.gate ? sigmoid(scores[r.count]) : 1.f;
  const i64 last = blockIdx.y * (r.top_k + 1) + r.top_k;
  if (r.lists_shared) r.ids[last] = r.count, r.shares[last] = gate;
  else if (r.gate) r.gates[blockIdx.y] = gate;
}
