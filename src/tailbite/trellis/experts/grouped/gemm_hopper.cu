// The grouped product on sm_90. A block stays on its processor and draws jobs from a counter. One warp fetches weights and
// inputs. Two warpgroups decode a strip each into registers, while the tensor cores multiply what they decoded before.
// They leave their sums in two further stages of the ring, from which two more warps send them on.
// Constants: those of product.cuh.
#include "runtime/pipeline.cuh"
#include "trellis/experts/grouped/product.cuh"

constexpr int WARPS = 4 * STRIPS, THREADS = 32 * WARPS + (BLOCKS == 1 ? 128 : STAGED ? 96 + 32 * WATCH : 32 + 32 * WATCH);

struct alignas(16) Parcel { u8* sums; int rows; short strips, stage; };  // no rows: the work has ended

struct Memory {
  Tile<MOST_ROWS, LINE_BYTES> lines[STAGES];
  Weights weights[STAGES];
  Parcel jobs[STAGES], parcels[STRIPS][2];
  int done[4];
  Ring<STAGES> ring;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// One thread's work.
__device__ void fetch(const Product& p, Memory& memory) {
  const u32 jobs = p.jobs(), row_bytes = p.row_bytes();
  u32 n = 0;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < jobs;) {
    Job job(p, index);
#pragma unroll 1
    for (int step = 0; step < int(p.steps); step++, n++, job.inputs += p.pitch()) {
      Mbarrier& filled = memory.ring.claim(n);
      if (!step) memory.jobs[n % STAGES] = {job.sums, job.rows, short(job.strips)};
      const int bytes = ABLATE & 1 ? 1024 : job.rows * LINE_BYTES;
      filled.arrive_expecting(4 * job.strips * STRIP_BYTES + bytes);
      copy_bulk(&memory.lines[n % STAGES], job.inputs, bytes, filled);
      UNROLL for (int i = 0; i < 4; i++, job.weights += row_bytes) copy_bulk(memory.weights[n % STAGES][i], job.weights, job.strips * STRIP_BYTES, filled);
    }
    index = gridDim.x + atomicAdd(p.jobs_taken, 1);
    UNROLL for (int i = 0; i < STRIPS * STAGED; i++) memory.ring.claim(n++).arrive();
  }
  Mbarrier& filled = memory.ring.claim(n);
  memory.jobs[n % STAGES].rows = 0;
  filled.arrive();
}

// A warp's work for one warpgroup.
__device__ void send(Memory& memory, int strip) {
#pragma unroll 1
  for (u32 turn = 0;; turn ^= 1) {
    sync_named(1 + strip, 160);
    const Parcel parcel = memory.parcels[strip][turn];
    if (!parcel.rows) return;
    if (lane_id() == 0 && strip < parcel.strips) store_bulk(parcel.sums, &memory.lines[parcel.stage], parcel.rows * LINE_BYTES), commit_stores(), await_stores_read<0>();
    __syncwarp();
    if (lane_id() < WARPS) memory.ring.emptied[parcel.stage].arrive();
  }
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

// A warp's part of steps n .. end - 1. The sums are [column][row].
template <int ROWS> __device__ inline void multiply(float (&sums)[ROWS / 2], Memory& memory, int warp, u32 n, u32 end) {
  auto next_run = [&] {
    memory.ring.await(n);
    return Run<32>((const u32*)memory.weights[n % STAGES][lane_id() % 4] + warp * TILE_WORDS, lane_id() / 4);
  };
  Run<32> run = next_run();
  auto start = [&](int half, bool add) {
    pair a[2][4];
    UNROLL for (int j = 0; j < 2; j++) {
      if (ABLATE & 2) { UNROLL for (int i = 0; i < 4; i++) a[j][i] = run.words[i] & (0xbbffbbff - half - 2 * j); }
      else run.decode(a[j], 16 * half + 8 * j);
    }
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

// Rows past a group's last hold whatever the stage did, and reach no other row.
__device__ inline void compute(const Product& p, Memory& memory, int warp) {
  const int strip = warp / 4;
#pragma unroll 1
  for (u32 n = 0, turn = 0;; n += STRIPS * STAGED, turn ^= 1) {
    memory.ring.await(n);
    const int rows = __shfl_sync(ALL_LANES, memory.jobs[n % STAGES].rows, 0);
    const int strips = memory.jobs[n % STAGES].strips;
    u8* to = memory.jobs[n % STAGES].sums + strip * p.pitch();
    const u32 end = n + u32(p.steps), stage = (end + strip) % STAGES;
    if (STAGED && threadIdx.x % 128 == 0) memory.parcels[strip][turn] = {to, rows, short(strips), short(stage)};
    __syncwarp();
    if (rows)
      with_size(rows, [&](auto size) {
        constexpr int ROWS = decltype(size)::VALUE;
        float sums[ROWS / 2] = {};
        multiply<ROWS>(sums, memory, warp, n, end);
        if (STAGED) memory.ring.await(end + strip);
        UNROLL for (int row = 0; row < ROWS; row += 8)
          if (STAGED) store_sums(memory.lines[stage].bytes, row, warp % 4, sums + row / 2);
          else if (ABLATE & 4 ? row == rows : strip < strips && (row <= ROWS - GRAIN || row < rows)) store_sums(to, row, warp % 4, sums + row / 2);
      });
    if (STAGED) fence_async_proxy(), sync_named(1 + strip, 160);
    if (!rows) return;
    n = end;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) grouped_hopper(const __grid_constant__ Product p) {
  Memory& memory = tile_memory<Memory>();
  const int warp = warp_id();
  if (threadIdx.x == 0) memory.done[0] = 0, memory.ring.init(1, WARPS), fence_async_proxy();
  __syncthreads();
  await_previous_kernel();
  if (warp >= WARPS) {
    if (BLOCKS == 1) shrink_registers<STRIPS == 2 ? 40 : 32>();
    if (warp == WARPS && elected()) fetch(p, memory);
    if (STAGED && warp > WARPS && warp <= WARPS + STRIPS) send(memory, warp - WARPS - 1);
#if WATCH
    if (threadIdx.x == THREADS - 32 && !(STAGED && STRIPS == 3))
      for (int i = 0; ((volatile int*)memory.done)[0] < WARPS; i++) { __nanosleep(300); if (i > 3000000) trap(); }
#endif
  } else {
    if (BLOCKS == 1) grow_registers<STRIPS == 2 ? 232 : STRIPS == 3 ? 160 : 112>();
    compute(p, memory, warp);
    if (WATCH && lane_id() == 0) atomicAdd(memory.done, 1);
  }
}
