// Sparse attention for any card from sm_80. Constants: ALIGNED (both caches allow 16-byte loads) and SHARED_BYTES.
//
// A warp keeps 16 heads by 256 dimensions of the queries and of the sums in registers. The two warps of the same
// heads add their halves of the scores through shared memory, and each then takes the same softmax.
#include "deepseek_v4/sparse/sparse.cuh"

constexpr int THREADS = 256, TILE = 32, HALF = SIZE / 2;
constexpr int STRETCH = 32;  // tiles that are located at once

using KeyTile = Tile<TILE, 2 * SIZE>;

struct Shared {
  KeyTile keys[2];
  float4 scores[THREADS / 32][TILE / 8][32];
  Record records[STRETCH * TILE];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

template <int COUNT> __device__ void load_stored(u32* to, const u8* from) {
  if (ALIGNED) load_words<COUNT>(to, from);
  else UNROLL for (int i = 0; i < COUNT; i++) load_words<1>(to + i, from + 4 * i);
}

// A thread's eighth of one key, on its way from the cache to shared memory.
struct Part {
  u32 codes[CODED_GROUPS][2], plain[4], scales[2];

  __device__ void load(const Record* tile) {
    const Record record = tile[threadIdx.x / 8];
    const int chunk = threadIdx.x % 8;
    load_stored<2>(scales, record.scales);
    UNROLL for (int g = 0; g < CODED_GROUPS; g++) load_stored<2>(codes[g], record.values + g * GROUP + chunk * 8);
    load_stored<4>(plain, record.values + CODED_BYTES + chunk * 16);
  }

  __device__ void store(KeyTile& keys) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    UNROLL for (int g = 0; g < CODED_GROUPS; g++)
      *reinterpret_cast<uint4*>(keys.at(row, chunk * 16) + g * ATOM_BYTES) = decode<false>(codes[g][0], codes[g][1], scales, g);
    store_words<4>(keys.at(row, chunk * 16) + CODED_GROUPS * ATOM_BYTES, plain);
  }
};

// A lane's row for loading the i-th 16 keys by the j-th 16 dimensions of a half.
__device__ inline const u8* square(KeyTile& keys, int side, int i, int j) {
  return keys.at(lane_id() % 16, j % 4 * 32 + lane_id() / 16 * 16) + side * 4 * ATOM_BYTES + (i * 16 * 2 * SIZE + j / 4 * ATOM_BYTES);
}

// A thread has rows lane / 4 and that plus 8 of its warp's heads.
struct Rows {
  pair q[HALF / 16][4];
  float sums[HALF / 8][4] = {}, top[2] = {FLOOR, FLOOR}, total[2] = {};

  __device__ void score(float (&scores)[TILE / 8][4], KeyTile& keys, int side) const {
    UNROLL for (int k = 0; k < HALF / 16; k++)
      UNROLL for (int n = 0; n < TILE / 16; n++) {
        pair b[4];
        load_matrices(b, square(keys, side, n, k));
        mma<true>(scores[2 * n], q[k], b[0], b[2]);
        mma<true>(scores[2 * n + 1], q[k], b[1], b[3]);
      }
  }

  // Bit i of `present` says that the tile has a key i.
  __device__ void accumulate(float (&scores)[TILE / 8][4], u32 present, float scale, KeyTile& keys, int side) {
    pair weights[TILE / 16][4];
    present >>= lane_id() % 4 * 2;
    UNROLL for (int r = 0; r < 2; r++) {
      float best = negative_infinity();
      UNROLL for (int i = 0; i < TILE / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        if (!(present >> (i / 2 * 8 + i % 2) & 1)) score = negative_infinity();
        best = fmaxf(best, score);
      }
      best = fmaxf(top[r], quad_max(best) * scale);
      const float shrink = fast_exp2(top[r] - best);
      top[r] = best, total[r] *= shrink;
      UNROLL for (int n = 0; n < HALF / 8; n++) sums[n][2 * r] *= shrink, sums[n][2 * r + 1] *= shrink;
      UNROLL for (int n = 0; n < TILE / 8; n++) {
        const float x = fast_exp2(scores[n][2 * r] * scale - best), y = fast_exp2(scores[n][2 * r + 1] * scale - best);
        total[r] += x + y, weights[n / 2][n % 2 * 2 + r] = to_pair<true>(x, y);
      }
    }
    UNROLL for (int k = 0; k < TILE / 16; k++)
      UNROLL for (int n = 0; n < HALF / 16; n++) {
        pair b[4];
        load_transposed(b, square(keys, side, k, n));
        mma<true>(sums[2 * n], weights[k], b[0], b[1]);
        mma<true>(sums[2 * n + 1], weights[k], b[2], b[3]);
      }
  }

  __device__ void write(const Arguments& a, int token, int split, int first_head, int column) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const int head = first_head + 8 * r;
      const float sum = quad_sum(total[r]);
      if (head >= a.heads) continue;
      if (a.splits.value > 1) {
        const i64 row = partial_row(a, token, split, head);
        if (column == 0) a.partial_stats[row] = {top[r], sum};
        float2* to = reinterpret_cast<float2*>(a.partial_sums + row * SIZE + column);
        UNROLL for (int n = 0; n < HALF / 8; n++) to[4 * n] = {sums[n][2 * r], sums[n][2 * r + 1]};
      } else {
        const float gain = end_row(a, token, head, top[r], sum, sink_of(a, head), column == 0);
        pair* to = reinterpret_cast<pair*>(out_row(a, token, head) + column);
        UNROLL for (int n = 0; n < HALF / 8; n++) to[4 * n] = to_pair<true>(sums[n][2 * r] * gain, sums[n][2 * r + 1] * gain);
      }
    }
  }
};

// Grid: (tokens, blocks of heads, splits).
extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.x, split = blockIdx.z, warp = warp_id(), side = warp % 2;
  const int warp_head = blockIdx.y * int(a.block_heads) + warp / 2 * 16, head = warp_head + lane_id() / 4;
  const int column = side * HALF + lane_id() % 4 * 2;
  const bool busy = warp_head < a.heads && warp / 2 * 16 < a.block_heads;
  admit_next_kernel();
  await_previous_kernel();

  Rows rows;
  UNROLL for (int r = 0; r < 2; r++) {
    const u16* from = a.q + token * a.q_stride + min(head + 8 * r, int(a.heads) - 1) * a.q_head_stride + column;
    UNROLL for (int i = 0; i < HALF / 8; i++) rows.q[i / 2][i % 2 * 2 + r] = *reinterpret_cast<const pair*>(from + 8 * i);
  }

  const int splits = a.splits.value, tiles = a.splits.quotient(tile_count<TILE>(a, last_length(a, token)) + splits - 1 - split);
  for (int first = 0; first < tiles; first += STRETCH) {
    const int count = min(STRETCH, tiles - first);
    for (int tile = warp; tile < count; tile += THREADS / 32)
      shared.records[tile * TILE + lane_id()] = locate<TILE>(a, token, (first + tile) * splits + split, lane_id());
    __syncthreads();
    Part part;
    part.load(shared.records);
    for (int tile = 0; tile < count; tile++) {
      part.store(shared.keys[tile % 2]);
      part.load(shared.records + min(tile + 1, count - 1) * TILE);
      const u32 present = __ballot_sync(ALL_LANES, shared.records[tile * TILE + lane_id()].exists());
      __syncthreads();
      KeyTile& keys = shared.keys[tile % 2];
      float scores[TILE / 8][4] = {};
      if (busy && present) rows.score(scores, keys, side);
      UNROLL for (int n = 0; n < TILE / 8; n++) shared.scores[warp][n][lane_id()] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
      __syncthreads();
      UNROLL for (int n = 0; n < TILE / 8; n++) {
        const float4 other = shared.scores[warp ^ 1][n][lane_id()];
        scores[n][0] += other.x, scores[n][1] += other.y, scores[n][2] += other.z, scores[n][3] += other.w;
      }
      if (busy && present) rows.accumulate(scores, present, float(a.scale), keys, side);
    }
  }
  if (busy) rows.write(a, token, split, head, column);
}
