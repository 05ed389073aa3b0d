// What the Hopper prefill kernel is given, what its blocks share, and how a batch is cut into tiles.
//
// Constants: SIZE of a head, BFLOAT16, GROUP query heads to a key head, CAPPED, EXACT, BOX rows in one copy, and
// launch.py's Shape. A tile is ROWS rows of (query, head of one group) of one request, and meets its keys in blocks of
// KEYS. With EXACT, its first blocks hold exact tokens: the request's first ones, filled up to whole boxes, and then the
// recent ones. They are numbered as if they were the keys before `begin`. A launch sums VALUES of a value's channels.
#pragma once
#include "runtime/pipeline.cuh"

constexpr int ROWS = 64 * CONSUMERS;
constexpr int ROW_BYTES = 2 * SIZE;
constexpr int WORK_STAGES = 4;
constexpr int SECTION_ROUNDS = 4;       // tiles for each block in a section of the schedule
constexpr int SOURCES = EXACT ? 4 : 2;  // keys and values, of the pages and of the exact tokens

struct Indices {
  const void* data;
  i64 wide;

  __device__ i64 operator[](i64 i) const { return wide ? static_cast<const i64*>(data)[i] : static_cast<const int*>(data)[i]; }
};

template <typename Byte> struct Rows {
  Byte* data;
  i64 row_stride, head_stride;  // in bytes

  __device__ Byte* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

struct Source {
  Rows<const u8> rows;
  i64 page_stride;
};

struct Arguments {
  TensorMap boxes[SOURCES];  // by BOX rows of one head; the heads lie along the first axis
  Source sources[SOURCES];
  Rows<const u8> q;
  Rows<u8> out, lse;
  Indices query_starts, table, starts, lengths, seats;
  i64 requests, heads;
  i64 queries;  // of each request; with query_starts, of all
  i64 least_queries;  // with query_starts, a request that has fewer is left to another kernel
  i64 length;   // where there are neither lengths nor starts
  i64 table_stride, page_size;
  i64 causal, window;
  i64 first, latest, exact_rows;
  const float *key_mean, *key_spread, *value_mean;
  double scale, soft_cap;
  const float *score_factor, *value_factor;  // each multiplies its scale, unless null
  double v_scale;
  const void* sinks;
  i64 sinks_type;  // 0 fp16, 1 bf16, 2 fp32
  u32* tickets;    // counts from 0 the tiles handed out after each block's first
};

struct Work {
  int blocks;  // 0 ends the kernel
  int seat, head;        // the seat only with EXACT
  int first_query;       // the request's first row of q
  int first_row, rows;   // where the tile starts among the request's rows, and how many those are
  int offset;            // the position of the request's first query
  int begin, stop;       // the first key of the first paged block, and the end of the paged keys that the tile sees
  int lead, recent;      // how many keys the exact blocks have room for, and the first of the recent ones
  int clear_start, clear_stop;  // every row sees these
  int live, length;      // paged keys outside these may hold anything, and so may their entries in the table
  i64 table;             // where the request starts in the table, or in unpaged keys
};

__device__ inline int first_slots(const Arguments& a) { return (int(a.first) + BOX - 1) / BOX * BOX; }

// A row of a request, in q or another tensor of [tokens, heads].
template <typename Byte> __device__ Byte* row_in(const Rows<Byte>& tensor, const Work& w, u32 row) {
  return tensor.at(w.first_query + row / GROUP, w.head * GROUP + row % GROUP);
}

struct Shared {
  Tile<KEYS, ROW_BYTES> keys[STAGES];
  Tile<KEYS, 2 * VALUES> values[STAGES];
  Tile<64, ROW_BYTES> queries[CONSUMERS][QUERY_STAGES];
  Ring<STAGES> block_rings[2];
  Ring<QUERY_STAGES> query_rings[CONSUMERS];
  Ring<WORK_STAGES> work_ring;
  Work works[WORK_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Numbers the tiles of a batch, for one warp that asks for rising numbers.
struct Schedule {
  int request = 0, passed = 0;  // the tiles of earlier requests

  // A request's first row of q and its number of queries, clamped so that bad contents cannot send a write astray.
  static __device__ int count_queries(const Arguments& a, int request, int& first) {
    const int all = a.queries;
    if (!a.query_starts.data) return first = request * all, all;
    first = min(max(int(a.query_starts[request]), 0), all);
    const int count = max(min(int(a.query_starts[request + 1]), all), first) - first;
    return count < a.least_queries ? 0 : count;
  }

  static __device__ int count_tiles(int queries) { return (queries * GROUP + ROWS - 1) / ROWS; }

  // Moves on to the request that has this tile. False if there is none.
  __device__ bool seek(const Arguments& a, int number) {
    for (int first; request < a.requests;) {
      const int mine = request + lane_id();
      const int tiles = mine < a.requests ? count_tiles(count_queries(a, mine, first)) * int(a.heads) : 0;
      int sum = tiles;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const int below = __shfl_sync(ALL_LANES, sum, lane_id() + 32 - step);
        if (lane_id() >= step) sum += below;
      }
      const bool behind = sum <= number - passed;
      const int skipped = __reduce_add_sync(ALL_LANES, int(behind));
      request += skipped, passed += __reduce_add_sync(ALL_LANES, behind ? tiles : 0);
      if (skipped < 32) return true;
    }
    return false;
  }

  // A unit is a key head of a request. Units go in sections, few enough for their keys to stay in the L2 and enough to
  // fill the card several times; within one the longest tiles come first, so that the blocks end together.
  __device__ Work find(const Arguments& a, int number) {
    Work w{};
    const bool ragged = a.query_starts.data;
    if (ragged && !seek(a, number)) return w;
    const int queries = count_queries(a, request, w.first_query), tiles = count_tiles(queries);
    const int heads = a.heads, units = ragged ? heads : heads * int(a.requests);
    if ((number -= passed) >= units * tiles) return w;
    const int full = (SECTION_ROUNDS * int(gridDim.x) + tiles - 1) / tiles, odd = units % full;
    const bool early = number < odd * tiles;  // the short section goes first
    if (!early) number -= odd * tiles;
    const int width = early ? odd : full;
    const int unit = (early ? 0 : odd) + number / width / tiles * width + number % width;
    const int owner = request + unit / heads;
    w.seat = EXACT && a.seats.data ? a.seats[owner] : owner;
    if (!ragged) w.first_query = owner * queries;
    w.head = unit % heads, w.rows = queries * GROUP, w.first_row = (tiles - 1 - number / width % tiles) * ROWS;

    w.table = a.starts.data ? a.starts[owner] : owner * a.table_stride;
    w.length = max(int(a.lengths.data ? a.lengths[owner] : a.starts.data ? a.starts[owner + 1] - w.table : a.length), 0);
    w.offset = w.length - queries;
    const int oldest = w.offset + w.first_row / GROUP, newest = min(w.offset + (w.first_row + ROWS - 1) / GROUP, w.length - 1);
    const int reach = a.window - 1;
    w.live = max(w.offset, reach) - reach;
    w.begin = (max(oldest, reach) - reach) / BOX * BOX, w.clear_start = max(newest, reach) - reach;
    w.stop = a.causal ? newest + 1 : w.length, w.clear_stop = a.causal ? oldest + 1 : w.length;
    w.blocks = max((w.stop - w.begin + KEYS - 1) / KEYS, 1);  // a tile that sees nothing still writes its rows
    if (EXACT) {
      const int first = a.first, latest = a.latest;
      w.live = max(w.live, first), w.clear_start = max(w.clear_start, first);
      w.stop -= latest, w.clear_stop -= latest, w.length -= latest;
      w.recent = max(w.clear_stop, first);
      w.lead = max((first_slots(a) + newest + KEYS - w.recent) / KEYS, 1) * KEYS;
      w.blocks = max((w.stop - w.begin + KEYS - 1) / KEYS, 1) + w.lead / KEYS;
    }
    return w;
  }
};
