// The indexer's scores on sm_90's FP8 tensor cores, for 64 heads and blocks of a multiple of 64 entries.
//
// The grid is persistent. A job is a tile of one request's tokens by a chunk of its entries. One warp finds the jobs
// and starts their copies. Each of three teams multiplies 64 entries by the heads of QUERIES tokens, and weighs the
// products while the other two have the tensor cores. With SHARE_KEYS the teams take different tokens and the same
// entries; without, the same tokens and different entries. BUFFERS is the number of buffers for entries.
#include "runtime/pipeline.cuh"

constexpr int HEADS = 64, SIZE = 128, STEP = 64, TEAMS = 3, THREADS = 128 * TEAMS + 32;
constexpr int QUERY_SETS = SHARE_KEYS ? TEAMS : 1, TILE = QUERY_SETS * QUERIES;
static_assert(SHARE_KEYS || BUFFERS % TEAMS == 0);  // a team must see every phase of its buffers

struct Arguments {
  TensorMap codes, weights, keys, scales;
  const int* table;
  i64 table_stride, requests, block_size;
  const int* starts;
  i64 tokens_each;
  const int* visible;
  i64 capacity, top_k;
  float* scores;  // of the tokens from `first` to `stop`; rows are padded to whole steps
  i64 score_stride, first, stop, first_tile, tiles, chunks, chunk_steps;  // a chunk has at most 32 steps
};

struct alignas(16) Job { int token, stop, entry, steps; };  // no steps: the block has finished

struct Shared {
  Tile<QUERIES * HEADS, SIZE> q[2][QUERY_SETS];
  Tile<STEP, SIZE> keys[BUFFERS];
  float weights[2][TILE * HEADS], scales[BUFFERS][STEP];
  Job jobs[2];
  Ring<2> job_ring;
  Ring<BUFFERS> key_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Tiles are numbered as `tile_range` in gpu.py says.
__device__ inline Job find_job(const Arguments& a, i64 index, int& request) {
  if (index >= a.tiles * a.chunks) return {};
  const int tile = a.first_tile + u32(index) / u32(a.chunks), entry = u32(index) % u32(a.chunks) * int(a.chunk_steps) * STEP;
  int token, stop;
  if (a.starts) {
    request = 0;
    for (int after = a.requests; after - request > 1;) {
      const int middle = (request + after) / 2;
      if ((a.starts[middle] + middle * (TILE - 1)) / TILE <= tile) request = middle;
      else after = middle;
    }
    const int start = a.starts[request], own = tile - (start + request * (TILE - 1)) / TILE;
    token = start + own * TILE, stop = own < 0 ? 0 : a.starts[request + 1];
  } else {
    const int each = a.tokens_each, tiles_each = (each + TILE - 1) / TILE;
    request = tile / tiles_each, token = request * each + tile % tiles_each * TILE, stop = (request + 1) * each;
  }
  stop = min(stop, int(a.stop));
  int count = 0;
  UNROLL for (int i = 0; i < TILE; i++)
    if (token + i >= a.first && token + i < stop) count = max(count, min(a.visible[token + i], int(a.capacity)));
  if (count <= a.top_k || count <= entry) return {};
  return {token, stop, entry, min((count - entry + STEP - 1) / STEP, int(a.chunk_steps))};
}

__device__ inline void produce(const Arguments& a, Shared& shared) {
  u32 jobs = 0, n = 0;
  // Each lane looks at one job, so that empty ones cost next to nothing.
  for (i64 first = blockIdx.x; first < a.tiles * a.chunks; first += 32 * gridDim.x) {
    int own_request = 0;
    const Job own = find_job(a, first + lane_id() * gridDim.x, own_request);
    for (u32 left = __ballot_sync(ALL_LANES, own.steps > 0); left; left &= left - 1, jobs++) {
      auto taken = [&](int v) { return __shfl_sync(ALL_LANES, v, __ffs(left) - 1); };
      const Job job{taken(own.token), taken(own.stop), taken(own.entry), taken(own.steps)};
      const u32 entry = job.entry + min(lane_id(), job.steps - 1) * STEP;
      const int own_block = a.table[taken(own_request) * a.table_stride + entry / u32(a.block_size)];
      const int own_place = entry % u32(a.block_size);
      Mbarrier& job_filled = shared.job_ring.claim(jobs);
      if (elected()) {
        shared.jobs[jobs % 2] = job;
        job_filled.arrive_expecting(sizeof shared.q[0] + sizeof shared.weights[0]);
        copy_box(shared.q[jobs % 2], a.codes, job_filled, 0, 0, job.token);
        copy_box(shared.weights[jobs % 2], a.weights, job_filled, 0, job.token);
      }
      for (int step = 0; step < job.steps; step++, n++) {
        const int block = __shfl_sync(ALL_LANES, own_block, step), place = __shfl_sync(ALL_LANES, own_place, step);
        Mbarrier& filled = shared.key_ring.claim(n);
        if (elected()) {
          filled.arrive_expecting(sizeof shared.keys[0] + sizeof shared.scales[0]);
          copy_box(&shared.keys[n % BUFFERS], a.keys, filled, 0, place, block);
          copy_box(shared.scales[n % BUFFERS], a.scales, filled, place, block);
        }
      }
    }
  }
  Mbarrier& job_filled = shared.job_ring.claim(jobs);
  if (elected()) shared.jobs[jobs % 2] = {}, job_filled.arrive();
}

// Adds two values over the lanes that differ in `bit`. Those with the bit get the second's sum, the others the first's.
__device__ inline float add_across(float first, float second, int bit) {
  const bool upper = lane_id() & bit;
  return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, bit);
}

__device__ inline void consume(const Arguments& a, Shared& shared, int team) {
  const int set = SHARE_KEYS ? team : 0, quarter = lane_id() % 4;
  // A thread has 16 heads of two entries for each token, and ends with the score of one entry and one token.
  const int row = threadIdx.x / 32 % 4 * 16 + lane_id() / 4 + quarter % 2 * 8, query = quarter / 2;
  u32 n = SHARE_KEYS ? 0 : team, job_start = 0;
  for (u32 jobs = 0;; jobs++) {
    shared.job_ring.await(jobs);
    const Job job = shared.jobs[jobs % 2];
    const u32 steps = __shfl_sync(ALL_LANES, job.steps, 0);
    if (!steps) return;
    float2 weights[QUERIES * HEADS / 8];
    UNROLL for (int j = 0; j < QUERIES * HEADS / 8; j++)
      weights[j] = reinterpret_cast<float2*>(shared.weights[jobs % 2] + set * QUERIES * HEADS)[4 * j + quarter];
    const int token = job.token + set * QUERIES + query;
    const bool writes = query < QUERIES && token >= a.first && token < job.stop;
    float* out = a.scores + (token - a.first) * a.score_stride + job.entry + row;

    for (; n - job_start < steps; n += SHARE_KEYS ? 1 : TEAMS) {
      float products[QUERIES * HEADS / 2];
      shared.key_ring.await(n);
      begin_products();
      UNROLL for (int k = 0; k < SIZE / 32; k++)
        warpgroup_mma<E4M3>(products, shared.keys[n % BUFFERS].along(k), shared.q[jobs % 2][set].along(k), k > 0);
      commit_products();
      const float scale = shared.scales[n % BUFFERS][row];
      await_products<0>(), pin(products);
      shared.key_ring.emptied[n % BUFFERS].arrive();  // by every thread: racecheck does not follow one lane's arrival for all

      float sums[QUERIES];
      UNROLL for (int i = 0; i < QUERIES; i++) {
        float parts[4] = {};
        UNROLL for (int j = 0; j < HEADS / 2; j++) {
          const float2 weight = weights[i * HEADS / 8 + j / 4];
          parts[j % 4] += fmaxf(products[i * HEADS / 2 + j], 0.f) * (j % 2 ? weight.y : weight.x);
        }
        sums[i] = add_across(parts[0] + parts[1], parts[2] + parts[3], 1);
      }
      const float sum = add_across(sums[0], sums[QUERIES - 1], 2);
      if (writes) out[(n - job_start) * STEP] = sum * scale;
    }
    job_start += steps;
    shared.job_ring.emptied[jobs % 2].arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) score(const __grid_constant__ Arguments a) {
  Shared& shared = tile_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.job_ring.init(1, 128 * TEAMS), shared.key_ring.init(1, 128 * QUERY_SETS);
    fence_async_proxy();
    prefetch_map(a.codes), prefetch_map(a.weights), prefetch_map(a.keys), prefetch_map(a.scales);
  }
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  const int team = warp_id() / 4;
  if (team < TEAMS) consume(a, shared, team);
  else produce(a, shared);
}
