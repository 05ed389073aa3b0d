// The grouped product on any card. A block takes one job, and each of its warps decodes two tiles across for all the rows.
// Constants: those of product.cuh; BLOCKS that fit a processor.
#include "trellis/experts/grouped/product.cuh"

static_assert(STRIPS == 2, "no job is narrower");
constexpr int THREADS = 64 * STRIPS;

struct Memory {
  u8 lines[STAGES][MOST_ROWS * LINE_BYTES];
  Weights weights[STAGES];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// Starts the copies of a step, if the job has it.
__device__ inline void fetch(const Product& p, const Job& job, Memory& memory, int step) {
  constexpr int ROW_THREADS = THREADS / 4;
  if (step < int(p.steps)) {
    const int row = threadIdx.x / ROW_THREADS, first = threadIdx.x % ROW_THREADS * 16;
    const u8 *weights = job.weights + i64(4 * step + row) * p.row_bytes() + first, *inputs = job.inputs + step * p.pitch() + threadIdx.x * 16;
    UNROLL for (int at = 0; at < STRIPS * STRIP_BYTES; at += ROW_THREADS * 16)
      if (first + at < STRIPS * STRIP_BYTES) copy_async(memory.weights[step % STAGES][row] + first + at, weights + at);
    UNROLL for (int at = 0; at < MOST_ROWS * LINE_BYTES; at += THREADS * 16)
      if (threadIdx.x * 16 + at < job.rows * LINE_BYTES) copy_async(memory.lines[step % STAGES] + threadIdx.x * 16 + at, inputs + at);
  }
  commit_copies();
}

// Rows past a group's last hold whatever the stage did, and reach no other row.
template <int ROWS> __device__ inline void multiply(const Product& p, const Job& job, Memory& memory, int warp) {
  const int lane = lane_id();
  float sums[2][ROWS / 8][4] = {};
#pragma unroll 1
  for (int step = 0; step < int(p.steps); step++) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(p, job, memory, step + STAGES - 1);
    const u32* tiles = (const u32*)memory.weights[step % STAGES][lane % 4] + 2 * warp * TILE_WORDS;
    const Run<32> runs[2] = {{tiles, u32(lane / 4)}, {tiles + TILE_WORDS, u32(lane / 4)}};
    UNROLL for (int half = 0; half < 2; half++) {
      pair a[2][2][4];
      UNROLL for (int i = 0; i < 4; i++) runs[i % 2].decode(a[i / 2][i % 2], 16 * half + i / 2 * 8);
      const u8* line = memory.lines[step % STAGES] + in_strip(lane % 8, half * 64 + lane / 8 * 16);
      UNROLL for (int row = 0; row < ROWS; row += 8) {
        pair b[4];
        load_matrices(b, line + row * LINE_BYTES);
        UNROLL for (int i = 0; i < 4; i++) mma(sums[i % 2][row / 8], a[i / 2][i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; row += 8)
    UNROLL for (int tile = 0; tile < 2; tile++)
      if (row < job.rows) store_sums(job.sums + warp / 2 * p.pitch(), row, warp % 2 * 2 + tile, sums[tile][row / 8]);
}

// Grid (the most jobs that any choice of experts makes).
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) grouped(const __grid_constant__ Product p) {
  Memory& memory = shared_memory<Memory>();
  await_previous_kernel();
  if (blockIdx.x >= p.jobs()) return;
  const Job job(p, blockIdx.x);
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(p, job, memory, step);
  with_size(job.rows, [&](auto size) { multiply<decltype(size)::VALUE>(p, job, memory, warp_id()); });
}
