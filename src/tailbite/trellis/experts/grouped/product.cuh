// What the two grouped products share. A *job* makes up to STRIPS strips of one group's sums, in steps of 64 inputs.
// Constants: those of format.cuh; MOST_ROWS and GRAIN, as in sort.cu; STRIPS; STAGES, the steps in shared memory; SHARED_BYTES.
#pragma once
#include "trellis/experts/grouped/layout.cuh"
#include "trellis/format/format.cuh"

constexpr int STRIP_BYTES = 4 * TILE_BYTES;  // in one row of tiles

using Weights = u8[4][staged_bytes(STRIPS * STRIP_BYTES)];  // a step's four rows of tiles

struct Product {
  const u8* trellis[2];  // [experts, 4 * steps, strips, STRIP_BYTES]
  const u8* inputs;      // [matrices, steps, places, LINE_BYTES]
  u8* sums;              // [matrices, strips, places, LINE_BYTES]
  const Group* groups;
  const int* group_count;
  int* jobs_taken;
  i64 matrices, steps, strips, places;

  __device__ u32 row_bytes() const { return u32(strips) * STRIP_BYTES; }
  __device__ i64 pitch() const { return places * LINE_BYTES; }
  __device__ u32 jobs_across() const { return (u32(strips) + STRIPS - 1) / STRIPS; }
  __device__ u32 jobs() const { return __ldcg(group_count) * u32(matrices) * jobs_across(); }
};

// Neighbouring jobs have the same inputs, which thus come from memory only once.
struct Job {
  const u8 *weights, *inputs;
  u8* sums;
  int rows, strips;

  __device__ Job(const Product& p, u32 index) {
    const u32 across = p.jobs_across(), each = u32(p.matrices) * across, matrix = index % each >= across;
    const int strip = (index % each - matrix * across) * STRIPS;
    const uint4 fields = __ldcg((const uint4*)(p.groups + index / each));
    const Group group{int(fields.x), int(fields.y), int(fields.z)};
    weights = p.trellis[matrix] + group.expert * p.steps * 4 * p.row_bytes() + strip * STRIP_BYTES;
    inputs = p.inputs + matrix * p.steps * p.pitch() + group.first * LINE_BYTES;
    sums = p.sums + (matrix * p.strips + strip) * p.pitch() + group.first * LINE_BYTES;
    rows = group.rows, strips = min(STRIPS, int(p.strips) - strip);
  }
};

// Stores a warp's sums for 8 places from `first` on, in tile `tile` of a strip's four.
__device__ inline void store_sums(u8* strip, int first, int tile, const float* sums) {
  UNROLL for (int i = 0; i < 2; i++)
    *(pair*)(strip + first * LINE_BYTES + in_strip(lane_id() % 4 * 2 + i, tile * 32 + lane_id() / 4 * 4)) = to_pair(sums[i], sums[i + 2]);
}

template <int N> struct Count { static constexpr int VALUE = N; };

// Calls `run` with the least multiple of GRAIN that holds `rows`.
template <int ROWS = GRAIN, typename Run> __device__ inline void with_size(int rows, Run run) {
  if (ROWS == MOST_ROWS || rows <= ROWS) run(Count<ROWS>());
  else if constexpr (ROWS < MOST_ROWS) with_size<ROWS + GRAIN>(rows, run);
}
