// The tile search: Viterbi over all 65536 states, one block a tile.
//
// `sweep` goes backwards along the ring and works out each node's cost to the end. Each thread keeps its 128 codebook
// values in registers, so two branches cost a subtraction, a multiply-add and a minimum. It records no decisions, only
// the costs of every HOP-th position. `walk` then goes forwards and tries all continuations of HOP positions at once:
// in this direction they end in neighbouring nodes, so a hop reads at most 512 bytes.
// Constants: those of format.cuh; HOP; SHARED_BYTES.
#include "trellis/format/format.cuh"

constexpr int EVEN = ring_bits(1), ODD = HALF_BITS - EVEN;  // fresh bits at even and at odd positions
constexpr int NODE_BITS = 16 - EVEN, NODES = 1 << NODE_BITS;

// Costs are fp16 and never negative. Scaled by 4, the closest codebook values (2^-13 apart) still differ in cost.
// With inputs limited to 16, the best cost cannot overflow between two renormalisations: 9 * (4 * 20)^2 < 65504.
constexpr float SCALE = 4.f, INPUT_LIMIT = 16.f;
constexpr int RENORMALISE_EVERY = 8;
constexpr u16 UNREACHABLE = 0x7c00;

struct Search {
  const float* tiles;  // [tiles, 256]
  u16* history;        // [tiles, 256 / HOP + 1, NODES]: entry j holds the costs before position first + j * HOP
  int* seams;          // [tiles]: the node between positions 255 and 0
  u16* states;         // [tiles, 256]; null in the pass that looks for the seam
  i64 first, steps;    // the positions swept, round the ring; the walk goes from `first` to the seam

  __device__ u16* costs(int entry) const { return history + (blockIdx.x * i64(256 / HOP + 1) + entry) * NODES; }
  __device__ float target(int step) const {
    return SCALE * fminf(fmaxf(tiles[blockIdx.x * 256ll + (first + step) % 256], -INPUT_LIMIT), INPUT_LIMIT);
  }
};

// A thread's states: bit 15 is the half of a pair, then come GROUPS of top bits, the thread's index, and LOW bits.
constexpr int THREADS = 512, LOW = ODD <= 4 ? 4 : 5, RUN = 1 << LOW, GROUPS = 64 / RUN;
constexpr int BUFFERS = EVEN == 1 ? 1 : 2;  // two of the largest would not fit a 99 KB card

// 16 spare bytes after every 128 spread the threads' runs over the banks.
constexpr int place(int node) { return node + node / 64 * 8; }

struct SweepMemory {
  u16 costs[BUFFERS][place(NODES)];
  pair targets[256];
  u32 lowest[THREADS / 32];
};
static_assert(sizeof(SweepMemory) == SHARED_BYTES, "cuda.py must agree");

__device__ inline int first_state(int group) { return (group * THREADS + threadIdx.x) * RUN; }

// One position that adds FRESH bits and is followed by one that adds NEXT.
template <int FRESH, int NEXT>
__device__ void relax(const pair (&values)[GROUPS][RUN], const u16* after, u16* before, int step) {
  SweepMemory& memory = shared_memory<SweepMemory>();
  constexpr int BRANCHES = FRESH < LOW ? 1 << FRESH : RUN, OUTPUTS = RUN / BRANCHES;
  const pair target = memory.targets[step];
  pair best[GROUPS][OUTPUTS];
  UNROLL for (int group = 0; group < GROUPS; group++) {
    pair rest[RUN / 2];
    const int node = (group * THREADS * RUN & 0xffff >> NEXT) + (first_state(0) & 0xffff >> NEXT);
    load_words<RUN / 2>(rest, after + place(node));
    UNROLL for (int j = 0; j < RUN; j++) {
      const pair miss = sub_pair(values[group][j], target), cost = fma_pair(miss, miss, twice(rest[j / 2], j % 2));
      best[group][j / BRANCHES] = j % BRANCHES ? min_pair(best[group][j / BRANCHES], cost) : cost;
    }
    UNROLL for (int m = 1; m < 1 << FRESH >> LOW; m *= 2)
      best[group][0] = min_pair(best[group][0], __shfl_xor_sync(ALL_LANES, best[group][0], m));
  }

  // One step finds the lowest cost and the next takes it off, which keeps good paths where fp16 is fine-grained.
  if (step % RENORMALISE_EVERY == 1) {
    pair lowest = best[0][0];
    UNROLL for (int i = 1; i < GROUPS * OUTPUTS; i++) lowest = min_pair(lowest, best[i / OUTPUTS][i % OUTPUTS]);
    memory.lowest[threadIdx.x / 32] = __reduce_min_sync(ALL_LANES, min(lowest & 0xffff, lowest >> 16));
  } else if (step % RENORMALISE_EVERY == 0) {
    const pair lowest = twice(__reduce_min_sync(ALL_LANES, memory.lowest[lane_id() % (THREADS / 32)]), false);
    UNROLL for (int i = 0; i < GROUPS * OUTPUTS; i++)
      best[i / OUTPUTS][i % OUTPUTS] = sub_pair(best[i / OUTPUTS][i % OUTPUTS], lowest);
  }

  if (BUFFERS == 1) __syncthreads();
  if (first_state(0) % (1 << FRESH) == 0) {
    UNROLL for (int i = 0; i < 2 * GROUPS; i++) {
      const pair(&costs)[OUTPUTS] = best[i % GROUPS];
      constexpr int APART = THREADS * RUN >> FRESH;
      u16* to = before + (APART % 64 ? place(first_state(i) >> FRESH) : place(first_state(0) >> FRESH) + i * place(APART));
      if constexpr (OUTPUTS == 1) {
        *to = i < GROUPS ? costs[0] : costs[0] >> 16;
      } else {
        pair words[OUTPUTS / 2];
        UNROLL for (int j = 0; j < OUTPUTS / 2; j++)
          words[j] = __byte_perm(costs[2 * j], costs[2 * j + 1], i < GROUPS ? 0x5410 : 0x7632);
        store_words<OUTPUTS / 2>(to, words);
      }
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) sweep(const Search search) {
  SweepMemory& memory = shared_memory<SweepMemory>();
  u16 *even = memory.costs[0], *odd = memory.costs[BUFFERS - 1];
  pair values[GROUPS][RUN];
  UNROLL for (int i = 0; i < GROUPS * RUN; i++) {
    const u32 state = first_state(i / RUN) + i % RUN;
    values[i / RUN][i % RUN] = mul_pair(decode_pair(state, state + 0x8000), to_pair(SCALE, SCALE));
  }
  if (threadIdx.x < 256) memory.targets[threadIdx.x] = twice(to_pair(search.target(threadIdx.x), 0.f), false);
  const int seam = search.states ? search.seams[blockIdx.x] : -1, walked = 256 - search.first;
  for (int node = threadIdx.x; node < NODES; node += THREADS) even[place(node)] = seam < 0 || node == seam ? 0 : UNREACHABLE;
  __syncthreads();

  u16* const history = search.costs(0) + threadIdx.x * 8;
  auto record = [&](const u16* costs, int step) {
    if (step % HOP || step > walked) return;
    UNROLL for (int node = 0; node < NODES; node += THREADS * 8)
      if (NODES >= THREADS * 8 || threadIdx.x * 8 < NODES)
        *(uint4*)(history + step / HOP * NODES + node) = *(const uint4*)(costs + place(threadIdx.x * 8) + place(node));
  };
#pragma unroll 1
  for (int step = search.steps / 2 * 2; step; step -= 2) {
    record(even, step);
    relax<ODD, EVEN>(values, even, odd, step - 1);
    record(odd, step - 1);
    relax<EVEN, ODD>(values, odd, even, step - 2);
  }
  record(even, 0);
}

constexpr int HOP_BITS = ring_bits(HOP), PATHS = 1 << HOP_BITS;

struct WalkMemory {
  float targets[256];
  u32 lowest[2][8];
};

// The least key of the block. Successive calls take turns, so that one barrier is enough.
__device__ u32 least(u32 key, int turn) {
  u32* lowest = shared_memory<WalkMemory>().lowest[turn % 2];
  lowest[threadIdx.x / 32] = __reduce_min_sync(ALL_LANES, key);
  __syncthreads();
  return __reduce_min_sync(ALL_LANES, lowest[lane_id() % (PATHS / 32)]);
}

// One thread for each continuation of a hop.
extern "C" __global__ void __launch_bounds__(PATHS) walk(const Search search) {
  float* targets = shared_memory<WalkMemory>().targets;
  for (int step = threadIdx.x; step < 256; step += PATHS) targets[step] = search.target(step);
  u32 start = search.states ? search.seams[blockIdx.x] : ~0u;
  if (!search.states)
    for (u32 node = threadIdx.x; node < NODES; node += PATHS) start = min(start, u32(search.costs(0)[node]) << 16 | node);
  start = least(start, 1) & 0xffff;

  u32 node = start;
  const int hops = (256 - search.first) / HOP;
  for (int hop = 0; hop < hops; hop++) {
    const u32 path = node << HOP_BITS | threadIdx.x;
    const u16 rest = search.costs(hop + 1)[path % NODES];
    float cost = 0;
    UNROLL for (int i = 0; i < HOP; i++) {
      const u32 state = path >> (HOP_BITS - ring_bits(i + 1)) & 0xffff;
      const float miss = SCALE * to_float(decode_pair(state, state)) - targets[hop * HOP + i];
      cost += miss * miss;
    }
    u32 key = __float_as_uint(cost + to_float(rest)) / PATHS * PATHS + threadIdx.x;
    // The ring must close even if every cost has overflowed.
    const int bits_left = (hops - 1 - hop) * HOP_BITS;
    if (search.states && bits_left < NODE_BITS && path % (NODES >> bits_left) != start >> bits_left) key = ~0u;
    const u32 chosen = node << HOP_BITS | least(key, hop) % PATHS;
    if (search.states && threadIdx.x < HOP)
      search.states[blockIdx.x * 256ll + hop * HOP + threadIdx.x] = chosen >> (HOP_BITS - ring_bits(threadIdx.x + 1));
    node = chosen % NODES;
  }
  if (!search.states && threadIdx.x == 0) search.seams[blockIdx.x] = node;
}
