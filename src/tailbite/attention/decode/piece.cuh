// The tiles that come from the pages.
#pragma once
#include "attention/decode/fresh.cuh"
#include "attention/decode/work.cuh"

// A piece of a request's pages.
struct Piece {
  using Stage = ::Stage<KEY_FORMAT, VALUE_FORMAT>;
  using Ring = Rings<Stage, WARPS, 4>;
  static constexpr bool CENTRING = CENTRED;
  const Arguments& a;
  const Stage::Keys::Reader<false, KEY_STRIDE, KEY_SCALE_STRIDE> keys{a.key_pages, key_head()};
  const Stage::Values::Reader<true, VALUE_STRIDE, VALUE_SCALE_STRIDE> values{a.value_pages, key_head()};
  Span span{a, 0};
  Tokens tokens{a, 0};
  Work work;
  int seat, length, begin, end;
  u32 table;

  __device__ Piece(const Arguments& a) : a(a) {}

  __device__ void take(Work found) {
    work = found.pieces ? found : Work{}, tokens = Tokens(a, work.request), length = work.length;
    span = Span(a, length, tokens.size()), table = table_start(), seat = own_seat();
    const Share share(work, span.tiles());
    begin = span.start / TILE + share.begin, end = span.start / TILE + share.end;
  }

  __device__ int own_seat() const { return CENTRED || EXACT ? seat_of(a, work.request) : 0; }
  __device__ u32 table_start() const { return FLAT_TABLE ? __ldcg(a.table_starts + work.request) : work.request * int(a.table_stride); }

  __device__ int page(int tile) const {
    return tile < end ? __ldcg(a.table + min(table + u32(tile) / (PAGE_SIZE / TILE), u32(a.table_end - 1))) : 0;
  }
  __device__ bool live(int tile, int row) const { return u32(tile * TILE - span.start + row) < u32(span.stop - span.start); }
  __device__ bool sees(int position, int tile, int row) const {
    const int age = position - tile * TILE - row;
    return live(tile, row) && age >= int(a.latest) && age < int(a.window);
  }

  __device__ void fetch(Stage& stage, int tile, int page) const {
    const auto seen = [&](int row) { return live(tile, row); };
    keys.fetch(stage.keys, page, u32(tile) % (PAGE_SIZE / TILE), seen), values.fetch(stage.values, page, u32(tile) % (PAGE_SIZE / TILE), seen);
  }

  // A warp's first tile, and the statistics.
  __device__ void prefetch_start(int warp) const {
    if (const u32 i = 16 * threadIdx.x; CENTRED && i < SIZE) {
      const u32 at = a.channels(seat, key_head(), KEY_SIZE) + i % KEY_SIZE;
      prefetch(a.key_mean + at), prefetch(a.key_spread + at), prefetch(a.value_mean + a.channels(seat, key_head()) + i);
    }
    const Store& store = lane_id() < TILE ? a.key_pages : a.value_pages;
    const int bytes = lane_id() < TILE ? Stage::Keys::ROW_BYTES : Stage::Values::ROW_BYTES;
    const int tile = begin + warp, row = u32(tile) % (PAGE_SIZE / TILE) * TILE + lane_id() % TILE;
    if (const u32 found = page(tile); tile < end && found < a.pages) {
      const u8* data = store.data.at(found, row, key_head());
      UNROLL for (int at = 0; at < sizeof(Stage) / TILE; at += 64)
        if (at < bytes) prefetch(data + at);
      if (lane_id() < TILE ? Stage::Keys::PACKED : Stage::Values::PACKED) prefetch(store.scales.at(found, row, key_head()));
    }
  }

  // Without exact tokens, the pages that are appended to are plain.
  __device__ bool needs_fresh() const { return APPENDING && (work.rank() == 0 || (SEVERAL && !EXACT && end * TILE > length - tokens.size())); }
  __device__ void complete(Stage& stage, int tile) const {
    if (!EXACT) Fresh::insert(stage, tokens, length - tokens.size() - tile * TILE);
  }
};
