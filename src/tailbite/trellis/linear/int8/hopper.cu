// The int8 product on sm_90. Three warps copy inputs and packed weights into two rings. Each of eight more decodes a tile
// of columns into registers, while its warpgroup's product with the weights before them runs.
// Constants: those of product.cuh; INPUT_STAGES and WEIGHT_STAGES of the rings; REGISTERS of a thread; SHARED_BYTES.
#include "trellis/linear/int8/product.cuh"

constexpr int WEIGHT_WARPS = 2;  // a single thread would not keep up with the copies
constexpr u32 PERIOD = 16;       // of both rings' buffers and phases
static_assert(PERIOD % (2 * INPUT_STAGES) == 0 && PERIOD % (2 * WEIGHT_STAGES) == 0);

struct Memory {
  Inputs inputs[INPUT_STAGES];
  Sums sums;
  Weights weights[WEIGHT_STAGES];
  Ring<INPUT_STAGES> input_ring;
  Ring<WEIGHT_STAGES> weight_ring;
  Ring<1> handover;  // of the sums, from the warps that have their columns to those that take their rows
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// A patch's first step is multiplied as bytes even if it is wide, so there always is one. So are a few more at the
// block's start, whose weights can then be fetched before the survey has ended.
__device__ int sure_steps(const Walk& walk, bool starting) { return min(walk.last - walk.first, starting ? 4 : 1); }

// A warp's way through the items of both rings: for each patch its steps of bytes, and then the halves of its wide steps.
// `sender(patch)` makes what is called with an item's number, its step, and its place among the step's three Inputs.
template <bool READS_INPUTS, typename Sender> __device__ void fetch(const Job& job, Sender sender) {
  u32 n = 0;
  if (READS_INPUTS) await_previous_kernel();
#pragma unroll 1
  for (Walk walk(job); walk.any(); walk.next(job)) {
    const Patch patch(job, walk.number);
    const auto send = sender(patch);
    auto word = [&](int step) { return __shfl_sync(ALL_LANES, job.wide[8 * patch.matrix + step / 32], 0) >> step % 32; };
#pragma unroll 1
    for (int step = walk.first, end = step + sure_steps(walk, !n);;) {
#pragma unroll 1
      for (; step < end; step++) send(n++, step, 0);
      await_previous_kernel();
      if (step >= walk.last) break;
      const u32 bits = word(step);
      end = min(bits ? step + __ffs(bits) - 1 : (step | 31) + 1, walk.last), step += bits & 1;
    }
#pragma unroll 1
    for (int step = walk.first; step < walk.last;) {
      const u32 bits = word(step);
      step = bits ? step + __ffs(bits) : (step | 31) + 1;
#pragma unroll 1
      for (int half = 1; half < 3 && bits && step <= walk.last; half++) send(n++, step - 1, half);
    }
  }
}

__device__ void fetch_inputs(const Job& job, Memory& memory) {
  fetch<true>(job, [&](const Patch& patch) {
    return [&memory, first = patch.inputs(job, 0)](u32 n, int step, int place) {
      Mbarrier& filled = memory.input_ring.claim(n);
      __syncwarp();
      if (!elected()) return;
      filled.arrive_expecting(sizeof(Inputs));
      copy_bulk(&memory.inputs[n % INPUT_STAGES], first + (3 * step + place), sizeof(Inputs), filled);
    };
  });
}

// The four rows of tiles of one Half.
__device__ void fetch_weights(const Job& job, Memory& memory, int half) {
  fetch<false>(job, [&](const Patch& patch) {
    return [&memory, half, panel = Panel(job, patch)](u32 n, int step, int) {
      Mbarrier& filled = memory.weight_ring.claim(n);
      __syncwarp();
      const u8* from = panel.row(step, 4 * half);
      auto* to = memory.weights[n % WEIGHT_STAGES] + 4 * half;
      if (!elected()) return;
      filled.arrive_expecting(4 * PANEL_BYTES);
      UNROLL for (int i = 0; i < 4; i++) copy_bulk(to[i], from + 2 * i * panel.row_bytes, PANEL_BYTES, filled);
    };
  });
}

// A warp's part of the next `count` items, which are wide if the sums are floats. The sums are [column][row].
//
// `count` is not 0. Small changes here or in the caller make ptxas 13.0 give up uniform registers: look for R2UR in the loop.
template <typename Sum> __device__ void multiply(Sum (&sums)[ROWS / 2], Memory& memory, int warp, u32& n, int count) {
  constexpr bool WIDE = Sum(0.5) != 0;
  // While a warp issues products or waits, it decodes nothing. So all that an item needs is fetched during the one before.
  auto half = [&](u32 item, int i) { return Half(memory.weights[item % WEIGHT_STAGES], i, warp); };
  u32 a[2][2][4];  // two operands are decoded while two are multiplied
  memory.weight_ring.await(n);
  Half halves[2] = {half(n, 0), half(n, 0)};
#pragma unroll 1
  for (int left = count; left; left--, n = (n + 1) % PERIOD) {
    UNROLL for (int i = 0; i < 2; i++) {
      if (!i) halves[1] = WIDE ? halves[0] : half(n, 1), memory.input_ring.await(n);
      else memory.weight_ring.await(n + (left > 1)), halves[0] = half(n + (left > 1), WIDE && left % 2 == 0);
      UNROLL for (int j = 0; j < 2; j++) WIDE ? halves[i].decode(a[i][j], 16 * i + 8 * j) : halves[i].to_bytes(a[i][j], j);
      pin(a[i]);
      begin_products();
      UNROLL for (int j = 0; j < 2; j++) {
        const u64 inputs = memory.inputs->along(WIDE ? 2 * i + j : 2 * j + i, n % INPUT_STAGES);
        if constexpr (WIDE) warpgroup_mma<FP16>(sums, a[i][j], inputs);
        else warpgroup_signed(sums, a[i][j], inputs, true);
      }
      commit_products();
      await_products<1>();
      if (i) memory.weight_ring.release(n);
      else if (left < count) memory.input_ring.release(n - 1);
    }
  }
  await_products<0>();
  pin(sums);
  memory.input_ring.release(n - 1);
}

// Rows past the last hold whatever the scratch did, and reach no other row.
extern "C" __global__ void __launch_bounds__(512 / REGISTERS * 128, 1) product(const __grid_constant__ Job job) {
  Memory& memory = tile_memory<Memory>();
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    memory.input_ring.init(1, WARPS), memory.weight_ring.init(WEIGHT_WARPS, WARPS), memory.handover.init(WARPS * 32, WARPS * 32);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp >= WARPS) {
    shrink_registers<40>();
    if (warp < WARPS + WEIGHT_WARPS) fetch_weights(job, memory, warp - WARPS);
    else if (warp == WARPS + WEIGHT_WARPS) fetch_inputs(job, memory);
    else await_previous_kernel(), wipe_votes(job);
    return;
  }

  grow_registers<(3 * REGISTERS - 40) / 16 * 8>();
  u32 n = 0, patches = 0;
  Walk walk(job);
  await_previous_kernel();
  admit_next_kernel();
#pragma unroll 1
  for (; walk.any(); walk.next(job), patches++) {
    const Patch patch(job, walk.number);
    const int sure = sure_steps(walk, !patches), wide = Steps(job, patch, walk, true).count;
    const int narrow_steps = sure + Steps(job, patch, walk, false, sure).count;
    u32 whole_sums[ROWS / 2] = {};
    float sums[ROWS / 2];
    multiply(whole_sums, memory, warp, n, narrow_steps);
    narrow(sums, whole_sums, job);
    if (wide) multiply(sums, memory, warp, n, 2 * wide);
    if (walk.whole(job)) {
      Mbarrier& filled = memory.handover.claim(patches);
      memory.sums.put(sums, warp, 0);
      filled.arrive();
      write_patch(job, Patch(job, walk.number), memory.sums, warp, [&] { memory.handover.await(patches); });
      memory.handover.release_alone(patches);
    } else {
      Sums::of_run(job, blockIdx.x, walk.number).put(sums, warp, 0);
    }
  }
}
