// What the kernels of sparse attention share: finding and decoding a key, ending a row, and merging splits.
//
// A token's keys come in tiles: those of the first set's indices, then those of the second's. A block takes up to 64
// heads of one token, and every `splits`-th tile. Scores are in units of log2.
#pragma once
#include "runtime/pipeline.cuh"

constexpr int SIZE = 512, GROUP = 64, CODED_GROUPS = 7, CODED_BYTES = 448, VALUE_BYTES = 576;
constexpr int BLOCK_HEADS = 64;

// Divides numbers below 2^31 by a multiplication. Made by gpu.py.
struct Divisor {
  i64 value;
  u32 multiplier, shift;
  __device__ u32 quotient(u32 n) const { return u64(n) * multiplier >> shift; }
  __device__ u32 remainder(u32 n) const { return n - quotient(n) * u32(value); }
};

struct KeySet {
  const u8* pool;
  i64 block_stride, blocks;
  Divisor block_size;
  const int* indices;
  i64 index_stride, width;
  const int *lengths, *table;
  i64 table_stride, table_rows, table_width;
  const int* requests;
  Divisor tokens_each;
};

struct Arguments {
  KeySet sets[2];
  const u16* q;
  i64 q_stride, q_head_stride;
  u16* out;
  i64 out_stride, out_head_stride;
  float* lse;
  const float* sinks;
  float* partial_sums;    // [tokens, splits, heads, SIZE], not normalised
  float2* partial_stats;  // [tokens, splits, heads]: the largest score, and the sum of the weights below it
  i64 tokens, heads, block_heads;
  Divisor head_blocks, splits;
  double scale;
};

// What a missing key is read from, so that no load needs a condition.
__device__ const uint4 NOTHING[VALUE_BYTES / 16] = {};

struct alignas(16) Record {
  const u8 *values, *scales;
  __device__ bool exists() const { return values != scales; }
};

__device__ inline int stated_length(const KeySet& set, int token) { return set.lengths ? set.lengths[token] : int(set.width); }

// The length of a token's last set, for `tile_count`. Apart from it, so that the load need not be awaited at once.
__device__ inline int last_length(const Arguments& a, int token) {
  return a.sets[1].width ? stated_length(a.sets[1], token) : stated_length(a.sets[0], token);
}

template <int TILE> __device__ u32 tiles_of(int keys) { return (u32(keys) + TILE - 1) / TILE; }

template <int TILE> __device__ u32 tile_count(const Arguments& a, int last_length) {
  const int first = a.sets[0].width, second = a.sets[1].width;
  return tiles_of<TILE>(second ? first : 0) + tiles_of<TILE>(max(0, min(last_length, second ? second : first)));
}

__device__ inline Record locate_in(const KeySet& set, int token, u32 column) {
  const int index = column < u32(set.width) ? set.indices[token * set.index_stride + column] : -1;
  const int length = stated_length(set, token);
  const u32 request = set.requests ? set.requests[token] : set.tokens_each.quotient(token);
  u32 block = set.block_size.quotient(index);
  const u32 place = set.block_size.remainder(index);
  bool exists = (index >= 0) & (int(column) < length);
  if (set.table) {
    exists &= (request < set.table_rows) & (block < set.table_width);
    if (exists) block = set.table[request * set.table_stride + block];
  }
  if (!exists | (block >= set.blocks)) return {reinterpret_cast<const u8*>(NOTHING), reinterpret_cast<const u8*>(NOTHING)};
  const u8* start = set.pool + block * set.block_stride;
  return {start + place * VALUE_BYTES, start + (u32(set.block_size.value) * VALUE_BYTES + place * 8)};
}

template <int TILE> __device__ Record locate(const Arguments& a, int token, u32 tile, int key) {
  const u32 first_tiles = tiles_of<TILE>(a.sets[0].width);
  if (tile < first_tiles) return locate_in(a.sets[0], token, tile * TILE + key);
  return locate_in(a.sets[1], token, (tile - first_tiles) * TILE + key);
}

// Whether a key's seven scales are at most 2^7, as they are for values up to 57344.
__device__ inline bool small_scales(const u32 (&scales)[2]) {
  auto large = [](u32 bytes) { return ((bytes & 0x7f7f7f7f) + 0x79797979) & bytes; };
  return !((large(scales[0]) | (large(scales[1]) & 0xffffff)) & 0x80808080);
}

// Eight codes times their group's scale, exactly, as bf16. Moved into bf16's fields, a code is 2^-120 times its value.
// A scale's byte is a bf16's exponent field, and a SMALL one has room for those 120.
template <bool SMALL> __device__ uint4 decode(u32 first, u32 second, const u32 (&scales)[2], int group) {
  const pair scale = __byte_perm(scales[group / 4], 0, 0x4040 + 0x101 * (group % 4)) * 128 + (SMALL ? 0x3c003c00 : 0);
  auto two = [&](u32 codes, bool high) {
    const pair moved = widen_signed_bytes(codes, high) * 16 & 0x87f087f0;
    return mul_bfloat_pair(SMALL ? moved : mul_bfloat_pair(moved, 0x7b807b80), scale);
  };
  return {two(first, false), two(first, true), two(second, false), two(second, true)};
}

__device__ inline float sink_of(const Arguments& a, int head) {
  return a.sinks && head < a.heads ? a.sinks[head] : negative_infinity();
}

// The factor that normalises a row's sums. One thread of the row is its `writer`, and stores the LSE.
__device__ inline float end_row(const Arguments& a, int token, int head, float top, float total, float sink, bool writer) {
  sink = __fmul_rn(sink, LOG2_E);
  const float best = fmaxf(top, sink), share = fast_exp2(top - best);
  const float whole = total * share + (sink == best ? 1.f : fast_exp2(sink - best));
  if (writer && a.lse) a.lse[token * a.heads + head] = (best + log2f(whole)) * (1 / LOG2_E);
  return whole == 0 ? 0 : __fdividef(share, whole);
}

__device__ inline i64 partial_row(const Arguments& a, int token, int split, int head) {
  return (token * a.splits.value + split) * a.heads + head;
}

__device__ inline u16* out_row(const Arguments& a, int token, int head) {
  return a.out + token * a.out_stride + head * a.out_head_stride;
}

// A block for each token and head, and a thread for four columns.
extern "C" __global__ void __launch_bounds__(SIZE / 4) merge_splits(const __grid_constant__ Arguments a) {
  constexpr int STEP = 5;  // loads in flight
  const int token = blockIdx.x / u32(a.heads), head = blockIdx.x % u32(a.heads);
  admit_next_kernel();
  await_previous_kernel();
  const float sink = sink_of(a, head);
  float top = FLOOR, total = 0, sums[4] = {};
  for (int first = 0; first < a.splits.value; first += STEP) {
    float2 stats[STEP];
    float4 parts[STEP];
    UNROLL for (int i = 0; i < STEP; i++) {
      const i64 row = partial_row(a, token, min(first + i, int(a.splits.value) - 1), head);
      stats[i] = a.partial_stats[row], parts[i] = reinterpret_cast<const float4*>(a.partial_sums + row * SIZE)[threadIdx.x];
    }
    UNROLL for (int i = 0; i < STEP; i++) {
      const float best = fmaxf(top, stats[i].x), shrink = fast_exp2(top - best);
      const float share = first + i < a.splits.value ? fast_exp2(stats[i].x - best) : 0;
      const float part[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
      top = best, total = total * shrink + stats[i].y * share;
      UNROLL for (int j = 0; j < 4; j++) sums[j] = sums[j] * shrink + part[j] * share;
    }
  }
  const float gain = end_row(a, token, head, top, total, sink, threadIdx.x == 0);
  UNROLL for (int j = 0; j < 4; j++) sums[j] *= gain;
  reinterpret_cast<uint2*>(out_row(a, token, head))[threadIdx.x] = to_pairs<true>(sums);
}
