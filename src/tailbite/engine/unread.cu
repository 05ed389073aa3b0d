// Gives a step the tokens that the host has not read; unread.py explains it. A warp for each single, a lane for each row.
#include "runtime/warp.cuh"

struct Arguments {
  const volatile i64* described;  // on the host
  i64* buffer;
  i64 carried, count;  // how many of those the one block copies first, or 0; the singles that may move
  int *ids, *positions, *horizons, *ring_slots, *slots, *lengths;  // see step.py
  const int *seats, *sources, *tables, *page_sizes;
  i64 rows, singles, width, depth, table_count, ring_first, ring_rows;
  const int *tokens, *faults, *drafts;  // see sampler.py
  i64 draws, draft_stride;
  const int* guesses;  // or null
  i64 guess_stride;
};

extern "C" __global__ void __launch_bounds__(1024) take_unread(const Arguments p) {
  const int single = (blockIdx.x * 1024 + threadIdx.x) / 32, lane = lane_id(), row = single * p.depth + lane;
  const i64 own = threadIdx.x < p.carried ? p.described[threadIdx.x] : 0;
  await_previous_kernel();
  if (threadIdx.x < p.carried) p.buffer[threadIdx.x] = own;
  __syncthreads();
  if (single >= p.count) return;
  const int source = p.sources[single], length = p.lengths[single], draw = source + lane;
  const bool is_drawn = source >= 0 && draw < p.draws, has_next = is_drawn && draw + 1 < p.draws;
  const int token = is_drawn ? p.tokens[draw] : 0;
  const bool next_stands = has_next && (token == p.drafts[(draw + 1) * p.draft_stride]) & !(p.faults[draw] | p.faults[draw + 1]);
  const int stood = __ffs(~__ballot_sync(ALL_LANES, next_stands)) - 1, last = __shfl_sync(ALL_LANES, token, stood);
  if (lane >= p.depth) return;
  if (!lane && source >= 0) p.ids[row] = last;
  if (lane && p.guesses) p.ids[row] = p.guesses[single * p.guess_stride + stood + lane - 1];
  if (!stood) return;
  const int position = length - p.depth + lane + stood, first = p.ring_first, ring_rows = p.ring_rows;
  p.positions[row] += stood, p.horizons[row] += stood;
  if (!lane) p.lengths[single] = length + stood;
  if (ring_rows) p.ring_slots[row] = p.seats[single] * ring_rows + first + (position - first) % (ring_rows - first);
  for (int table = 0; table < p.table_count; table++) {
    const int size = p.page_sizes[table];
    p.slots[table * p.rows + row] = p.tables[(table * p.singles + single) * p.width + position / size] * size + position % size;
  }
}
