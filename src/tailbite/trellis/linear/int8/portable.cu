// The int8 product on any card. A warp takes two tiles of columns for half of the rows, while the next step arrives.
// Constants: those of product.cuh; SHARED_BYTES.
#include "trellis/linear/int8/product.cuh"

struct Stage { Inputs inputs; Weights weights; };
union Memory { Stage stages[2]; Sums sums; };
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// A warp's first tile of columns, and its first row.
struct Corner { int tile, row; };

__device__ void fetch(Stage& stage, const Inputs* inputs, const Panel& panel, int step) {
  const int row = threadIdx.x / 32, first = lane_id() * 16;
  UNROLL for (int at = 0; at < sizeof(Inputs); at += WARPS * 32 * 16)
    copy_async(stage.inputs.bytes + at + threadIdx.x * 16, inputs->bytes + at + threadIdx.x * 16);
  UNROLL for (int at = 0; at < PANEL_BYTES; at += 32 * 16)
    if (first + at < PANEL_BYTES) copy_async(stage.weights[row] + first + at, panel.row(step, row) + first + at);
  commit_copies();
}

// A step of bytes, or one half of a wide step.
template <bool WIDE, typename Sum> __device__ void multiply(Sum (&sums)[2][ROWS / 4], Stage& stage, Corner corner, int half) {
  const int lane = lane_id();
  UNROLL for (int i = 0; i < 2; i++) {
    const Half tiles[2] = {{stage.weights, WIDE ? half : i, corner.tile}, {stage.weights, WIDE ? half : i, corner.tile + 1}};
    UNROLL for (int j = 0; j < 2; j++) {
      u32 a[2][4];
      UNROLL for (int tile = 0; tile < 2; tile++) WIDE ? tiles[tile].decode(a[tile], 16 * i + 8 * j) : tiles[tile].to_bytes(a[tile], j);
      const u8* rows = stage.inputs.at(corner.row + lane / 16 * 8 + lane % 8, (WIDE ? 64 * i + 32 * j : 64 * j + 32 * i) + lane / 8 % 2 * 16);
      UNROLL for (int row = 0; row < ROWS / 2; row += 16) {
        u32 b[4];
        load_matrices(b, rows + 128 * row);
        UNROLL for (int m = 0; m < 4; m++) {
          auto& c = *(Sum(*)[4])(sums[m % 2] + row / 2 + m / 2 * 4);
          if constexpr (WIDE) mma(c, a[m % 2], b[m / 2 * 2], b[m / 2 * 2 + 1]);
          else mma_signed(c, a[m % 2], b[m / 2 * 2], b[m / 2 * 2 + 1]);
        }
      }
    }
  }
}

// All the block's wide steps of a patch, or all its others. The sums are [tile][column][row].
template <bool WIDE, typename Sum>
__device__ void multiply(Sum (&sums)[2][ROWS / 4], const Job& job, const Walk& walk, Memory& memory, Corner corner) {
  const Patch patch(job, walk.number);
  const Panel panel(job, patch);
  Steps steps(job, patch, walk, WIDE);
  const int items = steps.count << WIDE;
#pragma unroll 1
  for (int next = 0, step; next <= items; next++) {
    await_copies<0>();
    __syncthreads();
    if (next < items) {
      if (!(next & WIDE)) step = steps.next();
      fetch(memory.stages[next & 1], patch.inputs(job, step) + WIDE + (next & WIDE), panel, step);
    }
    if (next) multiply<WIDE>(sums, memory.stages[~next & 1], corner, ~next & 1);
  }
}

// Rows past the last hold whatever the scratch did, and reach no other row.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) product(const __grid_constant__ Job job) {
  Memory& memory = shared_memory<Memory>();
  const int warp = warp_id();
  const Corner corner{warp % 4 * 2, warp / 4 * (ROWS / 2)};
  await_previous_kernel();
  admit_next_kernel();
  if (warp == 0) wipe_votes(job);
#pragma unroll 1
  for (Walk walk(job); walk.any(); walk.next(job)) {
    int whole_sums[2][ROWS / 4] = {};
    float sums[2][ROWS / 4];
    multiply<false>(whole_sums, job, walk, memory, corner);
    UNROLL for (int i = 0; i < 2; i++) narrow(sums[i], whole_sums[i], job);
    multiply<true>(sums, job, walk, memory, corner);
    __syncthreads();
    Sums& to = walk.whole(job) ? memory.sums : Sums::of_run(job, blockIdx.x, walk.number);
    UNROLL for (int i = 0; i < 2; i++) to.put(sums[i], corner.tile + i, corner.row);
    if (walk.whole(job)) write_patch(job, Patch(job, walk.number), memory.sums, warp, [] { __syncthreads(); });
  }
}
