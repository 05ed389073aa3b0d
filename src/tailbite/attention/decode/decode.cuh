// The arguments of decode.cu, and where a request's queries and keys lie.
#pragma once
#include "cache/tiles.cuh"
#include "runtime/mail.cuh"

constexpr int THREADS = 32 * WARPS, GROUPS = VALUE_GROUPS;
constexpr int SIZE = 32 * GROUPS, KEY_SIZE = 32 * KEY_GROUPS;  // of a value and of a key, which is shorter only if LATENT
constexpr int MOST_QUERIES = SEVERAL ? 16 : 1, CHUNKS = SEVERAL ? 1 : MEMBERS / CHUNK;  // of a request; along blockIdx.x

// [tokens, heads, size] with strides in bytes, below 2^32.
struct Rows {
  u8* data;
  i64 row_stride, head_stride;
  __device__ u8* at(int token, int head) const { return data + times(token, row_stride) + times(head, head_stride); }
};

struct Arguments {
  Rows q, out, lse, keys, values, cos, sin;
  const void *query_norm, *key_norm, *sinks;
  Store key_pages, value_pages;
  View exact_keys, exact_values;
  const int *table, *table_starts, *lengths, *slots, *exact_slots;
  i64 table_stride, table_end, pages, exact_pages, exact_rows, first, latest, window, requests, heads, budget;
  const float *key_mean, *key_spread, *value_mean;
  double key_gain, value_gain, eps, scale, v_factor, soft_cap;
  Mailbox* boxes;  // [depth, posters, chunks, LETTERS]
  i64 posters, apart;  // how many pieces may post their result, and whether `merge_pieces` collects it
  const int* seats;
  i64 last_seat;
  const void* value_norm;
  Rows value_q;
  const int* query_starts;  // or null, if each request has `queries`
  i64 queries, tokens;  // the most of a request, and those of all

  __device__ u32 channels(int seat, int key_head, int size = SIZE) const { return (seat * (u32(heads) / MEMBERS) + key_head) * size; }
};

// A request's rows of q. If SEVERAL, a block has the CHUNK (query, head of one group) pairs that blockIdx.z counts.
struct Tokens {
  int first, count;

  // Clamped, so that bad contents cannot send a write past the output.
  __device__ Tokens(const Arguments& a, int request) : first(request), count(1) {
    if (!SEVERAL) return;
    request = max(request, 0), count = a.queries, first = request * count;
    if (!a.query_starts) return;
    first = min(max(__ldcg(a.query_starts + request), 0), int(a.tokens));
    count = min(max(min(__ldcg(a.query_starts + request + 1), int(a.tokens)), first) - first, count);
  }

  __device__ int size() const { return SEVERAL ? count : 1; }
  __device__ bool has(int member) const { return !SEVERAL || int(blockIdx.z) * CHUNK + member < count * MEMBERS; }
  __device__ int query(int member) const { return SEVERAL ? min(int((blockIdx.z * CHUNK + member) / MEMBERS), count - 1) : 0; }
  __device__ static u32 head(int member, u32 chunk) { return SEVERAL ? chunk * MEMBERS + (blockIdx.z * CHUNK + member) % MEMBERS : chunk * CHUNK + member; }
};

// The positions that any of a request's queries reads from the pages. For dividing the batch, the last query's do.
struct Span {
  int start, stop;
  __device__ Span(const Arguments& a, int length, int queries = 1)
      : start(max(int(a.first), length - (queries - 1) - int(a.window))), stop(max(length - int(a.latest), start)) {}
  __device__ int tiles() const { return stop > start ? u32(stop - 1) / TILE - u32(start) / TILE + 1 : 0; }
};

__device__ inline int length_of(const Arguments& a, int request) {
  return request < int(a.requests) ? max(__ldcg(a.lengths + request), 0) : 0;
}

// A request's page of exact tokens and row of statistics. Clamped, since a prefetch may read a stale index.
__device__ inline int seat_of(const Arguments& a, int request) {
  return SEATED ? min(u32(__ldcg(a.seats + max(request, 0))), u32(a.last_seat)) : request;
}

__device__ inline int key_head() { return blockIdx.x / CHUNKS; }

// KIND: 1 for fp16, 2 for bf16, 3 for fp32. A warp waits for a load only when it converts the bits.
template <int KIND = 1 + BF16> __device__ u32 bits_at(const void* array, int i) {
  return KIND == 3 ? static_cast<const u32*>(array)[i] : static_cast<const u16*>(array)[i];
}
template <int KIND = 1 + BF16> __device__ float number(u32 bits) { return KIND == 3 ? __uint_as_float(bits) : to_float<KIND == 2>(bits); }
template <int KIND = 1 + BF16> __device__ float number(const void* array, int i) { return number<KIND>(bits_at<KIND>(array, i)); }
