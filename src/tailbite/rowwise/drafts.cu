// What lies between the products of a draft layer; drafts.py defines it. 8 divides all widths.
// Constants: BF16; THREADS.
#include "rowwise/eight.cuh"

struct Norm {
  const u16* weight;
  double epsilon, offset;
};

struct Join {
  const u16 *embeddings, *states;  // [rows, width]
  u16 *kept, *joined;              // [seats, cycle + 1, width] or null, and [rows, 2 * width]
  const int *seats, *positions, *remaining;
  i64 width, cycle;
  Norm norms[2];
};

// Grid (rows, 2). The block that reads a sequence's kept state also replaces them all.
extern "C" __global__ void __launch_bounds__(THREADS) join(const Join p) {
  float(&squares)[THREADS / 32] = shared_memory<float[THREADS / 32]>();
  const int row = blockIdx.x, width = p.width, cycle = p.cycle;
  const Norm norm = blockIdx.y ? p.norms[1] : p.norms[0];
  admit_next_kernel();
  await_previous_kernel();
  const bool has_kept = blockIdx.y && p.kept, follows = has_kept && p.states;
  const int position = has_kept ? __ldcg(p.positions + row) : 0, rows = follows ? __ldcg(p.remaining + row) + 1 : 0;
  u16* const kept = has_kept ? p.kept + __ldcg(p.seats + row) * (p.cycle + 1) * width : nullptr;
  const bool is_first = has_kept && (!follows || !row || __ldcg(p.remaining + row - 1) <= 0);
  const u16* x = is_first ? kept + (position + cycle - 1) % cycle * width : (blockIdx.y ? p.states : p.embeddings) + (row - follows) * p.width;
  Eight values, weights;
  float sum = 0;
  for (int at = threadIdx.x * 8; at < width; at += THREADS * 8) {
    values.load(x + at), weights.load(norm.weight + at);
    UNROLL for (int i = 0; i < 8; i++) sum += values[i] * values[i];
  }
  squares[warp_id()] = warp_sum(sum);
  __syncthreads();
  sum = warp_sum(lane_id() < THREADS / 32 ? squares[lane_id()] : 0.f);
  const float scale = rsqrtf(sum / float(width) + float(norm.epsilon)), offset = norm.offset;
  for (int at = threadIdx.x * 8; at < width; at += THREADS * 8) {
    if (width > THREADS * 8) values.load(x + at), weights.load(norm.weight + at);
    store_eight(p.joined + (2 * row + blockIdx.y) * p.width + at, [&](int i) { return values[i] * scale * (weights[i] + offset); });
    for (int next = max(rows - cycle, 0); is_first && next < rows; next += 4) {
      Eight states[4];
      UNROLL for (int i = 0; i < 4; i++) states[i].load(p.states + (row + min(next + i, rows - 1)) * p.width + at);
      UNROLL for (int i = 0; i < 4; i++)
        if (next + i < rows) store_words<4>(kept + (position + next + i) % cycle * width + at, states[i].words);
    }
  }
}

struct Likeliest {
  const u16* logits;  // [rows, width]
  const int* tokens;  // [width]
  int* chosen;
  i64 width, stride;
};

// Grid (rows).
extern "C" __global__ void __launch_bounds__(THREADS) likeliest(const Likeliest p) {
  u32(&found)[2][THREADS / 32] = shared_memory<u32[2][THREADS / 32]>();
  admit_next_kernel();
  await_previous_kernel();
  float best = negative_infinity();
  u32 place = 0;
#pragma unroll 4
  for (int at = threadIdx.x * 8; at < int(p.width); at += THREADS * 8) {
    Eight logits;
    logits.load(p.logits + blockIdx.x * p.width + at);
    UNROLL for (int i = 0; i < 8; i++)
      if (logits[i] > best) best = logits[i], place = at + i;
  }
  u32 rank = __float_as_uint(best + 0.f), early = ~place;  // both are highest for the first of the best
  rank ^= u32(int(rank) >> 31) | 1u << 31;
  auto agree = [&] {
    const u32 highest = __reduce_max_sync(ALL_LANES, rank);
    early = __reduce_max_sync(ALL_LANES, rank == highest ? early : 0u), rank = highest;
  };
  agree();
  found[0][threadIdx.x / 32] = rank, found[1][threadIdx.x / 32] = early;
  __syncthreads();
  rank = found[0][lane_id() % (THREADS / 32)], early = found[1][lane_id() % (THREADS / 32)];
  agree();
  if (!threadIdx.x) p.chosen[blockIdx.x * p.stride] = __ldcg(p.tokens + ~early);
}
