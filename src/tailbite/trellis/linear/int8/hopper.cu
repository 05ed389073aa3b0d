// The int8 product on sm_90. One warp copies inputs and packed weights into a ring. Each of eight more decodes a tile of
// columns into registers, while its warpgroup's product with the weights before them runs.
// Constants: those of product.cuh; STAGES of the ring; SHARED_BYTES.
#include "trellis/linear/int8/product.cuh"

struct Memory {
  Inputs inputs[STAGES];
  Sums sums;
  Weights weights[STAGES];
  Ring<STAGES> ring;
  Ring<1> handover;  // of the sums, from the warps that have their columns to those that take their rows
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// The ring's items for a patch are its steps of bytes, and then the halves of its wide steps.
__device__ void fetch(const Job& job, Memory& memory) {
  u32 n = 0;
#pragma unroll 1
  for (Walk walk(job); walk.any(); walk.next(job)) {
    const Patch patch(job, walk.number);
    const Panel panel(job, patch);
#pragma unroll 1
    for (int wide = 0; wide < 2; wide++) {
      Steps steps(job, patch, walk, wide);
#pragma unroll 1
      for (int item = 0, step; item < steps.count << wide; item++, n++) {
        if (!(item & wide)) step = steps.next();
        Mbarrier& filled = memory.ring.claim(n);
        filled.arrive_expecting(8 * PANEL_BYTES + sizeof(Inputs));
        UNROLL for (int i = 0; i < 8; i++) copy_bulk(memory.weights[n % STAGES][i], panel.row(step, i), PANEL_BYTES, filled);
        copy_bulk(&memory.inputs[n % STAGES], patch.inputs(job, step) + (item & wide), sizeof(Inputs), filled);
      }
    }
  }
}

// A warp's part of the next `count` items, which are wide if the sums are floats. The sums are [column][row].
template <typename Sum> __device__ void multiply(Sum (&sums)[ROWS / 2], Memory& memory, int warp, u32& n, int count) {
  constexpr bool WIDE = Sum(0.5) != 0;
  if (!count) return;
  u32 a[2][2][4];  // two operands are decoded while two are multiplied
#pragma unroll 1
  for (const u32 first = n; n < first + count; n++) {
    memory.ring.await(n);
    const Weights& weights = memory.weights[n % STAGES];
    const Half halves[2] = {{weights, WIDE ? int(n - first) % 2 : 0, warp}, {weights, WIDE ? int(n - first) % 2 : 1, warp}};
    UNROLL for (int i = 0; i < 2; i++) {
      UNROLL for (int j = 0; j < 2; j++) WIDE ? halves[0].decode(a[i][j], 16 * i + 8 * j) : halves[i].to_bytes(a[i][j], j);
      pin(a[i]);
      begin_products();
      UNROLL for (int j = 0; j < 2; j++) {
        const u64 inputs = memory.inputs->along(WIDE ? 2 * i + j : 2 * j + i, n % STAGES);
        if constexpr (WIDE) warpgroup_mma<FP16>(sums, a[i][j], inputs);
        else warpgroup_signed(sums, a[i][j], inputs, true);
      }
      commit_products();
      await_products<1>();
      if (!i && n > first) memory.ring.release(n - 1);
    }
  }
  await_products<0>();
  pin(sums);
  memory.ring.release(n - 1);
}

// Rows past the last hold whatever the scratch did, and reach no other row.
extern "C" __global__ void __launch_bounds__(WARPS * 32 + 128, 1) product(const __grid_constant__ Job job) {
  Memory& memory = tile_memory<Memory>();
  const int warp = warp_id();
  if (threadIdx.x == 0) memory.ring.init(1, WARPS), memory.handover.init(WARPS * 32, WARPS * 32), fence_async_proxy();
  __syncthreads();
  await_previous_kernel();
  admit_next_kernel();
  if (warp >= WARPS) {
    shrink_registers<40>();
    if (warp == WARPS + 3 && elected()) fetch(job, memory);
    return;
  }

  grow_registers<232>();
  u32 n = 0, patches = 0;
#pragma unroll 1
  for (Walk walk(job); walk.any(); walk.next(job), patches++) {
    const int wide = __shfl_sync(ALL_LANES, Steps(job, Patch(job, walk.number), walk, true).count, 0);
    u32 whole_sums[ROWS / 2] = {};
    float sums[ROWS / 2];
    multiply(whole_sums, memory, warp, n, walk.last - walk.first - wide);
    narrow(sums, whole_sums, job);
    multiply(sums, memory, warp, n, 2 * wide);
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
