// Prefill on Hopper. One block stays on each processor and takes tile after tile.
//
// Its first warpgroup only loads. Each other one, a consumer, has 64 rows of the tile and works in steps: it starts the
// scores of one block of keys and the weighted sum of the block before, and begins the softmax of the former while the
// latter runs. One consumer's products run during another's softmax; with TURNS, they start them in a fixed order. The
// steps run on across the end of a tile.
#include "attention/hopper/loads.cuh"
#include "attention/hopper/softmax.cuh"

constexpr Operand TYPE = BFLOAT16 ? BF16 : FP16;

struct Consumer {
  const Arguments& a;
  Shared& shared;
  const int index;
  const Units units;
  u32 tile = 0, step = 0;
  int first, left;  // the next block's first key, and the tile's blocks from there
  int begin, clear_start, clear_stop;
  pair queries[QUERIES_IN_REGISTERS ? SIZE / 16 : 1][4], weights[KEYS / 16][4];
  Scores scores;
  Sums sums;
  float shrink[2];
  Softmax softmax;

  __device__ Consumer(const Arguments& a, Shared& shared, int index)
      : a(a), shared(shared), index(index), units(Units::of(a)), softmax{units} {}

  __device__ void run() {
    if (!open_tile()) return;
    if (index == CONSUMERS - 1) pass_turn();
    shared.block_rings[0].await(step);
    await_turn(), start_scores(), pass_turn();
    weigh_scores<0>();
    round_weights();
    for (;;) {
      bool add = false;  // a tile's first sum overwrites the last tile's
      for (; left; add = true) {
        if (EXACT && first == begin && a.key_mean) centre_queries();
        run_step(add);
        if (!RESCALE_LATE) rescale(true);
      }
      const Softmax ended = softmax;
      tile++, softmax = {units};
      if (!open_tile()) {
        if (RESCALE_LATE) rescale(add);
        shared.block_rings[1].await(step - 1);
        start_sums(add);
        finish_sums();
        close_tile(ended);
        break;
      }
      run_step(add);
      close_tile(ended);
    }
    if (index == 0) await_turn();  // takes the last turn that was passed
  }

  __device__ void await_turn() { if (TURNS) sync_named(1 + index, 256); }
  __device__ void pass_turn() { if (TURNS) arrive_named(1 + (index + 1) % CONSUMERS, 256); }

  __device__ bool open_tile() {
    shared.work_ring.await(tile);
    const Work& w = shared.works[tile % WORK_STAGES];
    left = __shfl_sync(ALL_LANES, w.blocks, 0);  // the shuffles tell the compiler that no branch divides the warp
    if (!left) return false;
    begin = __shfl_sync(ALL_LANES, w.begin, 0), first = EXACT ? begin - __shfl_sync(ALL_LANES, w.lead, 0) : begin;
    clear_start = __shfl_sync(ALL_LANES, w.clear_start, 0), clear_stop = __shfl_sync(ALL_LANES, w.clear_stop, 0);
    shared.query_rings[index].await(tile);
    if constexpr (QUERIES_IN_REGISTERS) {
      UNROLL for (int i = 0; i < SIZE / 16; i++) load_matrices(queries[i], query_matrices(i));
      shared.query_rings[index].release_alone(tile);
    } else {
      fence_async_proxy();
    }
    return true;
  }

  // This lane's address for the warp's 16 rows of the queries' columns from 16 * i.
  __device__ u8* query_matrices(int i) {
    return shared.queries[index][tile % QUERY_STAGES].at(threadIdx.x / 32 % 4 * 16 + lane_id() % 16, 32 * i + lane_id() / 16 * 16);
  }

  // After the exact tokens: q . (k spread + mean) = (q spread) . k + q . mean.
  __device__ void centre_queries() {
    const Work& w = shared.works[tile % WORK_STAGES];
    const float2 *means = channels(a.key_mean, a, w), *spreads = channels(a.key_spread, a, w);
    u32 widest = 1 << 23;  // the spreads are divided by it, so that fp16 does not overflow
    UNROLL for (int i = 0; i < SIZE; i += 32)
      widest = max(widest, magnitude(__ldg(&spreads->x + i + lane_id() - lane_id() % 4 * 2)));
    const float factor = __uint_as_float(__reduce_max_sync(ALL_LANES, widest)), shrunk = quick_reciprocal(factor);
    float offset[2] = {0, 0};
    UNROLL for (int i = 0; i < SIZE / 16; i++) {
      pair(&q)[4] = queries[QUERIES_IN_REGISTERS ? i : 0];
      if (!QUERIES_IN_REGISTERS) load_matrices(q, query_matrices(i));
      UNROLL for (int j = 0; j < 4; j++) {
        const float2 mean = __ldg(means + 8 * i + j / 2 * 4), spread = __ldg(spreads + 8 * i + j / 2 * 4);
        const float low = to_float<BFLOAT16>(q[j]), high = to_float<BFLOAT16>(q[j], true);
        offset[j % 2] += low * mean.x, offset[j % 2] += high * mean.y;
        q[j] = to_pair<BFLOAT16>(low * (spread.x * shrunk), high * (spread.y * shrunk));
      }
      if (!QUERIES_IN_REGISTERS) store_matrices(query_matrices(i), q);
    }
    if (QUERIES_IN_REGISTERS) pin(queries);
    else fence_async_proxy(), sync_named(1 + CONSUMERS + index, 128);
    softmax.start_centred(factor, {quad_sum(offset[0]), quad_sum(offset[1])});
  }

  __device__ void close_tile(const Softmax& ended) {
    ended.write(a, shared.works[(tile - 1) % WORK_STAGES], sums);
    shared.work_ring.release_alone(tile - 1);
  }

  __device__ void run_step(bool add) {
    shared.block_rings[0].await(step);
    if (!RESCALE_LATE) shared.block_rings[1].await(step - 1);
    await_turn(), start_scores();
    if (RESCALE_LATE) rescale(add), shared.block_rings[1].await(step - 1);
    start_sums(add), pass_turn();
    weigh_scores<1>();
    finish_sums();
    round_weights();
  }

  __device__ void start_scores() {
    begin_products();
    UNROLL for (int i = 0; i < SIZE / 16; i++) {
      const u64 keys = shared.keys->along(i, step % STAGES);
      if constexpr (QUERIES_IN_REGISTERS) warpgroup_mma<TYPE>(scores, queries[i], keys, i);
      else warpgroup_mma<TYPE>(scores, shared.queries[0]->along(i, index * QUERY_STAGES + tile % QUERY_STAGES), keys, i);
    }
    commit_products();
  }

  __device__ void start_sums(bool add) {
    begin_products();
    UNROLL for (int i = 0; i < KEYS / 16; i++)
      warpgroup_mma<TYPE, true>(sums, weights[i], shared.values->down(i, (step - 1) % STAGES), add || i);
    commit_products();
  }

  template <int PENDING> __device__ void weigh_scores() {
    await_products<PENDING>();
    pin(scores);
    shared.block_rings[0].release(step);
    if (!QUERIES_IN_REGISTERS && left == 1) shared.query_rings[index].release_alone(tile);
    const bool clear = first >= clear_start && first + KEYS <= clear_stop;
    softmax.raise_top(a, shared.works[tile % WORK_STAGES], first, clear, scores, shrink);
    // This wait passes at once. Its branch keeps the assembler from awaiting the sums before the tops are found.
    if (PENDING) pin(softmax.top), shared.work_ring.await(tile);
    softmax.weigh(scores);
  }

  __device__ void finish_sums() {
    await_products<0>();
    pin(sums), pin(weights);
    shared.block_rings[1].release(step - 1);
  }

  // Far into a tile, most blocks raise no row's top.
  __device__ void rescale(bool add) {
    if (!__any_sync(ALL_LANES, add && (shrink[0] != 1 || shrink[1] != 1))) return;
    UNROLL for (int i = 0; i < VALUES / 2; i++) sums[i] *= shrink[i / 2 % 2];
    pin(sums);
  }

  // Ends a step.
  __device__ void round_weights() {
    UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i / 4][i % 4] = to_pair<BFLOAT16>(scores[2 * i], scores[2 * i + 1]);
    softmax.add_up(scores);
    pin(weights), pin(softmax.total);
    step++, left--, first += KEYS;
  }
};

extern "C" __global__ void __launch_bounds__(128 + 128 * CONSUMERS, 1) prefill(const __grid_constant__ Arguments a) {
  Shared& shared = tile_memory<Shared>();
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    for (auto& ring : shared.block_rings) ring.init(1, 4 * CONSUMERS);
    for (auto& ring : shared.query_rings) ring.init(64, 128);
    shared.work_ring.init(1, 128 + 128 * CONSUMERS);
    fence_async_proxy();
  }
  if (threadIdx.x == 32) prefetch_map(a.boxes[0]), prefetch_map(a.boxes[1]);
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  if (warp < 4) {
    shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) schedule_and_load_keys(a, shared);
    else if (warp == 1) load_values(a, shared);
    else load_queries(a, shared);
  } else {
    grow_registers<CONSUMERS == 2 ? 232 : 160>();
    Consumer(a, shared, warp / 4 - 1).run();
  }
}

// Runs ahead of each prefill, which starts up meanwhile.
extern "C" __global__ void __launch_bounds__(32) reset(u32* tickets) {
  admit_next_kernel();
  await_previous_kernel();
  *tickets = 0;
}
