// Finding and writing the records of either cache. SIZE is 512 for the key cache and 128 for the indexer's;
// ALIGNMENT is the widest access, in bytes, that the pool and the outputs allow.
#pragma once
#include "deepseek_v4/indices.cuh"
#include "runtime/fp8.cuh"
#include "runtime/warp.cuh"

constexpr bool KEYS = SIZE == 512;
constexpr int CODED = KEYS ? 448 : 128, GROUP = KEYS ? 64 : 128;
constexpr int VALUE_BYTES = KEYS ? 576 : 128, SCALE_BYTES = KEYS ? 8 : 4;
enum ScaleFormat { UE8M0, FLOAT32, MXFP8 };

template <int COUNT> __device__ void load_aligned(u32* to, const u8* from) {
  constexpr int WIDTH = COUNT * 4 < ALIGNMENT ? COUNT : ALIGNMENT / 4;
  UNROLL for (int i = 0; i < COUNT; i += WIDTH) load_words<WIDTH>(to + i, from + 4 * i);
}

template <int COUNT> __device__ void store_aligned(u8* to, const u32* from) {
  constexpr int WIDTH = COUNT * 4 < ALIGNMENT ? COUNT : ALIGNMENT / 4;
  UNROLL for (int i = 0; i < COUNT; i += WIDTH) store_words<WIDTH>(to + 4 * i, from + i);
}

struct Place { i64 block; u32 row; };

// Both are null for a record that the pool does not have.
struct Record { u8 *values, *scales; };

// Where a channel's value is in a record's values.
__device__ inline int value_offset(int channel) { return channel < CODED ? channel : 2 * channel - CODED; }

struct Pool {
  u8* data;
  i64 blocks, block_size, block_stride;

  __device__ Record record(Place place) const {
    if (place.block < 0 || place.block >= blocks) return {};
    u8* start = data + place.block * block_stride;
    return {start + place.row * VALUE_BYTES, start + u32(block_size) * VALUE_BYTES + place.row * SCALE_BYTES};
  }

  __device__ Record of_slot(i64 slot) const {
    return record({slot >> 31 ? -1 : i64(u32(slot) / u32(block_size)), u32(slot) % u32(block_size)});
  }

  // The load from the table is a step of its own, so that a caller can start others before it needs the result.
  __device__ Place find(const BlockTable& table, i64 request, i64 entry) const {
    const u32 column = u32(entry) / u32(block_size);
    return {entry >> 31 || column >= table.width ? -1 : table.at(request, column), u32(entry) % u32(block_size)};
  }
};

// Quantizes and stores a thread's COUNT neighbouring channels. Neighbouring lanes hold the rest of the entry, and the
// whole warp must call.
template <int COUNT, bool BFLOAT>
__device__ void write_record(Record record, int channel, const pair (&pairs)[COUNT / 2], int format) {
  float v[COUNT];
  u32 peak = __float_as_uint(1e-4f);
  UNROLL for (int i = 0; i < COUNT; i++) v[i] = to_float<BFLOAT>(pairs[i / 2], i % 2);
  UNROLL for (int i = 0; i < COUNT; i++) peak = max(peak, magnitude(v[i]));
  UNROLL for (int m = GROUP / COUNT / 2; m; m /= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, m));
  if (!record.values) return;

  // 448 is 1.75 * 2^8: the addition carries into the exponent exactly when the mantissa is above 1.75.
  const u32 exponent = ((peak + 0x1fffff) >> 23) - 8;
  u32 scale = format == MXFP8 ? exponent * 0x01010101 : exponent << 23;
  if (!KEYS && format == FLOAT32) {
    scale = __float_as_uint(__uint_as_float(peak) / 448.f);
    UNROLL for (int i = 0; i < COUNT; i++) v[i] /= __uint_as_float(scale);
  } else {
    UNROLL for (int i = 0; i < COUNT; i++) v[i] *= __uint_as_float((254 - exponent) << 23);
  }
  u32 codes[COUNT / 4];
  UNROLL for (int i = 0; i < COUNT; i += 4) codes[i / 4] = to_e4m3(v[i], v[i + 1], v[i + 2], v[i + 3]);

  if (channel < CODED) store_aligned<COUNT / 4>(record.values + channel, codes);
  else store_aligned<COUNT / 2>(record.values + value_offset(channel), pairs);
  if (channel % GROUP) return;
  if (KEYS) record.scales[channel / GROUP] = channel < CODED ? exponent : 0;
  else store_words<1>(record.scales, &scale);
}
