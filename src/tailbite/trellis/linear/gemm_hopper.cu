// y = x W for a moderate number of rows on sm_90. Four warps fetch weights and inputs by bulk copies. Two warpgroups
// decode a panel's weights into registers, a tile across for each warp, while the tensor cores multiply the step before
// by inputs that they read from shared memory.
// Constants: those of staged.cuh, with WARPS = 8 and COLUMNS = 1; STAGES, the units in shared memory.
#include "runtime/pipeline.cuh"
#include "trellis/linear/staged.cuh"

// A swizzled tile. Product j of a step takes pairs j and j + 4 from each of its four rows of weight tiles.
__device__ int prepared_byte(int row, int input) {
  return row * 128 + ((input / 2 % 4 * 32 + input / 8 % 2 * 16 + input / 16 * 4) ^ row % 8 * 16);
}

constexpr int PANEL_BYTES = 8 * TILE_BYTES;
static_assert(STAGES <= 4, "each stage has a warp that fetches it");

struct Memory {
  Tile<ROWS, 128> inputs[2 * STAGES];
  u8 weights[STAGES][8][staged_bytes(PANEL_BYTES)];
  Ring<STAGES> ring;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// One thread's job: the units of one stage. A single thread for all would slow its scheduler, and so the whole block.
// The first weights are on their way before the inputs are ready; more would slow `prepare`.
__device__ void fetch(const Product& p, const Share& share, Memory& memory, u32 stage) {
  const u32 units = (share.last - share.first) / 2, row_bytes = int(share.matrix.n) / 16 * TILE_BYTES;
  const u8* inputs = Prepared(p, blockIdx.y, share.index).inputs;
  const u8* panel = share.matrix.trellis + i64(share.expert) * share.panel_steps * 4 * row_bytes + share.first_panel * PANEL_BYTES;
  u32 step = share.first - share.first_panel * share.panel_steps + 2 * stage;
  if (stage >= 2) await_previous_kernel();
#pragma unroll 1
  for (u32 n = stage; n < units; n += STAGES, step += 2 * STAGES) {
#pragma unroll 1
    while (step >= share.panel_steps) step -= share.panel_steps, panel += PANEL_BYTES;
    Mbarrier& filled = memory.ring.claim(n);
    filled.arrive_expecting(8 * PANEL_BYTES + ROWS * 256);
    const u8* from = panel + u64(4 * step) * row_bytes;
    UNROLL for (int i = 0; i < 8; i++) copy_bulk(memory.weights[stage][i], from + i * row_bytes, PANEL_BYTES, filled);
    if (n == stage) await_previous_kernel();
    copy_bulk(&memory.inputs[2 * stage], inputs + u64(step) * (ROWS * 128), ROWS * 256, filled);
  }
}

// A warp's part of the block's next `units`, from the one in `stage` on. The sums are [column][row].
__device__ void multiply(float (&sums)[ROWS / 2], Memory& memory, int warp, u32& stage, u32& parity, int units) {
  pair a[2][2][4];  // one half of a step is decoded while the other is multiplied
  u32 before = 0;
#pragma unroll 1
  for (int n = 0; n < units; n++) {
    memory.ring.filled[stage].wait(parity);
    auto run = [&](int step) { return Run<32>((const u32*)memory.weights[stage][4 * step + lane_id() % 4] + warp * TILE_WORDS, lane_id() / 4); };
    const Run<32> runs[2] = {run(0), run(1)};
    UNROLL for (int half = 0; half < 4; half++) {
      UNROLL for (int j = 0; j < 2; j++) operands(a[half % 2][j], runs[half / 2], half % 2 * 16 + 8 * j);
      pin(a[half % 2]);
      begin_products();
      UNROLL for (int j = 0; j < 2; j++)
        warpgroup_mma<FP16>(sums, a[half % 2][j], memory.inputs->along(half % 2 * 2 + j, 2 * stage + half / 2), half || j || n);
      commit_products();
      await_products<1>();
      if (!half && n && lane_id() == 0) memory.ring.emptied[before].arrive();
    }
    before = stage;
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  await_products<0>();
  pin(sums);
  if (lane_id() == 0) memory.ring.emptied[before].arrive();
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
    if (warp < WARPS + STAGES && elected()) fetch(p, share, memory, warp - WARPS);
    return;
  }

  if (ROWS > 128) grow_registers<232>();
  await_previous_kernel();
  float sums[ROWS / 2] = {};
  u32 stage = 0, parity = 0;
#pragma unroll 1
  for (int panel = share.first_panel; share.reaches(panel); panel++) {
    multiply(sums, memory, warp, stage, parity, (share.last_in(panel) - share.first_in(panel)) / 2);
    float* to = piece(p, share.index, panel, share.rank, lane_id() % 4 * 2) + warp * 16 + lane_id() / 4;
    UNROLL for (int i = 0; i < ROWS / 2; i++) to[(i / 4 * 8 + i % 2) * 128 + i / 2 % 2 * 8] = sums[i];
  }
}
