// Brings the experts that some rows have chosen from the host's memory into slots on the card. Several banks share a pool
// of slots. A bank's experts are its members, and the pool numbers all its banks' members in one run.
// Constants: MOST_SLOTS, which is also the most members of a bank; PARTS, the most tensors of an expert; COPIERS.
#include "runtime/warp.cuh"

static_assert(MOST_SLOTS == 1024, "a key has 10 bits for its slot");
constexpr u32 KEPT = ~0u;

struct Move {
  int member, slot;
};

struct Choosing {
  const void* ids;     // [pairs]: int32, or int64 if `wide`
  const int* numbers;  // [known]: the member that each id names, or -1
  const int* owners;   // [slots]: the pool's expert that each holds, or -1
  float* uses;         // [the pool's experts]: a moving average of the share of rows that chose each
  int* places;         // [known]: each id's slot once the moves are made; -1 if it has none
  Move* moves;         // [1 + members]: the first has their count as its `member`
  i64 wide, pairs, known, first, members, slots;
  double fade, gain;  // uses = fade * uses + gain * rows
};

struct ChoiceMemory {
  int rows[MOST_SLOTS], slot_of[MOST_SLOTS], absent[MOST_SLOTS];
  u32 keys[MOST_SLOTS];
  int absent_count, taken;
  u32 bound;
};

// By one warp: a bound that just `count` of the keys are below. So many of them are distinct and not KEPT.
__device__ u32 bound_of_least(const u32* keys, int count) {
  u32 own[MOST_SLOTS / 32], bound = 0;
  UNROLL for (int i = 0; i < MOST_SLOTS / 32; i++) own[i] = keys[32 * i + lane_id()];
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    int below = 0;
    UNROLL for (int i = 0; i < MOST_SLOTS / 32; i++) below += own[i] < (bound | bit);
    below = __reduce_add_sync(ALL_LANES, below);
    if (below <= count) bound |= bit;
    if (below == count) break;
  }
  return bound;
}

// One block, whose threads each stand for a slot and for a member. The absent experts get the slots of the least used ones
// that these rows do not need. It changes no slot's owner, so nothing is amiss if `fetch` never follows.
extern "C" __global__ void __launch_bounds__(MOST_SLOTS) choose(const __grid_constant__ Choosing c) {
  ChoiceMemory& memory = shared_memory<ChoiceMemory>();
  const int slot = threadIdx.x, member = threadIdx.x;
  memory.rows[member] = 0, memory.slot_of[member] = -1;
  if (threadIdx.x == 0) memory.absent_count = memory.taken = 0;
  const int owner = slot < c.slots ? c.owners[slot] : -1, held = owner - int(c.first);
  const float owner_uses = owner < 0 ? 0.f : c.uses[owner], uses = member < c.members ? c.uses[c.first + member] : 0.f;
  const int named = threadIdx.x < c.known ? c.numbers[threadIdx.x] : -1;
  const bool holds_member = held >= 0 && held < c.members;
  __syncthreads();
  if (holds_member) memory.slot_of[held] = slot;
  for (i64 at = threadIdx.x; at < c.pairs; at += MOST_SLOTS) {
    const i64 id = c.wide ? ((const i64*)c.ids)[at] : ((const int*)c.ids)[at];
    if (const int number = id < 0 || id >= c.known ? -1 : c.numbers[id]; number >= 0) atomicAdd(memory.rows + number, 1);
  }
  __syncthreads();

  const int rows = memory.rows[member];
  if (member < c.members) c.uses[c.first + member] = float(c.fade) * uses + float(c.gain) * rows;
  if (rows && memory.slot_of[member] < 0) memory.absent[atomicAdd(&memory.absent_count, 1)] = member;
  const bool kept = slot >= c.slots || (holds_member && memory.rows[held]);
  const u32 key = memory.keys[slot] = kept ? KEPT : __float_as_uint(owner_uses) >> 9 << 10 | slot;
  __syncthreads();

  const int count = memory.absent_count;
  if (threadIdx.x == 0) c.moves[0].member = count;
  if (count) {
    if (threadIdx.x < 32) {
      const u32 bound = bound_of_least(memory.keys, count);
      if (threadIdx.x == 0) memory.bound = bound;
    }
    __syncthreads();
    if (key < memory.bound) {
      const int at = atomicAdd(&memory.taken, 1), comer = memory.absent[at];
      if (holds_member) memory.slot_of[held] = -1;
      memory.slot_of[comer] = slot, c.moves[1 + at] = {comer, slot};
    }
    __syncthreads();
  }
  if (threadIdx.x < c.known) c.places[threadIdx.x] = named < 0 ? -1 : memory.slot_of[named];
}

// One tensor of all experts. Sizes count 16 bytes as one, and the parts of an expert are thought to lie end to end.
struct Part {
  const uint4* host;  // [members, size]
  uint4* card;        // [slots, size]
  i64 size;
};

struct Fetching {
  Part parts[PARTS];
  const Move* moves;
  int* owners;
  i64* fetched;  // counts the experts
  i64 first;
};

// Any number of blocks, which go through the moves' bytes together. It admits no kernel early: those that follow take
// the slots for weights, which never change.
extern "C" __global__ void __launch_bounds__(COPIERS) fetch(const __grid_constant__ Fetching f) {
  const int count = f.moves[0].member, start = blockIdx.x * COPIERS + threadIdx.x;
  for (int i = start; i < count; i += gridDim.x * COPIERS) f.owners[f.moves[1 + i].slot] = f.first + f.moves[1 + i].member;
  if (start == 0 && count) *f.fetched += count;
  i64 at = start;
  for (int i = 0; i < count; i++) {
    const Move move = f.moves[1 + i];
    for (const Part& part : f.parts) {
      const uint4* from = part.host + move.member * part.size;
      uint4* to = part.card + move.slot * part.size;
      for (; at < part.size; at += gridDim.x * COPIERS) to[at] = __ldcg(from + at);
      at -= part.size;
    }
  }
}
