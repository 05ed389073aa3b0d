// How a batch is divided among blocks. Each block works that out for itself, so no grid depends on a length.
//
// A request's paged keys are cut into pieces, as many as its share of the batch earns out of `budget`, and at least one.
// The pieces of all requests are numbered in a row by blockIdx.y. A request's last one also has its exact tokens.
#pragma once
#include "attention/decode/decode.cuh"

struct Work {
  int request, length, pieces, last;  // `last` is the number of the request's last piece. No pieces: no work

  __device__ int rank() const { return pieces ? last - blockIdx.y : 0; }  // how many follow this block's
};

// `rate` is in pieces a tile. A piece has at least a tile for each warp, or only the exact tokens.
__device__ inline int count_pieces(int tiles, float rate) { return max(min(int(tiles * rate), (tiles + WARPS - 1) / WARPS + EXACT), 1); }

// The request that has piece blockIdx.y or, BY_REQUEST, that has this number. Lane l passes the length of request l.
template <bool BY_REQUEST = false> __device__ Work find_work(const Arguments& a, int length) {
  constexpr int AT_ONCE = 8;
  const int requests = a.requests, number = blockIdx.y;
  int most = Span(a, length).tiles(), own = 0;
  float total = most;
  _Pragma("unroll 1") for (int base = 32; base < requests; base += 32 * AT_ONCE) {
    int lengths[AT_ONCE];
    own = length_of(a, number);
    UNROLL for (int i = 0; i < AT_ONCE; i++) lengths[i] = length_of(a, base + 32 * i + lane_id());
    UNROLL for (int each : lengths) total += Span(a, each).tiles(), most = max(most, Span(a, each).tiles());
  }
  // A batch too large for the sum is not cut at all.
  const u32 tiles = __reduce_add_sync(ALL_LANES, u32(fminf(total, 0x1p26f)));
  const float rate = tiles < 1 << 26 ? __fdividef(int(a.budget) * 1.00001f, max(tiles, 1u)) : 0;
  // A large batch of like lengths has one piece a request, and needs no search.
  if (requests > 32 && count_pieces(__reduce_max_sync(ALL_LANES, most), rate) == 1) return {number, own, number < requests, number};

  _Pragma("unroll 1") for (int base = 0, passed = 0; base < requests; base += 32) {
    const int next = length_of(a, base + 32 + lane_id());
    const int pieces = base + lane_id() < requests ? count_pieces(Span(a, length).tiles(), rate) : 0;
    const int all = __reduce_add_sync(ALL_LANES, pieces);
    if (BY_REQUEST ? base + 32 > number : passed + all > number) {
      int end = pieces;
      UNROLL for (int m = 1; m < 32; m *= 2) {
        const int earlier = __shfl_sync(ALL_LANES, end, lane_id() + 32 - m);
        if (lane_id() >= m) end += earlier;
      }
      const int lane = BY_REQUEST ? number - base : __popc(__ballot_sync(ALL_LANES, passed + end <= number));
      const auto of_lane = [&](int value) { return __shfl_sync(ALL_LANES, value, lane); };
      return {base + lane, of_lane(length), of_lane(pieces), passed + of_lane(end) - 1};
    }
    passed += all, length = next;
  }
  return {};
}

// A piece's tiles, counted from the first of the request.
struct Share {
  static constexpr int EXACT_TILES = EXACT ? 2 * WARPS : 0;  // take as long as the exact tokens
  int begin, end;

  __device__ Share(Work work, int tiles) {
    const u32 others = max(work.pieces - 1, 0);
    const int last = max(int(u32(tiles + EXACT_TILES) / (others + 1)) - EXACT_TILES, 0);
    const u32 piece = others - work.rank(), even = u32(tiles - last) / max(others, 1u), rest = tiles - last - even * others;
    begin = work.rank() ? piece * even + min(piece, rest) : tiles - last;
    end = work.rank() ? begin + even + (piece < rest) : tiles;
  }
};
