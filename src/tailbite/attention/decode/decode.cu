// Attention of one query a request, or of SEVERAL, on 16-bit or packed pages and, if APPENDING, all else that a layer
// does between its projections: norms, RoPE, and the write of the new tokens. launch.py lists the constants.
// If LATENT, each query has a second part, whose product with a value joins the score.
//
// `attend_parts` has a block for each part (see decode.cuh) and each CHUNK query heads that share a key head. Its warps
// take tiles in turn, each through its own ring in shared memory. `merge_parts` joins the parts' results.
// No block reads what another stores: the new tokens are attended to from shared memory.
#include "attention/decode/merge.cuh"
#include "attention/decode/piece.cuh"
#include "attention/decode/recent.cuh"
#include "attention/decode/softmax.cuh"

// Between two steps a model's weights push everything else out of the L2, so a block that starts early prefetches. The
// kernel before may still be writing the indices then, and they are read again afterwards.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) attend_parts(const __grid_constant__ Arguments a) {
  if (const int request = blockIdx.y - a.recent_part(0); RECENT && request >= 0) {
    if (PREFETCHING) Recent::prefetch_start(a, seat_of(a, request));
    await_previous_kernel(), admit_next_kernel();
    Recent source(a, request);
    attend(a, source);
    return;
  }
  if (!PREFETCHING) await_previous_kernel(), admit_next_kernel();
  Piece source(a);
  _Pragma("unroll 1") for (bool settled = !PREFETCHING;; settled = true) {
    const int length = length_of(a, lane_id());
    source.take(find_work<false>(a, blockIdx.y, length));
    if (settled) break;
    source.prefetch_start();
    await_previous_kernel(), admit_next_kernel();
    if (SEATED) source.seat = source.own_seat();
    const bool changed = length != length_of(a, lane_id()) || source.table != source.table_start();
    if (!__any_sync(ALL_LANES, changed || int(a.requests) > 32 || (SEVERAL && a.query_starts))) break;
  }
  if (__any_sync(ALL_LANES, source.request >= 0)) attend(a, source);
}
