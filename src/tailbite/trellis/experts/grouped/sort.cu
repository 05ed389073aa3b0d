// Gives each pair its place, and cuts each expert's places into groups of about equal size.
// Constants: THREADS, at least one for each expert; MOST_ROWS of a group; GRAIN, which divides all groups but an expert's last.
#include "trellis/experts/grouped/layout.cuh"
#include "trellis/experts/pairs.cuh"

constexpr int SIZES = MOST_ROWS / GRAIN;
static_assert(SIZES <= 32 && MOST_ROWS % GRAIN == 0);

struct Sorting {
  Pairs pairs;
  int* place_of;       // [pairs], or -1
  int* row_at;         // [places]: the pair's row, or 0 where an expert has a place to spare
  int* expert_at;      // [places / 8], or -1 past the last expert's
  Group* groups;       // the largest first, so that the blocks of a product end together
  int* counters;       // [4]: the number of groups, and a zero for each product to count its jobs from
  i64 places;
};

struct SortMemory {
  int earlier[THREADS], later[THREADS];  // each expert's pairs, before this block's and from them on
  int warp_places[32], of_size[32];
};

// One block, with a thread for each expert.
__device__ void list_groups(const Sorting& s, SortMemory& memory, int first, int rows) {
  const int groups = (rows + MOST_ROWS - 1) / MOST_ROWS, grains = (rows + GRAIN - 1) / GRAIN;
  auto each_group = [&](auto take) {
    for (int i = 0; i < groups; i++) {
      const int start = grains * i / groups, end = grains * (i + 1) / groups;
      take(memory.of_size + SIZES - (end - start), Group{int(threadIdx.x), first + start * GRAIN, min(end * GRAIN, rows) - start * GRAIN});
    }
  };
  each_group([](int* count, Group) { atomicAdd(count, 1); });
  __syncthreads();
  if (threadIdx.x < 32) {
    const int count = memory.of_size[threadIdx.x], end = sum_up_to_lane(count);
    memory.of_size[threadIdx.x] = end - count;
    if (threadIdx.x >= 28) s.counters[31 - threadIdx.x] = threadIdx.x == 31 ? end : 0;
  }
  __syncthreads();
  each_group([&](int* next, Group group) { s.groups[atomicAdd(next, 1)] = group; });
}

// Grid (pairs / THREADS). Every block counts all pairs, and places its own. Their order within an expert is left to
// chance: no row of a product depends on its neighbours.
extern "C" __global__ void __launch_bounds__(THREADS, 1) sort_pairs(const __grid_constant__ Sorting s) {
  constexpr int AT_ONCE = 16;
  SortMemory& memory = shared_memory<SortMemory>();
  const int expert = threadIdx.x, mine = blockIdx.x * THREADS + threadIdx.x;
  memory.earlier[expert] = memory.later[expert] = 0;
  if (expert < 32) memory.warp_places[expert] = memory.of_size[expert] = 0;
  __syncthreads();
  await_previous_kernel(), admit_next_kernel();
  const int number = s.pairs.number(mine);
  for (int start = 0; start < gridDim.x; start += AT_ONCE) {
    int numbers[AT_ONCE];
    s.pairs.look_up(numbers, start * THREADS + threadIdx.x, THREADS);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (numbers[i] >= 0) atomicAdd((start + i < blockIdx.x ? memory.earlier : memory.later) + numbers[i], 1);
  }
  __syncthreads();

  const int count = memory.earlier[expert] + memory.later[expert], rows = (count + 7) / 8 * 8;
  int first = sum_up_to_lane(rows) - rows;
  if (lane_id() == 31) memory.warp_places[expert / 32] = first + rows;
  __syncthreads();
  first += __reduce_add_sync(ALL_LANES, lane_id() < expert / 32 ? memory.warp_places[lane_id()] : 0);
  const int taken = __reduce_add_sync(ALL_LANES, memory.warp_places[lane_id()]);
  memory.earlier[expert] += first;  // from here on, the expert's next place
  __syncthreads();

  const int place = number < 0 ? -1 : atomicAdd(memory.earlier + number, 1);
  if (mine < s.pairs.count) s.place_of[mine] = place;
  if (place >= 0) s.row_at[place] = mine / int(s.pairs.top_k);
  if (place >= 0 && place % 8 == 0) s.expert_at[place / 8] = number;
  for (int at = taken / 8 + mine; at < s.places / 8; at += gridDim.x * THREADS) s.expert_at[at] = -1;
  if (blockIdx.x == gridDim.x - 1)
    for (int at = count; at < rows; at++) s.row_at[first + at] = 0;
  if (blockIdx.x == 0) list_groups(s, memory, first, rows);
}
