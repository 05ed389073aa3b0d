// Which work a block takes. Every block sorts the pairs for itself, and all come to the same result.
//
// A *group* is up to ROWS pairs of one expert, and a *job* is one panel of 128 outputs of one of a group's matrices.
// Constants: those of stack.cuh; HIDDEN and INNER, the true sizes; HALF_BITS and DOWN_HALF_BITS; EXTRA, if not 0, the
// number of one more expert, which lies apart from the stacks; EACH, the experts for each lane; BLOCKS; THREADS;
// MOST_PAIRS; MOST_JOBS of a block.
#pragma once
#include "trellis/experts/pairs.cuh"
#include "trellis/experts/stack.cuh"

constexpr int ROWS = 4, DOWN = FIRSTS;  // the number of an expert's last matrix

template <int INPUTS_, int OUTPUTS, int MATRICES, int HALVES_> struct Product {
  static constexpr int INPUTS = INPUTS_, RUNS = over(INPUTS, 128), PANELS = over(OUTPUTS, 128), HALVES = HALVES_;
  static constexpr int JOBS = MATRICES * PANELS;             // of a group
  static constexpr int STEPS = 2 * RUNS, COST = STEPS + 1;  // of a job, in steps of 64 inputs
  static constexpr u32 STEP_BYTES = PANELS * 512 * HALVES;  // of the whole matrix
};

struct Up : Product<HIDDEN, INNER, FIRSTS, HALF_BITS> { static constexpr bool IS_DOWN = false; };  // and gate
struct Down : Product<INNER, HIDDEN, 1, DOWN_HALF_BITS> { static constexpr bool IS_DOWN = true; };

struct Choices {
  Stack stacks[EXTRA ? 2 : 1][FIRSTS + 1];
  Pairs pairs;
  int* chosen;  // [pairs]: the number of each one's expert, or -1

  __device__ const Stack& stack(int expert, int matrix) const { return stacks[EXTRA && expert == EXTRA][matrix]; }
  __device__ static int place(int expert) { return EXTRA && expert == EXTRA ? 0 : expert; }
};

// A block takes one stretch of each of four lists: early and late up jobs, then the down jobs of the groups that the early
// ones complete, and the other down jobs. So what a down job needs from other blocks was made some jobs before.
struct Deal {
  u32 firsts[4], counts[4];

  __device__ Deal(u32 groups) {
    const u32 ups = groups * Up::JOBS, each = ups / BLOCKS;
    const u32 early_ups = (each > 4 ? each - 2 : each > 1 ? each - 1 : each) * BLOCKS, early_downs = early_ups / Up::JOBS * Down::JOBS;
    const u32 starts[4] = {0, early_ups, 0, early_downs}, ends[4] = {early_ups, ups, early_downs, groups * Down::JOBS};
    // Stretches have whole jobs. What that rounding has cost the blocks before this one, and before the next, is made up
    // for in the next list that is long enough.
    u32 owed[2] = {}, most_owed = 0;
    UNROLL for (int list = 0; list < 4; list++) {
      const u32 cost = list < 2 ? Up::COST : Down::COST, work = (ends[list] - starts[list]) * cost;
      const bool repays = work >= most_owed * BLOCKS;
      u32 bounds[2];
      UNROLL for (int i = 0; i < 2; i++) {
        const u32 due = (blockIdx.x + i) * work + (repays ? owed[i] : 0);
        bounds[i] = due / (cost * BLOCKS), owed[i] = (repays ? 0 : owed[i]) + due % (cost * BLOCKS);
      }
      if (list) most_owed = (repays ? 0 : most_owed) + cost;
      firsts[list] = starts[list] + bounds[0], counts[list] = bounds[1] - bounds[0];
    }
  }
};

struct Group {
  u16 expert, earlier;  // the expert's pairs that other groups have before this one's
};

// Jobs in a row that have the same inputs are a *series*.
struct alignas(8) Job {
  Group group;
  u16 panel;
  u8 matrix;
  u8 left;  // of its series, from this one on; 0 after the block's last job
};

// A job's weights. After the block's last job comes one whose steps have no bytes and never end.
struct alignas(16) Source {
  const u8* end;
  u32 step_bytes;
  int steps;
};

struct Schedule {
  Source sources[MOST_JOBS + 1];
  Job jobs[MOST_JOBS + 1];
  Group groups[MOST_PAIRS];
  short experts[MOST_PAIRS];  // of each pair
  int counts[32 * EACH], group_count;

  // The whole block calls it. It waits for the kernel before.
  __device__ void make(const Choices& c) {
    for (int at = threadIdx.x; at < 32 * EACH; at += THREADS) counts[at] = 0;
    __syncthreads();
    await_previous_kernel();
    int numbers[over(MOST_PAIRS, THREADS)];
    c.pairs.look_up(numbers, threadIdx.x, THREADS);
    UNROLL for (int i = 0; i < over(MOST_PAIRS, THREADS); i++) {
      const int pair = i * THREADS + threadIdx.x;
      if (pair < MOST_PAIRS) experts[pair] = numbers[i];
      if (numbers[i] >= 0) atomicAdd(counts + numbers[i], 1);
      if (blockIdx.x == 0 && pair < c.pairs.count) c.chosen[pair] = numbers[i];
    }
    __syncthreads();
    if (threadIdx.x < 32) list_groups();
    __syncthreads();
    if (threadIdx.x <= MOST_JOBS) write_job(c, threadIdx.x);
    __syncthreads();
  }

  // The pair in one of a group's rows, or -1. For a whole warp.
  __device__ int pair_at(const Choices& c, Group group, int row) const {
    int found = -1, before = group.earlier + row;
#pragma unroll 1
    for (int first = 0; first < int(c.pairs.count); first += 128) {
      UNROLL for (int i = 0; i < 4; i++) {
        const bool matches = experts[first + 32 * i + lane_id()] == group.expert;
        const u32 lanes = __ballot_sync(ALL_LANES, matches);
        if (matches && __popc(lanes & (1u << lane_id()) - 1) == before) found = first + 32 * i + lane_id();
        before -= __popc(lanes);
      }
    }
    return __reduce_max_sync(ALL_LANES, found);
  }

  __device__ void list_groups() {
    const int lane = lane_id();
    int own[EACH], total = 0;
    UNROLL for (int i = 0; i < EACH; i++) own[i] = counts[32 * i + lane], total += u32(own[i] + ROWS - 1) / ROWS;
    const int end = sum_up_to_lane(total);
    Group* next = groups + end - total;
    UNROLL for (int i = 0; i < EACH; i++)
#pragma unroll 1
      for (int earlier = 0; earlier < own[i]; earlier += ROWS) *next++ = {u16(32 * i + lane), u16(earlier)};
    if (lane == 31) group_count = end;
  }

  __device__ void write_job(const Choices& c, u32 at) {
    const Deal deal(group_count);
    u32 list = 0, rank = at, first = deal.firsts[0], count = deal.counts[0];
    UNROLL for (int next = 1; next <= 4; next++)
      if (list == next - 1 && rank >= count) rank -= count, first = deal.firsts[next % 4], count = deal.counts[next % 4], list++;
    if (list == 4) jobs[at] = {{}, 0, DOWN, 0}, sources[at] = {nullptr, 0, 1 << 30};
    else if (list < 2) write_job<Up>(c, at, first, count, rank);
    else write_job<Down>(c, at, first, count, rank);
  }

  // A short series at the head of a stretch goes last, since it would leave too little time to make the next inputs.
  template <typename P> __device__ void write_job(const Choices& c, u32 at, u32 first, u32 count, u32 rank) {
    const u32 head = P::PANELS - first % P::PANELS, turned = rank + (2 * head < min(count, u32(P::PANELS)) ? head : 0);
    const u32 index = first + min(turned, turned - count), left = first + count - index;
    const Group group = groups[index / P::JOBS];
    const u32 matrix = P::IS_DOWN ? DOWN : index / P::PANELS % FIRSTS, panel = index % P::PANELS;
    const u8* trellis = c.stack(group.expert, matrix).trellis;
    jobs[at] = {group, u16(panel), u8(matrix), u8(min(left, P::PANELS - panel))};
    sources[at] = {trellis + (c.place(group.expert) + 1ll) * (P::STEPS * P::STEP_BYTES) + panel * 128 * P::HALVES, P::STEP_BYTES, P::STEPS};
  }
};
