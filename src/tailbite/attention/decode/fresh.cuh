// The new tokens of a step that is APPENDING. They are brought to shared memory, attended to from there, and written.
#pragma once
#include "attention/decode/heads.cuh"

// Even warps have the keys and odd ones the values. The last warps come first, since they have the least else to do.
struct Fresh {
  const Arguments& a;
  int warp, turn = (WARPS - 1 - warp) / 2;
  Head head = {};

  __device__ void load(Tokens tokens, int query) {
    const int token = tokens.first + query;
    if (!APPENDING || query >= tokens.size()) return;
    if (warp % 2) head.load_value(a, a.values.at(token, key_head()));
    else head.load<KEY_NORM_KIND>(a, token, a.keys.at(token, key_head()), a.key_norm);
  }

  // The token of this warp's turn has been loaded.
  __device__ void share(Tokens tokens) {
    _Pragma("unroll 1") for (int query = turn; APPENDING && query < tokens.size(); query += WARPS / 2) {
      const Head loaded = head;
      float x[GROUPS];
      if (SEVERAL) load(tokens, query + WARPS / 2);
      if (warp % 2) loaded.norm_value(x, a);
      else loaded.turn<KEY_NORM_KIND>(x, a);
      u16* to = reinterpret_cast<u16*>(shared_memory<Shared>().fresh[2 * query + warp % 2]);
      UNROLL for (int j = 0; j < GROUPS; j++)
        if (j < KEY_GROUPS || warp % 2) to[32 * j + lane_id()] = to_pair<BF16>(x[j], 0);
    }
  }

  // Puts those that belong there into a tile of plain numbers, whose row `ahead` is that of the first.
  template <typename Stage> __device__ static void insert(Stage& stage, Tokens tokens, int ahead) {
    if (!APPENDING || ahead >= TILE) return;
    const int side = lane_id() / 16;
    for (int row = max(ahead, 0); row < min(ahead + tokens.size(), TILE); row++) {
      uint4* to = reinterpret_cast<uint4*>(side ? stage.values.rows[row] : stage.keys.rows[row]);
      const uint4* from = reinterpret_cast<uint4*>(shared_memory<Shared>().fresh[2 * (row - ahead) + side]);
      UNROLL for (int first = 0; first < SIZE / 8; first += 16)
        if (const int i = first + lane_id() % 16; i < (side ? SIZE : KEY_SIZE) / 8) to[i] = from[i];
      if (!SEVERAL) break;
    }
    __syncwarp();
  }

  // The blocks of one key head share the work.
  __device__ void write(Tokens tokens, int seat) const {
    if (!APPENDING || blockIdx.x % CHUNKS) return;
    _Pragma("unroll 1") for (int query = SEVERAL ? turn * gridDim.z + blockIdx.z : turn; query < tokens.size(); query += SEVERAL ? gridDim.z * WARPS / 2 : 1) {
      if (KEY_GROUPS == GROUPS) store<GROUPS>(warp % 2, query, tokens.first + query, seat);
      else if (warp % 2) store<GROUPS>(true, query, tokens.first + query, seat);
      else store<KEY_GROUPS>(false, query, tokens.first + query, seat);
    }
  }

  template <int COUNT> __device__ void store(bool value, int query, int token, int seat) const {
    float fresh[COUNT];
    load_head<COUNT>(fresh, shared_memory<Shared>().fresh[2 * query + value]);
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
    else Tile<KEY_FORMAT, COUNT>::template write<CENTRED>(store, slot / PAGE_SIZE, slot % PAGE_SIZE, key_head(), fresh, !value);
  }
};
