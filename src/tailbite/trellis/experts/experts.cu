// What surrounds the products of a mixture's experts: sorting rows by expert, and adding the results up.
// Constants: BF16; MAX_EXPERTS.
#include "trellis/experts/letter.cuh"
#include "trellis/experts/pairs.cuh"

struct Grouping {
  Pairs pairs;
  int* chosen;   // [pairs]: the number in the stacks, or -1
  int* experts;  // [groups], or null if the pairs need no sorting
  int* places;   // [groups, group_rows]: pairs, or -1
  i64 groups, group_rows;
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
  for (int at = threadIdx.x; at < g.pairs.count; at += MAX_EXPERTS) {
    const int number = g.pairs.number(at);
    g.chosen[at] = number;
    if (number >= 0) atomicAdd(memory.counts + number, 1);
  }
  if (!g.experts) return;
  for (int at = threadIdx.x; at < g.groups * rows; at += MAX_EXPERTS) g.places[at] = -1;
  for (int at = threadIdx.x; at < g.groups; at += MAX_EXPERTS) g.experts[at] = -1;
  __syncthreads();

  const int groups = (memory.counts[expert] + rows - 1) / rows;
  int end = sum_up_to_lane(groups);
  if (lane == 31) memory.warp_groups[expert / 32] = end;
  __syncthreads();
  end += __reduce_add_sync(ALL_LANES, lane < expert / 32 ? memory.warp_groups[lane] : 0);
  for (int at = end - groups; at < end; at++) g.experts[at] = expert;
  memory.counts[expert] = (end - groups) * rows;  // from here on, the expert's next place
  __syncthreads();
  for (int at = threadIdx.x; at < g.pairs.count; at += MAX_EXPERTS)
    if (const int number = g.chosen[at]; number >= 0) g.places[atomicAdd(memory.counts + number, 1)] = at;
}

struct Combination {
  const u16* outputs;    // [pairs, hidden]; never written where `chosen` is negative
  const int* chosen;     // [pairs]
  const float* weights;  // [pairs]
  const u16* shared;     // [rows, hidden]: a shared expert's outputs, or null
  const float* gates;    // [rows]: their weights, or null for 1
  const u16* residual;   // [rows, hidden], or null
  u16* y;                // [rows, hidden]
  i64 hidden, top_k;
  Letter* spent;  // [rows, letters]: what the launch before has left to be wiped
  i64 letters;
};

template <int AT_ONCE> __device__ void add_pairs(float (&v)[4], const Combination& c, i64 row, i64 column) {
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
}

// Grid (rows, hidden / 512). It admits the next kernel late, for the reason that route.cu gives.
// The bound of 4 blocks frees registers: with 32, the compiler lets each pair's loads wait for those before them.
extern "C" __global__ void __launch_bounds__(128, 4) combine(const __grid_constant__ Combination c) {
  const i64 row = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * 4;
  await_previous_kernel(), admit_next_kernel();
  for (int at = blockIdx.y * 128 + threadIdx.x; at < c.letters; at += gridDim.y * 128) c.spent[row * c.letters + at].wipe();
  if (column >= c.hidden) return;
  const uint2 residual = c.residual ? __ldcg((const uint2*)(c.residual + row * c.hidden + column)) : uint2{0, 0};
  const uint2 shared = c.shared ? __ldcg((const uint2*)(c.shared + row * c.hidden + column)) : uint2{0, 0};
  const float gate = c.gates ? __ldcg(c.gates + row) : 1.f;
  float v[4] = {};
  if (c.top_k <= 8) add_pairs<8>(v, c, row, column);
  else add_pairs<12>(v, c, row, column);  // eight or ten and a shared expert still take one trip
  UNROLL for (int i = 0; i < 4; i++) v[i] += gate * to_float<BF16>(shared, i) + to_float<BF16>(residual, i);
  *(uint2*)(c.y + row * c.hidden + column) = to_pairs<BF16>(v);
}
