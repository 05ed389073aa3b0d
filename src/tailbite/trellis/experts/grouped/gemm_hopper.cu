// The grouped product on sm_90. A block stays on its processor and draws jobs from a counter. One warp fetches weights and
// inputs. Each warpgroup decodes a strip into registers, while the tensor cores multiply what it decoded before.
// Constants: those of product.cuh, with STRIPS 2 or 4.
#include "runtime/pipeline.cuh"
#include "trellis/experts/grouped/product.cuh"

constexpr int WARPS = 4 * STRIPS;

// What the warpgroups are told with a job's first step. No rows: the work has ended.
struct Ticket {
  u8* sums;
  int rows, strips;
};

struct Memory {
  Tile<MOST_ROWS, LINE_BYTES> lines[STAGES];
  Weights weights[STAGES];
  Ticket tickets[STAGES];
  Ring<STAGES> ring;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// One thread's work.
__device__ void fetch(const Product& p, Memory& memory) {
  const u32 jobs = p.jobs(), row_bytes = p.row_bytes();
  u32 n = 0;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < jobs; index = gridDim.x + atomicAdd(p.jobs_taken, 1)) {
    Job job(p, index);
    const int line_bytes = job.rows * LINE_BYTES, weight_bytes = job.strips * STRIP_BYTES;
#pragma unroll 1
    for (int step = 0; step < int(p.steps); step++, n++, job.inputs += p.pitch()) {
      Mbarrier& filled = memory.ring.claim(n);
      if (!step) memory.tickets[n % STAGES] = {job.sums, job.rows, job.strips};
      filled.arrive_expecting(line_bytes + 4 * weight_bytes);
      copy_bulk(&memory.lines[n % STAGES], job.inputs, line_bytes, filled);
      UNROLL for (int i = 0; i < 4; i++, job.weights += row_bytes) copy_bulk(memory.weights[n % STAGES][i], job.weights, weight_bytes, filled);
    }
  }
  Mbarrier& filled = memory.ring.claim(n);
  memory.tickets[n % STAGES].rows = 0;
  filled.arrive();
}

// A product of any multiple of 16 rows, from those that have an instruction. None of them is left very narrow.
constexpr int widest(int rows) {
  constexpr int SIZES[] = {256, 192, 160, 128, 96, 80, 64, 32};
  for (int size : SIZES)
    if (rows == size || rows - size >= (rows > 128 ? 64 : 16)) return size;
  return 16;
}

template <int ROWS> __device__ inline void add_product(float* sums, const pair (&a)[4], u64 lines, bool add) {
  constexpr int SIZE = widest(ROWS);
  warpgroup_mma<FP16>(*(float(*)[SIZE / 2])sums, a, lines, add);
  if constexpr (SIZE < ROWS) add_product<ROWS - SIZE>(sums + SIZE / 2, a, advanced(lines, SIZE * LINE_BYTES), add);
}

// A warp's part of steps n .. end - 1. The sums are [column][row]. Half a step starts ahead of the loop: otherwise ptxas
// holds the operands' registers of every size of group at once, runs out of them, and makes each product wait for the last.
template <int ROWS> __device__ inline void multiply(float (&sums)[ROWS / 2], Memory& memory, int warp, u32 n, u32 end) {
  auto next_run = [&] {
    memory.ring.await(n);
    return Run<32>((const u32*)memory.weights[n % STAGES][lane_id() % 4] + warp * TILE_WORDS, lane_id() / 4);
  };
  Run<32> run = next_run();
  auto start = [&](int half, bool add) {
    pair a[2][4];
    UNROLL for (int j = 0; j < 2; j++) run.decode(a[j], 16 * half + 8 * j);
    pin(a);
    begin_products();
    UNROLL for (int j = 0; j < 2; j++) add_product<ROWS>(sums, a[j], memory.lines->along(2 * half + j, n % STAGES), add || j);
    commit_products();
    await_products<1>();
  };
  start(0, false);
#pragma unroll 1
  while (true) {
    start(1, true);
    if (++n == end) break;
    run = next_run();
    start(0, true);
    memory.ring.release(n - 1);
  }
  await_products<0>();
  pin(sums);
  memory.ring.release(n - 1);
}

// Rows and strips past a job's last hold whatever the stage did, and reach no other.
__device__ inline void compute(const Product& p, Memory& memory, int warp) {
#pragma unroll 1
  for (u32 n = 0;; n += u32(p.steps)) {
    memory.ring.await(n);
    const Ticket ticket = memory.tickets[n % STAGES];
    const int rows = __shfl_sync(ALL_LANES, ticket.rows, 0), strip = warp / 4;
    if (!rows) return;
    with_size(rows, [&](auto size) {
      constexpr int ROWS = decltype(size)::VALUE;
      float sums[ROWS / 2] = {};
      multiply<ROWS>(sums, memory, warp, n, n + u32(p.steps));
      if (strip >= ticket.strips) return;
      UNROLL for (int row = 0; row < ROWS; row += 8)
        if (row <= ROWS - GRAIN || row < rows) store_sums(ticket.sums + strip * p.pitch(), row, warp % 4, sums + row / 2);
    });
  }
}

// Grid (processors).
extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, 1) grouped_hopper(const __grid_constant__ Product p) {
  Memory& memory = tile_memory<Memory>();
  const int warp = warp_id();
  if (threadIdx.x == 0) memory.ring.init(1, WARPS), fence_async_proxy();
  __syncthreads();
  await_previous_kernel(), admit_next_kernel();
  if (warp >= WARPS) {
    shrink_registers<STRIPS == 2 ? 40 : 32>();
    if (warp == WARPS && elected()) fetch(p, memory);
  } else {
    grow_registers<STRIPS == 2 ? 232 : 112>();
    compute(p, memory, warp);
  }
}
