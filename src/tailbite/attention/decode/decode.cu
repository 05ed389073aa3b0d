// Attention of one query a request, or of SEVERAL, on 16-bit or packed pages and, if APPENDING, all else that a layer
// does between its projections: norms, RoPE, and the write of the new tokens. launch.py lists the constants.
// If LATENT, each query has a second part, whose product with a value joins the score.
//
// A block has one piece of a request (see work.cuh), for CHUNK query heads that share a key head.
// No block reads the pages that another writes: the new tokens are attended to from shared memory.
#include "attention/decode/merge.cuh"
#include "attention/decode/piece.cuh"
#include "attention/decode/recent.cuh"
#include "attention/decode/softmax.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attend_pieces(const __grid_constant__ Arguments a) {
  const int warp = warp_id();
  Piece piece(a);
  Pass<Piece> pages;
  Queries queries;
  Fresh fresh{a, warp};

  // Between two steps a model's weights push everything else out of the L2, so a block of a small batch that starts early
  // prefetches. The kernel before may still be writing the indices then, and they are read again beside the queries.
  bool early = PREFETCHING && int(a.requests) <= 32;
  if (!early) await_previous_kernel(), admit_next_kernel();
  _Pragma("unroll 1") for (;; early = false) {
    const int length = length_of(a, lane_id());
    piece.take(find_work(a, length));
    if (early) {
      if (EXACT && piece.work.pieces && piece.work.rank() == 0) Recent(a, piece.tokens, piece.seat, piece.length).prefetch_start();
      if (piece.work.pieces) piece.prefetch_start(warp), Head::prefetch_norms(a);
      await_previous_kernel(), admit_next_kernel();
      if (SEVERAL && a.query_starts) continue;
    }
    pages.look_up(piece, warp), queries.load(a, piece.tokens, piece.seat, warp);
    if (piece.needs_fresh()) fresh.load(piece.tokens, fresh.turn);
    if (!early) break;
    const bool changed = (length != length_of(a, lane_id())) | (piece.table != piece.table_start()) | (piece.seat != piece.own_seat());
    if (!__any_sync(ALL_LANES, changed)) break;
  }
  const Work work = piece.work;
  const Tokens tokens = piece.tokens;
  if (!__any_sync(ALL_LANES, work.pieces && tokens.has(0))) return;
  const bool last = __any_sync(ALL_LANES, work.rank() == 0), has_pages = __any_sync(ALL_LANES, piece.begin < piece.end);

  // The exact tokens come first, and use the same rings as the pages.
  const Recent recent(a, tokens, piece.seat, piece.length);
  Pass<Recent> exact;
  Letters exact_results;
  if (EXACT && last) exact.look_up(recent, warp), exact.start(recent, warp);
  else pages.start(piece, warp);
  queries.turn(a, warp);
  if (__any_sync(ALL_LANES, piece.needs_fresh())) fresh.share(tokens);
  if (EXACT && last) {
    queries.share<Recent>(a, warp), __syncthreads();
    exact.run(a, recent, warp), __syncthreads();
    each_letter(tokens, warp, [&](int letter) { exact_results[letter] = join_warps<Recent::Ring>(letter).packed(); });
    if (has_pages) __syncthreads(), pages.start(piece, warp);
  }
  if (has_pages || !EXACT) queries.share<Piece>(a, warp), __syncthreads();
  if (last) fresh.write(tokens, piece.seat);
  if (has_pages) pages.run(a, piece, warp), __syncthreads();

  each_letter(tokens, warp, [&](int letter) {
    const Boxes boxes(a, work, blockIdx.x, letter);
    const int first = Boxes::AT_ONCE * work.rank() + 1;
    State state;
    if (has_pages) state = restored(join_warps<Piece::Ring>(letter), a, letter, piece.seat);
    if (EXACT && last) state.join({State::of(exact_results[letter])});
    if (__any_sync(ALL_LANES, !a.apart && first < work.pieces)) boxes.collect(state, first, 1, work.pieces);
    if (last && !a.apart) store_output(a, state, letter, tokens, blockIdx.x);
    else boxes[work.rank()].post(state.packed());
  });
}
