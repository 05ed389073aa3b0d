// Insertion and gathering. A thread moves 16 bytes of each of ROWS rows, and starts all its loads before it uses one.
#include "deepseek_v4/caches/records.cuh"

constexpr int PIECES = SIZE / 8;  // threads to a row of 16-bit values

// The thread's i-th row, among those of the given block, when LANES threads share a row.
template <int LANES> __device__ i64 row_of(u32 block, int i) {
  return (i64(block) * ROWS + i) * (THREADS / LANES) + threadIdx.x / LANES;
}

struct Insertion {
  Pool pool;
  const u16* rows;
  i64 row_stride, count;
  Indices slots;
  i64 format;
};

extern "C" __global__ void __launch_bounds__(THREADS) insert(const __grid_constant__ Insertion a) {
  admit_next_kernel();
  await_previous_kernel();
  const int channel = threadIdx.x % PIECES * 8;
  pair pairs[ROWS][4];
  i64 slots[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) {
    const i64 row = row_of<PIECES>(blockIdx.x, i), loaded = min(row, a.count - 1);
    load_words<4>(pairs[i], a.rows + loaded * a.row_stride + channel);
    slots[i] = a.slots[loaded] | -i64(row != loaded);
  }
  UNROLL for (int i = 0; i < ROWS; i++) write_record<8, !HALF>(a.pool.of_slot(slots[i]), channel, pairs[i], a.format);
}

struct KeyGather {
  Pool pool;
  BlockTable table;
  Indices lengths, counts;
  u8* out;
  i64 request_stride, row_stride, room, blocks_per_request;  // strides in bytes
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_keys(const __grid_constant__ KeyGather a) {
  if (!KEYS) return;  // each cache has one of the two gathers
  admit_next_kernel();
  await_previous_kernel();
  const u32 request = blockIdx.x / u32(a.blocks_per_request), part = blockIdx.x % u32(a.blocks_per_request);
  const i64 count = a.counts[request], first = a.lengths[request] - count, rows = min(count, a.room);
  if (row_of<PIECES>(part, 0) >= rows) return;
  const int channel = threadIdx.x % PIECES * 8;

  Place places[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++)
    places[i] = a.pool.find(a.table, request, first + min(row_of<PIECES>(part, i), rows - 1));
  u32 words[ROWS][4] = {}, exponents[ROWS] = {};
  UNROLL for (int i = 0; i < ROWS; i++) {
    const Record record = a.pool.record(places[i]);
    if (!record.values) continue;
    load_aligned<2>(words[i], record.values + value_offset(channel));
    if (channel < CODED) exponents[i] = record.scales[channel / GROUP];
    else load_aligned<2>(words[i] + 2, record.values + value_offset(channel) + 8);
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    const float scale = __uint_as_float(exponents[i] << 23);
    pair values[4];
    UNROLL for (int j = 0; j < 4; j++) {
      const pair two = from_e4m3(words[i][j / 2], j % 2);
      values[j] = channel < CODED ? to_pair<true>(to_float(two) * scale, to_float(two, true) * scale) : words[i][j];
    }
    const i64 row = row_of<PIECES>(part, i);
    if (row < rows) store_aligned<4>(a.out + request * a.request_stride + row * a.row_stride + 2 * channel, values);
  }
}

struct IndexerGather {
  Pool pool;
  BlockTable table;
  Indices starts;
  i64 requests;
  u8 *codes, *scales;
  i64 code_stride, scale_stride, room;  // strides in bytes
};

extern "C" __global__ void __launch_bounds__(THREADS) gather_codes(const __grid_constant__ IndexerGather a) {
  if (KEYS) return;
  admit_next_kernel();
  await_previous_kernel();
  constexpr int LANES = VALUE_BYTES / 16;
  const int offset = threadIdx.x % LANES * 16;
  const i64 rows = min(a.starts[a.requests], a.room);
  if (row_of<LANES>(blockIdx.x, 0) >= rows) return;

  Place places[ROWS];
  bool wanted[ROWS];
  i64 request = 0, start = 0, end = 0;
  UNROLL for (int i = 0; i < ROWS; i++) {
    const i64 row = row_of<LANES>(blockIdx.x, i);
    if (i == 0 || (row >= end && row < rows)) {
      request = last_starting_by(row, a.requests, [&](int r) { return a.starts[r]; });
      start = a.starts[request], end = a.starts[request + 1];
    }
    wanted[i] = row >= start && row < rows;
    places[i] = a.pool.find(a.table, request, wanted[i] ? row - start : -1);
  }
  u32 codes[ROWS][4] = {}, scales[ROWS] = {};
  UNROLL for (int i = 0; i < ROWS; i++) {
    const Record record = a.pool.record(places[i]);
    if (!record.values) continue;
    load_aligned<4>(codes[i], record.values + offset);
    if (!offset) load_words<1>(scales + i, record.scales);
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    const i64 row = row_of<LANES>(blockIdx.x, i);
    if (!wanted[i]) continue;
    store_aligned<4>(a.codes + row * a.code_stride + offset, codes[i]);
    if (!offset) store_words<1>(a.scales + row * a.scale_stride, scales + i);
  }
}
