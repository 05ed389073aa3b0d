// The places of the best k scores of each row, in ascending order; of equal scores the earlier wins. A block to a row.
//
// The k-th best is found by radix selection. A long row is first thinned: of 2048 interleaved groups, the k-th
// largest maximum is at most the k-th best score, and few more than k scores reach it. Where too many do, as with
// ties, selection runs over the whole row. The winners are put in order through bitmaps.
#include "runtime/warp.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32, MOST_CANDIDATES = 4096, MOST_THINNED_K = 1536;
constexpr int WINDOW = THREADS * 4 * 32;  // places that the bitmaps cover
constexpr int BATCH = 8;                  // loads of four scores in flight

struct Arguments {
  const float* scores;
  i64 stride, capacity;
  const int *visible, *starts;
  i64 requests, first;  // the token of row 0
  int* chosen;
  i64 top_k;
};

struct Shared {
  u32 histograms[4][256], keys[MOST_CANDIDATES], places[MOST_CANDIDATES];
  uint4 above[THREADS], tied[THREADS];
  uint2 warp_counts[WARPS];
  u32 candidates;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Keys order as their scores do, with both zeros alike and NaN as -inf.
__device__ inline u32 key_of(float score) {
  const u32 bits = __float_as_uint(fmaxf(score, negative_infinity()) + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float score_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

struct Cut {
  u32 key;   // of the k-th best; with fewer than four digits, a lower bound
  u32 ties;  // how many with that key are among the best k
};

// `each(f)` calls f(key, place) for this thread's share of at least k scores.
template <int DIGITS, typename Each> __device__ Cut find_cut(Shared& shared, Each each, u32 k) {
  for (int i = threadIdx.x; i < DIGITS * 256; i += THREADS) shared.histograms[i / 256][i % 256] = 0;
  __syncthreads();
  u32 prefix = 0;
  UNROLL for (int digit = 0; digit < DIGITS; digit++) {
    const int shift = 24 - 8 * digit;
    each([&](u32 key, u32) {
      if (key >> shift >> 8 == prefix) atomicAdd(&shared.histograms[digit][key >> shift & 255], 1u);
    });
    __syncthreads();
    // Every warp finds the digit for itself. Lane 0 has the eight highest bins.
    u32 bins[8], sum = 0, found = 0;
    const int lowest = 248 - 8 * lane_id();
    load_words<8>(bins, shared.histograms[digit] + lowest);
    UNROLL for (int i = 0; i < 8; i++) sum += bins[i];
    u32 higher = sum_up_to_lane(sum) - sum;
    UNROLL for (int i = 7; i >= 0; i--) {
      if (higher < k) found = higher << 8 | (255 - lowest - i);
      higher += bins[i];
    }
    found = __reduce_max_sync(ALL_LANES, found);
    k -= found >> 8, prefix = prefix << 8 | (255 - found % 256);
  }
  return {prefix << (32 - 8 * DIGITS), k};
}

// Loads a batch of a row's quads, with NaN past the last.
__device__ inline void load_batch(float (&v)[BATCH][4], const float* row, int first, int quads) {
  UNROLL for (int i = 0; i < BATCH; i++) {
    const float none = __uint_as_float(0x7fffffff);
    float4 quad{none, none, none, none};
    if (first + i * THREADS < quads) quad = reinterpret_cast<const float4*>(row)[first + i * THREADS];
    v[i][0] = quad.x, v[i][1] = quad.y, v[i][2] = quad.z, v[i][3] = quad.w;
  }
}

// Lists the scores that may be among the best k, and says how many there are. The list holds no more than fit.
__device__ inline u32 thin(Shared& shared, const float* row, int count, u32 k) {
  const int quads = count / 4, batches = (quads + BATCH * THREADS - 1) / (BATCH * THREADS);
  float v[BATCH][4], maxima[4];
  UNROLL for (int c = 0; c < 4; c++) maxima[c] = negative_infinity();
  if (threadIdx.x == 0) shared.candidates = 0;
  for (int batch = 0; batch < batches; batch++) {
    load_batch(v, row, batch * BATCH * THREADS + threadIdx.x, quads);
    UNROLL for (int i = 0; i < BATCH * 4; i++) maxima[i % 4] = fmaxf(maxima[i % 4], v[i / 4][i % 4]);
  }
  const float least = score_of(find_cut<3>(shared, [&](auto f) { UNROLL for (int c = 0; c < 4; c++) f(key_of(maxima[c]), 0); }, k).key);

  // Backwards: the last batch is still in registers, and those before it are the likeliest to be in the L2.
  auto list = [&](u32 at, u32 place) { if (at < MOST_CANDIDATES) shared.places[at] = place; };
  for (int batch = batches - 1; batch >= 0; batch--) {
    const int first = batch * BATCH * THREADS + threadIdx.x;
    u32 hits = 0;
    UNROLL for (int i = 0; i < BATCH * 4; i++) hits |= u32(v[i / 4][i % 4] >= least) << i;
    if (batch) load_batch(v, row, first - BATCH * THREADS, quads);
    for (u32 at = hits ? atomicAdd(&shared.candidates, u32(__popc(hits))) : 0; hits; hits &= hits - 1) {
      const int i = __ffs(hits) - 1;
      list(at++, (first + i / 4 * THREADS) * 4 + i % 4);
    }
  }
  if (threadIdx.x < count % 4) list(atomicAdd(&shared.candidates, 1u), quads * 4 + threadIdx.x);
  __syncthreads();
  // Those last few were not compared, so they do not count towards k.
  return shared.candidates >= k + count % 4 ? shared.candidates : 0;
}

// `each(f, start)` has at least the scores of the window that begins at `start`.
template <typename Each> __device__ void write_in_order(Shared& shared, Each each, Cut cut, int count, int* chosen) {
  u32 above_before = 0, tied_before = 0;  // this window
  for (int start = 0; start < count; start += WINDOW) {
    shared.above[threadIdx.x] = shared.tied[threadIdx.x] = {};
    __syncthreads();
    each([&](u32 key, u32 place) {
      u32* bitmap = reinterpret_cast<u32*>(key == cut.key ? shared.tied : shared.above);
      if (key >= cut.key && place - start < WINDOW) atomicOr(bitmap + (place - start) / 32, 1u << place % 32);
    }, start);
    __syncthreads();
    u32 above[4], tied[4], own_above = 0, own_tied = 0;
    load_words<4>(above, shared.above + threadIdx.x), load_words<4>(tied, shared.tied + threadIdx.x);
    UNROLL for (int i = 0; i < 4; i++) own_above += __popc(above[i]), own_tied += __popc(tied[i]);
    const u32 running = sum_up_to_lane(own_above | own_tied << 16);
    if (lane_id() == 31) shared.warp_counts[threadIdx.x / 32] = {running & 0xffff, running >> 16};
    __syncthreads();
    const uint2 counts = lane_id() < WARPS ? shared.warp_counts[lane_id()] : uint2{};
    const bool earlier = lane_id() < threadIdx.x / 32;
    u32 ties = tied_before + __reduce_add_sync(ALL_LANES, earlier ? counts.y : 0) + (running >> 16) - own_tied;
    u32 at = above_before + __reduce_add_sync(ALL_LANES, earlier ? counts.x : 0) + (running & 0xffff) - own_above;
    at += min(ties, cut.ties);
    above_before += __reduce_add_sync(ALL_LANES, counts.x), tied_before += __reduce_add_sync(ALL_LANES, counts.y);
    UNROLL for (int i = 0; i < 4; i++)
      for (u32 left = above[i] | (ties < cut.ties ? tied[i] : 0); left; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        if (above[i] >> bit & 1 || ties++ < cut.ties) chosen[at++] = start + (threadIdx.x * 4 + i) * 32 + bit;
      }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) select_best(const __grid_constant__ Arguments a) {
  Shared& shared = shared_memory<Shared>();
  const int index = gridDim.x - 1 - blockIdx.x;  // the rows that were scored last are still in the L2
  const i64 token = a.first + index;
  admit_next_kernel();
  await_previous_kernel();
  const bool owned = !a.starts || (token >= a.starts[0] && token < a.starts[a.requests]);
  const int count = owned ? min(a.visible[token], int(a.capacity)) : 0, k = a.top_k;
  const float* row = a.scores + index * a.stride;
  int* chosen = a.chosen + token * k;
  if (count <= k) {
    for (int i = threadIdx.x; i < k; i += THREADS) chosen[i] = i < count ? i : -1;
    return;
  }

  const bool short_row = count <= MOST_CANDIDATES;
  const u32 listed = short_row ? count : k <= MOST_THINNED_K ? thin(shared, row, count, k) : 0;
  if (listed && listed <= MOST_CANDIDATES) {
    for (u32 i = threadIdx.x; i < listed; i += THREADS) {
      if (short_row) shared.places[i] = i;
      shared.keys[i] = key_of(row[shared.places[i]]);
    }
    auto each = [&](auto f, int = 0) { for (u32 i = threadIdx.x; i < listed; i += THREADS) f(shared.keys[i], shared.places[i]); };
    write_in_order(shared, each, find_cut<4>(shared, each, k), count, chosen);
  } else {
    auto each_in = [&](auto f, int start, int stop) { for (int i = start + threadIdx.x; i < stop; i += THREADS) f(key_of(row[i]), i); };
    const Cut cut = find_cut<4>(shared, [&](auto f) { each_in(f, 0, count); }, k);
    write_in_order(shared, [&](auto f, int start) { each_in(f, start, min(start + WINDOW, count)); }, cut, count, chosen);
  }
}
