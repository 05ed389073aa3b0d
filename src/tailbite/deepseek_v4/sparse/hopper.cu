// Sparse attention for sm_90, on caches that allow 16-byte loads. The grid is persistent, and a block has four warpgroups.
//
// The finder runs two tiles ahead: it turns indices into addresses and brings the records into the L2. The decoder
// carries a tile of 64 keys through its registers into one of two buffers. Two consumers each keep half of the sums'
// columns, and take turns to score a tile and to give its weights to the other.
#include "deepseek_v4/sparse/sparse.cuh"

constexpr int THREADS = 512, TILE = 64, HALF = SIZE / 2;
constexpr int LOOKAHEAD = 2;  // tiles; with 4 the prefetches delay the loads that are due
constexpr int FINDER_REGISTERS = 24, DECODER_REGISTERS = 104, CONSUMER_REGISTERS = 192;

struct HopperArguments {
  TensorMap q;  // boxes of 64 heads, in panels of 64 columns
  Arguments common;
};

struct alignas(16) Contents {
  u32 present[2];  // a bit for each key
  u32 ends_job, ends_block;
};

// Every thread arrives at the barriers itself, since racecheck does not follow a lane that arrives for its warp.
struct Shared {
  Tile<BLOCK_HEADS, 128> q[SIZE / 64];
  Tile<TILE, 2 * SIZE> keys[2];
  Tile<16, 128> staging[8];  // for each warp's stores
  // From a warp of one consumer to its twin in the other, which is the next to write them.
  Tile<BLOCK_HEADS, 2 * TILE> weights;
  float2 tops[128], totals[128];
  Record records[LOOKAHEAD][TILE];
  Contents found[LOOKAHEAD], decoded[2];
  Ring<LOOKAHEAD> record_ring;
  Ring<2> key_ring;
  Mbarrier q_filled, tops_given[2], weights_given[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Jobs of one token are neighbours, so they run together and share its keys in the L2.
struct Job {
  int token, split, head;

  __device__ Job(const Arguments& a, u32 index) {
    const u32 rest = a.head_blocks.quotient(index);
    head = a.head_blocks.remainder(index) * a.block_heads, split = a.splits.remainder(rest), token = a.splits.quotient(rest);
  }
};

// Two warps take the even tiles and two the odd ones. A job has at least one tile, which may be empty.
__device__ inline void find(const Arguments& a, Shared& shared) {
  const int key = threadIdx.x % TILE;
  for (u32 index = blockIdx.x, n = 0; Job(a, index).token < a.tokens; index += gridDim.x) {
    const Job job(a, index);
    const int length = last_length(a, job.token);
    for (u32 tile = job.split, ends_job = false; !ends_job; tile += a.splits.value, n++) {
      const bool mine = n % 2 == threadIdx.x / TILE;
      Record record;
      if (mine) record = locate<TILE>(a, job.token, tile, key);
      ends_job = tile + u32(a.splits.value) >= tile_count<TILE>(a, length);
      if (!mine) continue;
      const u32 present = __ballot_sync(ALL_LANES, record.exists());
      Mbarrier& filled = shared.record_ring.claim(n);
      Contents& contents = shared.found[n % LOOKAHEAD];
      shared.records[n % LOOKAHEAD][key] = record;
      if (lane_id() == 0) contents.present[key / 32] = present;
      if (key == 0) contents.ends_job = ends_job, contents.ends_block = ends_job && Job(a, index + gridDim.x).token >= a.tokens;
      filled.arrive();
      if (n >= LOOKAHEAD) {  // the decoder loads the first ones at once
        UNROLL for (int byte = 0; byte < VALUE_BYTES; byte += 128) prefetch(record.values + byte);
        prefetch(record.scales);
      }
    }
    if (const Job next(a, index + gridDim.x); next.token < a.tokens && next.head + key < a.heads) {
      const u16* query = a.q + next.token * a.q_stride + (next.head + key) * a.q_head_stride + threadIdx.x / TILE * HALF;
      UNROLL for (int i = 0; i < HALF; i += 64) prefetch(query + i);
    }
  }
}

// A thread's quarter of one key, on its way to shared memory.
struct Part {
  u32 words[VALUE_BYTES / 64][4], scales[2];

  __device__ void load(const Record record) {
    const uint2 exponents = __ldca(reinterpret_cast<const uint2*>(record.scales));
    scales[0] = exponents.x, scales[1] = exponents.y;
    UNROLL for (int i = 0; i < VALUE_BYTES / 64; i++) {
      const uint4 v = __ldca(reinterpret_cast<const uint4*>(record.values) + lane_id() % 4 + 4 * i);
      words[i][0] = v.x, words[i][1] = v.y, words[i][2] = v.z, words[i][3] = v.w;
    }
  }

  // `rows` is the tile's first atom for the key's eight rows.
  __device__ void store(u8* rows) const { small_scales(scales) ? store_as<true>(rows) : store_as<false>(rows); }

  template <bool SMALL> __device__ void store_as(u8* rows) const {
    // A quarter of the warp writes the even pieces of one row and, by the swizzle, the odd ones of the next.
    const int row = lane_id() / 4, quarter = lane_id() % 4;
    u8* line = rows + row * 128;
    UNROLL for (int g = 0; g < CODED_GROUPS; g++)
      UNROLL for (int i = 0; i < 2; i++)
        *reinterpret_cast<uint4*>(line + ((2 * quarter + i) ^ row) * 16 + g * ATOM_BYTES) =
            decode<SMALL>(words[g][2 * i], words[g][2 * i + 1], scales, g);
    UNROLL for (int i = 0; i < 2; i++)
      store_words<4>(line + ((4 * i + quarter) ^ row) * 16 + CODED_GROUPS * ATOM_BYTES, words[CODED_GROUPS + i]);
  }
};

// A warp fills 16 rows, eight at a time, and loads those of the next tile as soon as their registers are free.
__device__ inline void decode_tiles(Shared& shared, int warp) {
  const int key = warp * 16 + lane_id() / 4;
  Part parts[2];
  shared.record_ring.await(0);
  UNROLL for (int i = 0; i < 2; i++) parts[i].load(shared.records[0][key + 8 * i]);
  for (u32 n = 0;; n++) {
    const Contents contents = shared.found[n % LOOKAHEAD];
    shared.record_ring.emptied[n % LOOKAHEAD].arrive();
    Mbarrier& filled = shared.key_ring.claim(n);
    if (threadIdx.x % 128 == 0) shared.decoded[n % 2] = contents;
    parts[0].store(shared.keys[n % 2].line(warp * 16));
    if (!contents.ends_block) {
      shared.record_ring.await(n + 1);
      parts[0].load(shared.records[(n + 1) % LOOKAHEAD][key]);
    }
    parts[1].store(shared.keys[n % 2].line(warp * 16 + 8));
    filled.arrive();
    if (contents.ends_block) return;
    parts[1].load(shared.records[(n + 1) % LOOKAHEAD][key + 8]);
  }
}

// The lane, hidden from the compiler, which would keep addresses made from it in registers throughout the tiles.
__device__ inline int fresh_lane() { return opaque(lane_id()) & 31; }

__device__ inline void load_queries(const HopperArguments& h, Shared& shared, u32 index) {
  const Job job(h.common, index);
  if (job.token >= h.common.tokens) return;
  shared.q_filled.arrive_expecting(sizeof shared.q);
  copy_box(shared.q, h.q, shared.q_filled, 0, job.head, 0, job.token);
}

// A thread has rows lane / 4 and that plus 8 of its warp's 16 heads.
struct Consumer {
  const HopperArguments& h;
  const Arguments& a;
  Shared& shared;
  const int side, warp;  // which consumer, and which of its warps
  float sums[2][HALF / 4];  // in two, as ptxas wants a product to fit in the 128 registers of the launch
  pair weights[TILE / 16][4];
  float top[2], total[2];

  __device__ float& sum(int i) { return sums[i / (HALF / 4)][i % (HALF / 4)]; }

  __device__ void rescale(const float (&shrink)[2]) {
    UNROLL for (int i = 0; i < HALF / 2; i++) sum(i) *= shrink[i / 2 % 2];
  }

  // Queues the scores behind the other side's weights, if those are `applying`, and frees their buffer on the way.
  __device__ void score(float (&scores)[TILE / 2], bool applying) {
    fence_async_proxy();  // for the decoder's stores: there it would wait for the next tile's loads
    begin_products();
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
      warpgroup_mma<BF16>(scores, shared.q[k / 4].along(k % 4), shared.keys[side].along(k), k > 0);
      if (k == 5) {
        commit_products(), await_products<1>();
        if (applying) shared.key_ring.emptied[!side].arrive();
      }
    }
    commit_products(), await_products<0>(), pin(scores), pin(sums);
  }

  __device__ void give_weights(float (&scores)[TILE / 2], const Contents& contents) {
    float shrink[2];
    const float scale = a.scale;
    const int member = threadIdx.x % 128;
    if ((contents.present[0] & contents.present[1]) != ~0u)
      UNROLL for (int i = 0; i < TILE / 2; i++)
        if (!(contents.present[i / 16] >> lane_id() % 4 * 2 >> (i % 16 / 4 * 8 + i % 2) & 1)) scores[i] = negative_infinity();
    UNROLL for (int r = 0; r < 2; r++) {
      float even = scores[2 * r], odd = scores[2 * r + 1];
      UNROLL for (int j = 1; j < TILE / 8; j++) even = fmaxf(even, scores[4 * j + 2 * r]), odd = fmaxf(odd, scores[4 * j + 2 * r + 1]);
      const float best = fmaxf(top[r], quad_max(fmaxf(even, odd)) * scale);
      shrink[r] = fast_exp2(top[r] - best), top[r] = best, total[r] *= shrink[r];
    }
    shared.tops[member] = {top[0], top[1]};
    shared.tops_given[side].arrive();  // early, so that the other side has rescaled when the weights come
    pin(top);
    UNROLL for (int j = 0; j < TILE / 4; j++) {
      const float x = fast_exp2(scores[2 * j] * scale - top[j % 2]), y = fast_exp2(scores[2 * j + 1] * scale - top[j % 2]);
      total[j % 2] += x + y, weights[j / 4][j % 4] = to_pair<true>(x, y);
    }
    UNROLL for (int k = 0; k < TILE / 16; k++) store_matrices(shared.weights.at(warp * 16 + lane_id() % 16, k * 32 + lane_id() / 16 * 16), weights[k]);
    shared.totals[member] = {total[0], total[1]};
    fence_async_proxy();
    shared.weights_given[side].arrive();
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) rescale(shrink);
  }

  __device__ void take_weights(u32 n, const Contents& contents, u32 next_job) {
    const int member = threadIdx.x % 128;
    shared.tops_given[!side].wait(n / 2 % 2);
    if (contents.ends_job && member == 0) load_queries(h, shared, next_job);  // the job has all its scores
    const float2 tops = shared.tops[member];
    const float shrink[2] = {fast_exp2(top[0] - tops.x), fast_exp2(top[1] - tops.y)};
    top[0] = tops.x, top[1] = tops.y;
    if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) rescale(shrink);
    shared.weights_given[!side].wait(n / 2 % 2);
    total[0] = shared.totals[member].x, total[1] = shared.totals[member].y;
  }

  template <bool OWN> __device__ void apply_weights() {
    pin(sums);
    if (OWN) pin(weights);
    begin_products();
    const u64 first = advanced(shared.keys[OWN ? side : !side].down(0), side * 4 * ATOM_BYTES);
    UNROLL for (int k = 0; k < TILE / 16; k++)
      UNROLL for (int i = 0; i < 2; i++) {
        const u64 values = advanced(first, k * 16 * 2 * SIZE + i * 2 * ATOM_BYTES);
        if (OWN) warpgroup_mma<BF16, true>(sums[i], weights[k], values);
        else warpgroup_mma<BF16, true>(sums[i], shared.weights.along(k), values);
      }
    commit_products();
  }

  // Called in each branch: ptxas serialises all products if branches join while one that is then read is running.
  __device__ void release(u32 n) {
    await_products<0>(), pin(sums);
    shared.key_ring.emptied[n % 2].arrive();
  }

  __device__ Contents await_tile(u32 n) {
    shared.key_ring.await(n);
    return shared.decoded[n % 2];
  }

  // Takes the tiles of a job from n on, and leaves n at the last. The votes tell the compiler that n is uniform.
  __device__ void take_tiles(u32& n, u32 next_job, u32 job_parity) {
    for (;; n++) {
      const bool applying = n % 2 != side;
      if (applying) {
        const Contents contents = await_tile(n);
        take_weights(n, contents, next_job);
        apply_weights<false>();
        if (__any_sync(ALL_LANES, contents.ends_job)) return release(n);
        n++;
      }
      shared.q_filled.wait(job_parity);  // only here: the next job's queries may overtake a warp that does not score
      float scores[TILE / 2];
      const Contents contents = await_tile(n);
      score(scores, applying);
      give_weights(scores, contents);
      apply_weights<true>();
      release(n);
      if (__any_sync(ALL_LANES, contents.ends_job)) return;
    }
  }

  // Stores 128 bytes of each of the warp's rows from its staging tile, so that every line is written whole.
  __device__ void flush(int lane, u8* first_row, i64 row_bytes, int rows) {
    __syncwarp();
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = 4 * i + lane / 8, byte = lane % 8 * 16;
      const uint4 piece = *reinterpret_cast<uint4*>(shared.staging[side * 4 + warp].at(row, byte));
      if (row < rows) *reinterpret_cast<uint4*>(first_row + row * row_bytes + byte) = piece;
    }
    __syncwarp();
  }

  __device__ void write(const Job& job, const float (&sinks)[2]) {
    Tile<16, 128>& staging = shared.staging[side * 4 + warp];
    const int lane = fresh_lane(), first_head = job.head + warp * 16, rows = min(int(a.heads) - job.head, int(a.block_heads)) - warp * 16, row = lane / 4;
    if (rows <= 0) return;
    const bool writer = side == 0 && lane % 4 == 0;
    const float totals[2] = {quad_sum(total[0]), quad_sum(total[1])};
    if (a.splits.value > 1) {
      const i64 first = partial_row(a, job.token, job.split, first_head);
      UNROLL for (int r = 0; r < 2; r++)
        if (writer && row + 8 * r < rows) a.partial_stats[first + row + 8 * r] = {top[r], totals[r]};
      UNROLL for (int part = 0; part < HALF / 32; part++) {
        UNROLL for (int i = 0; i < 8; i++)
          *reinterpret_cast<float2*>(staging.at(row + i % 2 * 8, i / 2 * 32 + lane % 4 * 8)) = {sum(16 * part + 2 * i), sum(16 * part + 2 * i + 1)};
        flush(lane, reinterpret_cast<u8*>(a.partial_sums + first * SIZE + side * HALF + part * 32), 4 * SIZE, rows);
      }
    } else {
      float gain[2];
      UNROLL for (int r = 0; r < 2; r++)
        gain[r] = end_row(a, job.token, first_head + row + 8 * r, top[r], totals[r], sinks[r], writer && row + 8 * r < rows);
      UNROLL for (int part = 0; part < HALF / 64; part++) {
        UNROLL for (int k = 0; k < 4; k++) {
          const float* from = &sum(32 * part + 8 * k);
          pair pairs[4];
          UNROLL for (int i = 0; i < 4; i++) pairs[i] = to_pair<true>(from[2 * i] * gain[i % 2], from[2 * i + 1] * gain[i % 2]);
          store_matrices(staging.at(lane % 16, k * 32 + lane / 16 * 16), pairs);
        }
        flush(lane, reinterpret_cast<u8*>(out_row(a, job.token, first_head) + side * HALF + part * 64), 2 * a.out_head_stride, rows);
      }
    }
  }

  __device__ void run() {
    for (u32 index = blockIdx.x, n = 0, parity = 0; Job(a, index).token < a.tokens; index += gridDim.x, n++, parity ^= 1) {
      top[0] = top[1] = FLOOR, total[0] = total[1] = 0;
      UNROLL for (int i = 0; i < HALF / 2; i++) sum(i) = 0;
      const int head = Job(a, index).head + warp * 16 + lane_id() / 4;
      const float sinks[2] = {sink_of(a, head), sink_of(a, head + 8)};
      take_tiles(n, index + gridDim.x, parity);
      write(Job(a, index), sinks);
    }
  }
};

// No more blocks than jobs.
extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ HopperArguments h) {
  Shared& shared = tile_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.record_ring.init(TILE, 128), shared.key_ring.init(128, 256), shared.q_filled.init(1);
    for (int side = 0; side < 2; side++) shared.tops_given[side].init(128), shared.weights_given[side].init(128);
    fence_async_proxy();
    prefetch_map(h.q);
  }
  __syncthreads();
  admit_next_kernel();
  await_previous_kernel();
  const int warp = warp_id();
  if (warp < 4) {
    shrink_registers<FINDER_REGISTERS>();
    find(h.common, shared);
  } else if (warp < 8) {
    shrink_registers<DECODER_REGISTERS>();
    decode_tiles(shared, warp % 4);
  } else {
    if (threadIdx.x == 256) load_queries(h, shared, blockIdx.x);
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{h, h.common, shared, warp / 4 - 2, warp % 4}.run();
  }
}
