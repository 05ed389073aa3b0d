// y = x W for a moderate number of rows on sm_90. One warp fetches weights and inputs by bulk copies. Two warpgroups
// decode a panel's weights into registers, a tile across for each warp, while the tensor cores multiply the step before
// by inputs that they read from shared memory.
// Constants: those of staged.cuh, with WARPS = 8 and COLUMNS = 1; STAGES, the steps in shared memory.
#include "runtime/pipeline.cuh"
#include "trellis/linear/staged.cuh"

// A swizzled tile. Product j of a step takes pairs j and j + 4 from each of its four rows of weight tiles.
__device__ int prepared_byte(int row, int input) {
  return row * 128 + ((input / 2 % 4 * 32 + input / 8 % 2 * 16 + input / 16 * 4) ^ row % 8 * 16);
}

constexpr int PANEL_BYTES = 8 * TILE_BYTES;

struct Memory {
  Tile<ROWS, 128> inputs[STAGES];
  u8 weights[STAGES][4][bank_stride(PANEL_BYTES)];
  Ring<STAGES> ring;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// One thread's job. The first weights are on their way before the inputs are ready; more would slow `prepare`.
__device__ void fetch(const Product& p, const Share& share, Memory& memory) {
  const u32 steps = share.last - share.first, row_bytes = int(share.matrix.n) / 16 * TILE_BYTES;
  const u8* inputs = Prepared(p, blockIdx.y, share.index).inputs;
  const u8* panel = share.matrix.trellis + i64(share.expert) * share.panel_steps * 4 * row_bytes + share.first_panel * PANEL_BYTES;
  const u32 first_step = share.first - share.first_panel * share.panel_steps;
  u32 n = 0, step = first_step;
  auto fetch_weights = [&] {
    Mbarrier& filled = memory.ring.claim(n);
    filled.arrive_expecting(4 * PANEL_BYTES + ROWS * 128);
    const u8* from = panel + u64(4 * step) * row_bytes;
    UNROLL for (int i = 0; i < 4; i++) copy_bulk(memory.weights[n % STAGES][i], from + i * row_bytes, PANEL_BYTES, filled);
    if (++step == share.panel_steps) step = 0, panel += PANEL_BYTES;
  };
  auto fetch_inputs = [&](u32 n, u32 step) {
    copy_bulk(&memory.inputs[n % STAGES], inputs + u64(step) * (ROWS * 128), ROWS * 128, memory.ring.filled[n % STAGES]);
  };
#pragma unroll 1
  for (; n < min(steps, u32(min(STAGES, 3))); n++) fetch_weights();
  await_previous_kernel();
#pragma unroll 1
  for (u32 i = 0; i < n; i++) fetch_inputs(i, (first_step + i) % share.panel_steps);
#pragma unroll 1
  for (u32 current = step; n < steps; n++, current = step) fetch_weights(), fetch_inputs(n, current);
}

// A warp's part of the block's steps n .. end - 1. The sums are [column][row].
__device__ void multiply(float (&sums)[ROWS / 2], Memory& memory, int warp, u32 n, u32 end) {
  pair a[2][2][4];  // one half is decoded while the other is multiplied
#pragma unroll 1
  for (const u32 first = n; n < end; n++) {
    memory.ring.await(n);
    const Run<32> run((const u32*)memory.weights[n % STAGES][lane_id() % 4] + warp * TILE_WORDS, lane_id() / 4);
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int j = 0; j < 2; j++) run.decode(a[half][j], 16 * half + 8 * j);
      pin(a[half]);
      begin_products();
      UNROLL for (int j = 0; j < 2; j++)
        warpgroup_mma<FP16>(sums, a[half][j], memory.inputs[n % STAGES].along(2 * half + j), half || j || n > first);
      commit_products();
      await_products<1>();
      if (!half && n > first) memory.ring.release(n - 1);
    }
  }
  await_products<0>();
  pin(sums);
  memory.ring.release(n - 1);
}

// Rows past the last hold whatever the scratch did, and reach no other row.
extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, BLOCKS) gemm_hopper(const __grid_constant__ Product p) {
  Memory& memory = tile_memory<Memory>();
  const int warp = warp_id();
  if (ROUTED) await_previous_kernel();
  const Share share(p);
  if (share.idle()) return await_previous_kernel();
  if (threadIdx.x == 0) memory.ring.init(1, WARPS), fence_async_proxy();
  __syncthreads();
  if (warp >= WARPS) {
    if (ROWS > 128) shrink_registers<40>();
    if (warp == WARPS && elected()) fetch(p, share, memory);
    return;
  }

  if (ROWS > 128) grow_registers<232>();
  await_previous_kernel();
  float sums[ROWS / 2] = {};
#pragma unroll 1
  for (int panel = share.first_panel; share.reaches(panel); panel++) {
    multiply(sums, memory, warp, share.first_in(panel) - share.first, share.last_in(panel) - share.first);
    float* to = piece(p, share.index, panel, share.rank, lane_id() % 4 * 2) + warp * 16 + lane_id() / 4;
    UNROLL for (int i = 0; i < ROWS / 2; i++) to[(i / 4 * 8 + i % 2) * 128 + i / 2 % 2 * 8] = sums[i];
  }
}
