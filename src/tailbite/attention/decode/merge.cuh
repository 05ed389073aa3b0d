// Joins the results of a request's parts.
#pragma once
#include "attention/decode/decode.cuh"

// The head of the parts that a block of the merge joins.
__device__ inline u32 merged_head(const Arguments& a) { return (SEVERAL ? blockIdx.z * u32(a.heads) : 0) + blockIdx.x; }

// One channel's running softmax.
struct State {
  float top, total, sum;
  __device__ void join(State other) {
    const float best = fmaxf(top, other.top), mine = fast_exp2(top - best), theirs = fast_exp2(other.top - best);
    *this = {best, total * mine + other.total * theirs, sum * mine + other.sum * theirs};
  }
};

// This thread's channel over up to MOST parts, whose loads are all in flight together.
template <int MOST> __device__ State load_parts(const Arguments& a, int first, int count) {
  const u32 at = a.part_at(merged_head(a), first);
  const float2 weight = lane_id() % MOST < count ? __ldcg(a.weights + at + lane_id() % MOST) : float2{FLOOR, 0};
  const float* from = a.sums + times(at, SIZE) + threadIdx.x;
  float sums[MOST];
  UNROLL for (int i = 0; i < MOST; i++) sums[i] = i < count ? __ldcg(from + i * SIZE) : 0;
  State state{weight.x, 0, 0};
  UNROLL for (int m = 1; m < MOST; m *= 2) state.top = fmaxf(state.top, __shfl_xor_sync(ALL_LANES, state.top, m));
  const float share = fast_exp2(weight.x - state.top);
  UNROLL for (int i = 0; i < MOST; i++) state.sum += sums[i] * __shfl_sync(ALL_LANES, share, i);
  state.total = weight.y * share;
  UNROLL for (int m = 1; m < MOST; m *= 2) state.total += __shfl_xor_sync(ALL_LANES, state.total, m);
  return state;
}

// A block for each (query head, request, query), and a thread for each channel. It starts only once `attend_parts` has awaited
// the kernel before, so all that the latter does not write can be read at once.
extern "C" __global__ void __launch_bounds__(SIZE) merge_parts(const __grid_constant__ Arguments a) {
  admit_next_kernel();
  const int request = blockIdx.y, head = blockIdx.x;
  const float mean = CENTRED ? a.value_mean[a.channels(seat_of(a, request), head / MEMBERS) + threadIdx.x] : 0;
  const float sink = SINK_KIND > 0 ? number<SINK_KIND>(a.sinks, head) * LOG2_E : 0;
  const Work work = find_work<true>(a, request, length_of(a, lane_id()));
  const Tokens tokens(a, request);
  const int token = tokens.first + (SEVERAL ? blockIdx.z : 0);
  await_previous_kernel();
  if (SEVERAL && int(blockIdx.z) >= tokens.count) return;

  State state{FLOOR, 0, 0}, recent = state;
  if (const u32 at = a.part_at(merged_head(a), a.recent_part(request)); RECENT) {
    const float2 weight = __ldcg(a.weights + at);
    recent = {weight.x, weight.y, __ldcg(a.sums + times(at, SIZE) + threadIdx.x)};
  }
  if (__any_sync(ALL_LANES, work.pieces <= 8)) {
    state = load_parts<8>(a, work.first_piece, work.pieces);
  } else {
    _Pragma("unroll 1") for (int piece = 0; __any_sync(ALL_LANES, piece < work.pieces); piece += 32)
      state.join(load_parts<32>(a, work.first_piece + piece, work.pieces - piece));
  }
  if (VALUE_FORMAT != PLAIN) state.sum = rotate(state.sum);
  if (!SEATED || work.length) state.sum += state.total * mean;  // an idle request's seat may hold NaN
  if (RECENT) state.join(recent);
  if (SINK_KIND > 0) state.join({sink, 1, 0});
  // The best key's weight is 1, so the floor only meets a query that saw nothing.
  const float result = __fdividef(state.sum, fmaxf(state.total, 0.5f)) * float(a.v_factor);
  reinterpret_cast<u16*>(a.out.at(token, head))[threadIdx.x] = to_pair<BF16>(result, 0);
  if (a.lse.data && threadIdx.x == 0)
    *reinterpret_cast<float*>(a.lse.at(token, head)) = (state.top + log2f(state.total)) * (1 / LOG2_E);
}
