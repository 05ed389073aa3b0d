// The compressor: pooling, RMSNorm, RoPE, quantization and insertion. A block makes an entry, a thread four channels.
//
// Each channel is a running softmax that takes the entry's tokens one by one, in order. The state between calls is just
// that softmax, for the SERIES entries that are open, so where a call ends cannot change a bit.
#include "deepseek_v4/caches/records.cuh"
#include "deepseek_v4/rotary.cuh"

constexpr int CHANNELS = 4, THREADS = SIZE / CHANNELS;
constexpr int SERIES = RATIO == 4 ? 2 : 1;  // the groups of tokens that an entry pools, each through its own columns

struct Compression {
  Pool pool;
  BlockTable table;
  Indices lengths, starts, state_rows;  // the last two may be null
  i64 requests, tokens;
  const u8 *values, *gates;
  i64 value_stride, gate_stride;  // in bytes
  const float *bias, *weight, *frequencies;
  float* state;  // [rows, SERIES, 3, SIZE]: entry j is kept in place j % SERIES
  i64 state_count;
  double eps;
};

// A request's part of the call: its positions from `begin` to `end` lie in the rows from `row` on.
struct Span { i64 row; int begin, end; };

__device__ inline void load_four(float (&to)[4], const float* from) {
  const float4 v = *reinterpret_cast<const float4*>(from);
  to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}

__device__ inline void store_four(float* to, const float (&v)[4]) {
  *reinterpret_cast<float4*>(to) = float4{v[0], v[1], v[2], v[3]};
}

struct Softmax {
  float peak[CHANNELS], total[CHANNELS], sum[CHANNELS];

  __device__ void clear() {
    // A finite start lets a gate of -inf weigh nothing. No float32 is lower.
    UNROLL for (int c = 0; c < CHANNELS; c++) peak[c] = -3.4028235e38f, total[c] = sum[c] = 0;
  }

  __device__ void load(const float* from) { load_four(peak, from), load_four(total, from + SIZE), load_four(sum, from + 2 * SIZE); }
  __device__ void store(float* to) const { store_four(to, peak), store_four(to + SIZE, total), store_four(to + 2 * SIZE, sum); }

  __device__ void add(int c, float gate, float value) {
    const float smaller = fast_exp2(fabsf(gate - peak[c]) * -1.442695f);
    if (gate > peak[c]) total[c] = fmaf(total[c], smaller, 1), sum[c] = fmaf(sum[c], smaller, value), peak[c] = gate;
    else total[c] += smaller, sum[c] = fmaf(smaller, value, sum[c]);
  }
};

// Takes in COUNT members of an entry from `first` on, which lie in the rows from `row` on. All loads start at once.
template <int COUNT> __device__ void take(const Compression& a, Softmax& s, u32 first, i64 row) {
  Floats<CHANNELS> v[COUNT], z[COUNT];
  const auto column = [&](int i) { return (SERIES == 1 ? 0 : (first + i) / RATIO * SIZE) + threadIdx.x * CHANNELS; };
  UNROLL for (int i = 0; i < COUNT; i++) {
    v[i].load(a.values + (row + i) * a.value_stride + column(i) * ITEM_BYTES);
    z[i].load(a.gates + (row + i) * a.gate_stride + column(i) * ITEM_BYTES);
  }
  UNROLL for (int i = 0; i < COUNT; i++) {
    float bias[CHANNELS];
    load_four(bias, a.bias + (first + i) % RATIO * SERIES * SIZE + column(i));
    UNROLL for (int c = 0; c < CHANNELS; c++) s.add(c, z[i][c] + bias[c], v[i][c]);
  }
}

// Takes in the members of `entry` that the span holds, after those that `saved` has from earlier calls.
__device__ inline Softmax pool(const Compression& a, Span span, int entry, const float* saved) {
  constexpr int MEMBERS = SERIES * RATIO, MOST = DEPTH < MEMBERS ? DEPTH : MEMBERS;
  const int origin = (entry + 1 - SERIES) * RATIO, stop = min(span.end - origin, MEMBERS);
  const i64 row = span.row + origin - span.begin;
  Softmax s;
  if (max(origin, 0) >= span.begin) s.clear();
  else s.load(saved);
  _Pragma("unroll 1") for (int member = max(span.begin - origin, 0); member < stop;) {
    if (member % MOST || member + MOST > stop) take<1>(a, s, member, row + member), member++;
    else take<MOST>(a, s, u32(member) % MEMBERS / MOST * MOST, row + member), member += MOST;
  }
  return s;
}

__device__ inline void finish(const Compression& a, const Softmax& s, int entry, Place place) {
  const int channel = threadIdx.x * CHANNELS;
  float y[CHANNELS], weight[CHANNELS], squares = 0;
  load_four(weight, a.weight + channel);
  UNROLL for (int c = 0; c < CHANNELS; c++) y[c] = __fdividef(s.sum[c], s.total[c]);
  UNROLL for (int c = 0; c < CHANNELS; c++) squares = fmaf(y[c], y[c], squares);
  squares = warp_sum(squares);
  if (THREADS > 32) {
    float(&partial)[4] = shared_memory<float[4]>();
    partial[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = partial[0] + partial[1] + partial[2] + partial[3];
  }
  const float scale = rsqrtf(fmaf(squares, 1.f / SIZE, float(a.eps)));
  UNROLL for (int c = 0; c < CHANNELS; c++) y[c] = y[c] * scale * weight[c];
  pair pairs[CHANNELS / 2];
  UNROLL for (int c = 0; c < CHANNELS; c += 2) {
    if (channel >= SIZE - ROPE) turn(y[c], y[c + 1], entry * RATIO, a.frequencies[(channel + c - (SIZE - ROPE)) / 2]);
    pairs[c / 2] = to_pair<true>(y[c], y[c + 1]);
  }
  write_record<CHANNELS, true>(a.pool.record(place), channel, pairs, UE8M0);
}

// Request r has the blocks from start / RATIO + r * SERIES on, which is enough however its tokens fall into groups.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) compress(const __grid_constant__ Compression a) {
  const u32 even_share = u32(a.tokens) / u32(a.requests);
  const auto start = [&](int r) { return a.starts.data ? a.starts[r] : i64(r) * even_share; };
  const auto first_block = [&](int r) { return start(r) / RATIO + i64(r) * SERIES; };
  const int request = last_starting_by(blockIdx.x, a.requests, first_block);
  const i64 row = start(request), stop = start(request + 1), length = a.lengths[request];
  const i64 worker = blockIdx.x - first_block(request), state_row = a.state_rows.data ? a.state_rows[request] : request;
  if (row < 0 || stop <= row || stop > a.tokens || length < stop - row || length > MAX_LENGTH) return;
  if (worker < 0 || state_row < 0 || state_row >= a.state_count) return;

  const Span span{row, int(length - (stop - row)), int(length)};
  const int entry = span.begin / RATIO + worker, first_open = span.end / RATIO;
  float* saved = a.state + (state_row * SERIES + entry % SERIES) * 3 * SIZE + threadIdx.x * CHANNELS;
  if (entry < first_open) {
    const Place place = a.pool.find(a.table, request, entry);
    finish(a, pool(a, span, entry, saved), entry, place);
  }
  // Only a request's first SERIES entries read the state. The thread that read a place is the one that writes it anew.
  if (worker < SERIES) pool(a, span, first_open + (entry + first_open) % SERIES, saved).store(saved);
}
