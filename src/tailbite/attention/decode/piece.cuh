// The tiles that come from the pages.
#pragma once
#include "attention/decode/heads.cuh"

// A piece of a request's pages.
struct Piece {
  using Stage = ::Stage<KEY_FORMAT, VALUE_FORMAT>;
  using Ring = Rings<Stage, WARPS, 4>;
  static constexpr bool CENTRING = CENTRED;
  const Arguments& a;
  Span span{a, 0};
  Tokens tokens{a, 0};
  int request, seat, length, begin, end;
  u32 table;

  __device__ Piece(const Arguments& a) : a(a) {}

  __device__ void take(Work work) {
    request = work.pieces ? work.request : -1, tokens = Tokens(a, request), length = work.length;
    span = Span(a, length, tokens.size()), table = table_start(), seat = own_seat();
    const u32 piece = blockIdx.y - work.first_piece, share = span.tiles() / u32(max(work.pieces, 1));
    const u32 rest = span.tiles() - share * work.pieces;
    begin = span.start / TILE + piece * share + min(piece, rest), end = begin + share + (piece < rest);
  }

  __device__ int own_seat() const { return CENTRED ? seat_of(a, request) : 0; }
  __device__ u32 table_start() const { return FLAT_TABLE ? __ldcg(a.table_starts + max(request, 0)) : request * int(a.table_stride); }

  __device__ int page(int tile) const {
    return tile < end ? __ldcg(a.table + min(table + u32(tile) / (PAGE_SIZE / TILE), u32(a.table_end - 1))) : 0;
  }
  __device__ bool live(int tile, int row) const { return u32(tile * TILE - span.start + row) < u32(span.stop - span.start); }
  __device__ bool sees(int position, int tile, int row) const {
    const int age = position - tile * TILE - row;
    return live(tile, row) && age >= (EXACT ? int(a.latest) : 0) && age < int(a.window);
  }

  __device__ static const u8* rows(const View& view, int stride, int tile, int page) {
    return view.at(page, 0, key_head()) + u32(tile) % (PAGE_SIZE / TILE) * (TILE * stride);
  }

  __device__ void fetch(Stage& stage, int tile, int page) const {
    const auto seen = [&](int row) { return live(tile, row); };
    stage.keys.fetch<false, KEY_STRIDE, KEY_SCALE_STRIDE>(
        rows(a.key_pages.data, KEY_STRIDE, tile, page), rows(a.key_pages.scales, KEY_SCALE_STRIDE, tile, page), seen);
    stage.values.fetch<true, VALUE_STRIDE, VALUE_SCALE_STRIDE>(
        rows(a.value_pages.data, VALUE_STRIDE, tile, page), rows(a.value_pages.scales, VALUE_SCALE_STRIDE, tile, page), seen);
  }

  // This warp's first tile, and the statistics.
  __device__ void prefetch_start() const {
    if (const u32 at = a.channels(seat, key_head(), KEY_SIZE) + threadIdx.x; CENTRED && threadIdx.x < KEY_SIZE && request >= 0)
      prefetch(a.key_mean + at), prefetch(a.key_spread + at);
    const int tile = begin + threadIdx.x / 32, row = u32(tile) % (PAGE_SIZE / TILE) * TILE + lane_id() % TILE;
    const Store& store = lane_id() < TILE ? a.key_pages : a.value_pages;
    if (const u32 found = page(tile); tile < end && found < a.pages) {
      const int bytes = lane_id() < TILE ? Stage::Keys::ROW_BYTES : Stage::Values::ROW_BYTES;
      for (int at = 0; at < bytes; at += 64) prefetch(store.data.at(found, row, key_head()) + at);
      if (store.scales.data) prefetch(store.scales.at(found, row, key_head()));
    }
  }

  __device__ void prepare(int) {}
  __device__ void complete(Stage&, int) {}
  __device__ void finish(int) {}
};
