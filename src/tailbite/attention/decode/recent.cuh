// The tiles that come from the exact tokens.
#pragma once
#include "attention/decode/fresh.cuh"

// A request's first and latest tokens, end to end.
struct Recent {
  using Stage = ::Stage<PLAIN, PLAIN>;
  using Ring = Rings<Stage, SEVERAL ? 4 : 3, 1>;
  static constexpr bool CENTRING = false;
  const Arguments& a;
  Tokens tokens;
  int seat, length, skipped, count, begin = 0, end;  // skipped: the keys between the first tokens and the latest

  __device__ Recent(const Arguments& a, Tokens tokens, int seat, int length) : a(a), tokens(tokens), seat(seat), length(length) {
    skipped = max(length - (tokens.size() - 1) - int(a.latest) - int(a.first), 0);
    count = length - skipped, end = (count + TILE - 1) / TILE;
  }

  __device__ int key(int tile, int row) const { return tile * TILE + row + (tile * TILE + row < int(a.first) ? 0 : skipped); }
  __device__ int page(int) const { return seat; }
  __device__ bool live(int tile, int row) const { return key(tile, row) < length && key(tile, row) >= length - (tokens.size() - 1) - int(a.window); }
  __device__ bool sees(int position, int tile, int row) const {
    const int age = position - key(tile, row);
    return age >= 0 && age < int(a.window) && (key(tile, row) < int(a.first) || age < int(a.latest));
  }

  __device__ int ring_row(int key) const {
    const int first = a.first;
    return key < first ? key : first + u32(key - first) % u32(a.exact_rows - first);
  }

  __device__ void fetch(Stage& stage, int tile, int page) const {
    const int wanted_row = live(tile, lane_id() % TILE) ? ring_row(key(tile, lane_id() % TILE)) : -1;
    const int at = lane_id() % 8 * 16;
    const u8 *keys = a.exact_keys.at(page, 0, key_head()) + at, *values = a.exact_values.at(page, 0, key_head()) + at;
    UNROLL for (int first = 0; first < TILE; first += 4) {
      const int row = first + lane_id() / 8, from = __shfl_sync(ALL_LANES, wanted_row, row);
      const u8 *key = keys + times(max(from, 0), a.exact_keys.row_stride), *value = values + times(max(from, 0), a.exact_values.row_stride);
      UNROLL for (int on = 0; on < 2 * SIZE; on += 128) {
        if (on < 2 * KEY_SIZE) copy_or_clear<16>(&stage.keys.rows[row][at + on], key + on, from >= 0);
        copy_or_clear<16>(&stage.values.rows[row][at + on], value + on, from >= 0);
      }
    }
  }

  __device__ void prefetch_start() const {
    _Pragma("unroll 1") for (int i = threadIdx.x; i < 2 * min(count, int(a.exact_rows)); i += THREADS) {
      const u8* row = (i % 2 ? a.exact_values : a.exact_keys).at(seat, ring_row(key(0, i / 2)), key_head());
      UNROLL for (int group = 0; group < GROUPS; group++)
        if (i % 2 || group < KEY_GROUPS) prefetch(row + 64 * group);
    }
  }

  __device__ void complete(Stage& stage, int tile) const { Fresh::insert(stage, tokens, count - tokens.size() - tile * TILE); }
};
