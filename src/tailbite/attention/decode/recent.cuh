// The tiles that come from the exact tokens and the new ones, and the write of the latter.
#pragma once
#include "attention/decode/heads.cuh"

// A request's first and latest tokens, end to end. Even warps bring the new keys and odd ones the values.
struct Recent {
  using Stage = ::Stage<PLAIN, PLAIN>;
  using Ring = Rings<Stage, SEVERAL ? 4 : 3, 1>;
  static constexpr bool CENTRING = false;
  const Arguments& a;
  Tokens tokens;
  int seat, length, skipped, count, begin = 0, end;  // skipped: the keys between the first tokens and the latest
  Head fresh;

  __device__ Recent(const Arguments& a, int request)
      : a(a), tokens(a, request), seat(seat_of(a, request)), length(length_of(a, request)) {
    skipped = max(length - (EXACT ? tokens.size() - 1 : 0) - int(a.latest) - int(a.first), 0);
    count = length - skipped, end = (count + TILE - 1) / TILE;
  }

  __device__ int key(int tile, int row) const { return tile * TILE + row + (tile * TILE + row < int(a.first) ? 0 : skipped); }
  __device__ int page(int) const { return seat; }
  __device__ bool live(int tile, int row) const { return key(tile, row) < length && key(tile, row) >= length - (tokens.size() - 1) - int(a.window); }
  __device__ bool sees(int position, int tile, int row) const {
    const int age = position - key(tile, row);
    return age >= 0 && age < int(a.window) && (key(tile, row) < int(a.first) || age < int(a.latest));
  }

  __device__ void fetch(Stage& stage, int tile, int page) const {
    const int first = a.first, own = key(tile, lane_id() % TILE);
    const int ring_row = own < first ? own : first + u32(own - first) % u32(a.exact_rows - first);
    const int wanted_row = EXACT && live(tile, lane_id() % TILE) ? ring_row : -1;
    constexpr int ACROSS = SIZE < 256 ? SIZE / 8 : 32;
    const int at = lane_id() % ACROSS * 16;
    const u8 *keys = a.exact_keys.at(page, 0, key_head()) + at, *values = a.exact_values.at(page, 0, key_head()) + at;
    UNROLL for (int i = 0; i < TILE; i += 32 / ACROSS) {
      const int row = i + lane_id() / ACROSS, from = __shfl_sync(ALL_LANES, wanted_row, row);
      UNROLL for (int on = 0; on < 2 * SIZE; on += 16 * ACROSS) {
        if (KEY_SIZE == SIZE || at + on < 2 * KEY_SIZE)
          copy_or_clear<16>(&stage.keys.rows[row][at + on], keys + on + times(max(from, 0), a.exact_keys.row_stride), from >= 0);
        copy_or_clear<16>(&stage.values.rows[row][at + on], values + on + times(max(from, 0), a.exact_values.row_stride), from >= 0);
      }
    }
  }

  __device__ static void prefetch_start(const Arguments& a, int seat) {
    if (CENTRED && threadIdx.x < SIZE) prefetch(a.value_mean + a.channels(seat, key_head()) + threadIdx.x);
    for (int i = threadIdx.x; EXACT && i < int(a.exact_rows) * GROUPS; i += 32 * WARPS) {
      prefetch(a.exact_keys.at(seat, i / GROUPS, key_head()) + i % KEY_GROUPS * 64);
      prefetch(a.exact_values.at(seat, i / GROUPS, key_head()) + i % GROUPS * 64);
    }
  }

  __device__ void prepare(int warp) {
    if (APPENDING && !SEVERAL && warp >= WARPS - 2) bring(warp, 0);
    for (int query = warp / 2; APPENDING && SEVERAL && query < tokens.count; query += WARPS / 2) bring(warp, query);
  }

  __device__ void bring(int warp, int query) {
    const int token = tokens.first + query;
    if (warp % 2) load_value(fresh, a, a.values.at(token, key_head()));
    else load_turned<KEY_NORM_KIND>(fresh, a, token, a.keys.at(token, key_head()), a.key_norm);
    UNROLL for (int j = 0; j < GROUPS; j++)
      if (j < KEY_GROUPS || warp % 2) reinterpret_cast<u16*>(shared_memory<Shared>().fresh[2 * query + warp % 2])[32 * j + lane_id()] = to_pair<BF16>(fresh[j], 0);
  }

  __device__ void complete(Stage& stage, int tile) const {
    if (!APPENDING || (!SEVERAL && tile != end - 1)) return;
    if (!SEVERAL) insert(stage, (count - 1) % TILE, 0);
    const int ahead = count - tokens.size() - tile * TILE;  // the tile's row for the first new token
    for (int row = max(ahead, 0); SEVERAL && row < min(ahead + tokens.count, TILE); row++) insert(stage, row, row - ahead);
    __syncwarp();
  }

  __device__ static void insert(Stage& stage, int row, int query) {
    const int side = lane_id() / 16;
    uint4* to = reinterpret_cast<uint4*>(side ? stage.values.rows[row] : stage.keys.rows[row]);
    for (int i = lane_id() % 16; i < (side ? SIZE : KEY_SIZE) / 8; i += 16) to[i] = reinterpret_cast<uint4*>(shared_memory<Shared>().fresh[2 * query + side])[i];
  }

  __device__ void finish(int warp) {
    if (APPENDING && !SEVERAL && warp >= WARPS - 2 && blockIdx.x % CHUNKS == 0) keep(warp, tokens.first);
    for (int query = (blockIdx.z * WARPS + warp) / 2; APPENDING && SEVERAL && query < tokens.count; query += gridDim.z * WARPS / 2) {
      load_head<GROUPS>(fresh, shared_memory<Shared>().fresh[2 * query + warp % 2]);
      keep(warp, tokens.first + query);
    }
  }

  __device__ void keep(int warp, int token) {
    if (KEY_GROUPS == GROUPS) store<GROUPS>(warp % 2, token);
    else if (warp % 2) store<GROUPS>(true, token);
    else store<KEY_GROUPS>(false, token);
  }

  template <int COUNT> __device__ void store(bool value, int token) {
    const int slot = a.slots[token], exact_slot = EXACT ? a.exact_slots[token] : -1;
    float mean[COUNT], spread[COUNT] = {};
    if (CENTRED) load_head<COUNT, 3>(mean, (value ? a.value_mean : a.key_mean) + a.channels(seat, key_head(), 32 * COUNT));
    if (CENTRED && COUNT == KEY_GROUPS) load_head<COUNT, 3>(spread, a.key_spread + a.channels(seat, key_head(), KEY_SIZE));
    if (const u32 rows = a.exact_rows; exact_slot >= 0 && exact_slot / rows < a.exact_pages)
      Tile<PLAIN, COUNT>::write({value ? a.exact_values : a.exact_keys}, exact_slot / rows, exact_slot % rows, key_head(), fresh);
    UNROLL for (int j = 0; j < COUNT * CENTRED; j++)
      fresh[j] = __fdividef(fresh[j] - mean[j], value ? 1 : spread[j]) * float(value ? a.value_gain : a.key_gain);
    if (!__any_sync(ALL_LANES, slot >= 0 && slot / PAGE_SIZE < a.pages)) return;
    const Store& store = value ? a.value_pages : a.key_pages;
    if (KEY_FORMAT != VALUE_FORMAT && value) Tile<VALUE_FORMAT, COUNT>::write(store, slot / PAGE_SIZE, slot % PAGE_SIZE, key_head(), fresh);
    else Tile<KEY_FORMAT, COUNT>::write(store, slot / PAGE_SIZE, slot % PAGE_SIZE, key_head(), fresh);
  }
};
