// The gated delta rule, a token at a time: all that lies between a layer's two products.
// Grid (value heads, sequences). A block holds its head's matrix in registers: a warp has some rows, a lane some columns.
// Constants: KEY, VALUE, TAPS and GROUP; TYPE of the tokens and GATE_TYPE; WEIGHTS if it works out the gates; THREADS.
// Each sequence brings one token, unless they are PROMPTS. Those need LOGS (see log.py), and it takes their last `undo`.
#include "runtime/warp.cuh"

enum { FP32, FP16, BF16 };
constexpr int WARPS = THREADS / 32, CHANNELS = 2 * KEY + VALUE, OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int WIDTH = VALUE % 4 ? 1 : 4, RUNS = (VALUE + 32 * WIDTH - 1) / (32 * WIDTH), COLUMNS = RUNS * WIDTH;
constexpr int ROWS = (KEY + WARPS - 1) / WARPS, OWN_OUTPUTS = (VALUE + THREADS - 1) / THREADS;
constexpr int RECORD = CHANNELS + KEY + VALUE + 1;  // see rule.py
constexpr float UNIT_EPSILON = 1e-6f;

struct View {
  const void* data;
  i64 outer, inner;  // the strides of the first two axes

  template <int KIND> __device__ float at(int i, int j, int column) const {
    const i64 index = i * outer + j * inner + column;
    if constexpr (KIND == FP32) return __ldcg((const float*)data + index);
    else return to_float<KIND == BF16>(__ldcg((const u16*)data + index));
  }
  __device__ const u16* row(int i, int j) const { return (const u16*)data + i * outer + j * inner; }
};

struct Arguments {
  View q, k, v, z;  // [rows, key heads, n]
  View b, a;        // [rows, key heads, GROUP], or as WEIGHTS [key heads, GROUP, hidden]
  const u16 *x, *x_weight;  // with WEIGHTS: [rows, hidden], and the weight of its norm or null
  i64 x_stride, hidden;
  double x_epsilon, x_offset;
  const float *convolution, *rates, *biases, *norm_weight;  // see rule.py for these and the states
  double epsilon;
  float *matrices, *recent;
  const int *lengths, *seats;
  void* out;  // [rows, heads, VALUE]
#if LOGS
  float* records;
  int* settled;
  i64 undo;
  const int* starts;  // with PROMPTS, as is the next
  i64 settles;        // only to bring the states of prompts with more than `undo` tokens up to their first
#endif
};

struct Shared {
  float sums[2][WARPS][RUNS * 32 * WIDTH];  // each warp's share of k'S and q'S
  float mixed[CHANNELS];                    // q, k and v after the convolution
  float gains[VALUE];                       // the norm's weight times the SiLU of z
  float gates[3][WARPS];                    // each warp's share of b, a and the squares of x
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
__device__ inline float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }
__device__ inline int column_of(int i) { return (i / WIDTH * 32 + lane_id()) * WIDTH + i % WIDTH; }

__device__ inline void store_output(void* out, i64 index, float value) {
  if constexpr (TYPE == FP32) ((float*)out)[index] = value;
  else ((u16*)out)[index] = to_pair<TYPE == BF16>(value, 0.f);
}

__device__ inline void prefetch_bytes(const void* start, int count) {
#pragma unroll 1
  for (int at = threadIdx.x * 128; at < count; at += THREADS * 128) prefetch((const u8*)start + at);
}

// This thread's share of b and a, before the norm's scale, and of the squares that give that scale.
__device__ inline void multiply_gates(const Arguments& p, int row, int head, float (&sums)[3]) {
  const u16 *b = p.b.row(head / GROUP, head % GROUP), *a = p.a.row(head / GROUP, head % GROUP);
  const float offset = p.x_weight ? float(p.x_offset) : 1.f;
  auto number = [](const uint4& v, int i) {
    return to_float<GATE_TYPE == BF16>(i < 4 ? uint2{v.x, v.y} : uint2{v.z, v.w}, i % 4);
  };
#pragma unroll 2
  for (int at = threadIdx.x * 8; at < int(p.hidden); at += THREADS * 8) {
    const uint4 x = __ldcg((const uint4*)(p.x + row * p.x_stride + at));
    const uint4 weight = p.x_weight ? __ldg((const uint4*)(p.x_weight + at)) : uint4{};
    const uint4 of_b = __ldg((const uint4*)(b + at)), of_a = __ldg((const uint4*)(a + at));
    UNROLL for (int i = 0; i < 8; i++) {
      const float value = number(x, i), weighted = value * (number(weight, i) + offset);
      sums[0] += weighted * number(of_b, i), sums[1] += weighted * number(of_a, i), sums[2] += value * value;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS > 256 || PROMPTS ? 1 : 2) advance(const Arguments p) {
  Shared& memory = shared_memory<Shared>();
  const int head = blockIdx.x, key_head = head / GROUP, member = head % GROUP;
  int row = blockIdx.y;
  const int warp = warp_id(), lane = lane_id();
  const float* taps = p.convolution + head * TAPS * CHANNELS;
  i64 out = (i64(row) * gridDim.x + head) * VALUE;
  admit_next_kernel();
  // The seat is only a hint until the wait is over. A prefetch of a wrong address does no harm.
  if (row < EARLY_ROWS) {
    const i64 likely = i64(__ldcg(p.seats + row)) * gridDim.x + head;
    prefetch_bytes(p.matrices + likely * KEY * VALUE, 4 * KEY * VALUE);
    prefetch_bytes(p.recent + likely * (TAPS - 1) * CHANNELS, 4 * (TAPS - 1) * CHANNELS);
    prefetch_bytes(taps, 4 * TAPS * CHANNELS);
#if LOGS
    prefetch_bytes(p.records + likely * p.undo * RECORD, 4 * p.undo * RECORD), prefetch_bytes(p.settled + likely, 4);
#endif
    if (WEIGHTS) prefetch_bytes(p.b.row(key_head, member), 2 * p.hidden), prefetch_bytes(p.a.row(key_head, member), 2 * p.hidden);
  }
  const float rate = __ldg(p.rates + head), bias = __ldg(p.biases + head);
  auto own_output = [](int i) { return min(i * THREADS + int(threadIdx.x), VALUE - 1); };
  float gains[OWN_OUTPUTS];
  UNROLL for (int i = 0; i < OWN_OUTPUTS; i++) gains[i] = __ldg(p.norm_weight + own_output(i));
  await_previous_kernel();

  const int length = __ldcg(p.lengths + row);
  const i64 place = i64(__ldcg(p.seats + row)) * gridDim.x + head;
#if LOGS
  const int undo = p.undo, count = PROMPTS ? __ldcg(p.starts + row + 1) - __ldcg(p.starts + row) : 1;
  const bool settles = PROMPTS && p.settles;
  if (count <= (settles ? undo : 0)) return;
  int position = length - (settles ? count : min(count, undo));
  if (PROMPTS) row = __ldcg(p.starts + row + 1) - (length - position), out = (i64(row) * gridDim.x + head) * VALUE;
  const int settled = __ldcg(p.settled + place), kept = settles ? position : max(settled, length - undo);
  auto record_of = [&](int token) { return p.records + (place * undo + token % undo) * RECORD; };
#endif
  if (!length) {
    for (int i = threadIdx.x; i < VALUE; i += THREADS) store_output(p.out, out + i, 0.f);
    return;
  }
  // All loads are under way before the first is used.
  float *matrix = p.matrices + place * KEY * VALUE, *recent = p.recent + place * (TAPS - 1) * CHANNELS;
  float window[OWN_CHANNELS][TAPS], weights[OWN_CHANNELS][TAPS], z[OWN_OUTPUTS], gates[3] = {};
  UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
    const int c = min(i * THREADS + int(threadIdx.x), CHANNELS - 1);
    const View view = c < KEY ? p.q : c < 2 * KEY ? p.k : p.v;
    window[i][TAPS - 1] = view.at<TYPE>(row, key_head, c < 2 * KEY ? c % KEY : member * VALUE + c - 2 * KEY);
    UNROLL for (int t = 0; t < TAPS - 1; t++) window[i][t] = __ldcg(recent + t * CHANNELS + c);
    UNROLL for (int t = 0; t < TAPS; t++) weights[i][t] = __ldg(taps + t * CHANNELS + c);
  }
  u32 state[ROWS][COLUMNS] = {};
  auto each_run = [&](auto action) {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int i = 0; i < COLUMNS; i += WIDTH)
        if ((KEY % WARPS == 0 || r * WARPS + warp < KEY) && (VALUE % (32 * WIDTH) == 0 || column_of(i) < VALUE))
          action(&state[r][i], matrix + (r * WARPS + warp) * VALUE + column_of(i));
  };
  each_run([](u32* held, const float* stored) { load_words<WIDTH>(held, stored); });
  float keys[ROWS], change[COLUMNS];  // the latter with the key's scale
  auto apply_change = [&](float decay) {
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int i = 0; i < COLUMNS; i++)
        state[r][i] = __float_as_uint(decay * __uint_as_float(state[r][i]) + keys[r] * change[i]);
  };
  auto store_matrix = [&] { each_run([](const u32* held, float* stored) { store_words<WIDTH>(stored, held); }); };

#if LOGS
  auto own_channel = [](int i) { return min(i * THREADS + int(threadIdx.x), CHANNELS - 1); };
  auto shift = [&](int i, float input) {
    UNROLL for (int t = 0; t < TAPS - 1; t++) window[i][t] = t < TAPS - 2 ? window[i][t + 1] : input;
  };
  auto replay = [&](int first, int stop) {
#pragma unroll 1
    for (int token = first; token < stop; token++) {
      const float *record = record_of(token), *key = record + CHANNELS;
      UNROLL for (int i = 0; i < OWN_CHANNELS; i++) shift(i, __ldcg(record + own_channel(i)));
      UNROLL for (int r = 0; r < ROWS; r++) keys[r] = KEY % WARPS == 0 || r * WARPS + warp < KEY ? __ldcg(key + r * WARPS + warp) : 0.f;
      UNROLL for (int i = 0; i < COLUMNS; i++) change[i] = column_of(i) < VALUE ? __ldcg(key + KEY + column_of(i)) : 0.f;
      apply_change(__ldcg(record + RECORD - 1));
    }
  };
  bool is_first = true;
  do {
#endif
    UNROLL for (int i = 0; i < OWN_OUTPUTS; i++) z[i] = p.z.at<TYPE>(row, key_head, member * VALUE + own_output(i));
    if constexpr (WEIGHTS) {
      multiply_gates(p, row, head, gates);
      UNROLL for (int i = 0; i < 3; i++) memory.gates[i][warp] = warp_sum(gates[i]);
    } else {
      gates[0] = p.b.at<GATE_TYPE>(row, key_head, member), gates[1] = p.a.at<GATE_TYPE>(row, key_head, member);
    }
#if LOGS
    if (is_first) {
      replay(settled, kept);
      if (settled < kept) store_matrix();
      UNROLL for (int i = 0; i < OWN_CHANNELS; i++)
        UNROLL for (int t = 0; t < TAPS - 1; t++)
          if (i * THREADS + threadIdx.x < CHANNELS) recent[t * CHANNELS + own_channel(i)] = window[i][t];
      replay(kept, position);
    }
    if (settles) {
      __syncthreads();
      if (!threadIdx.x) p.settled[place] = length - undo;  // as the chunks will leave it
      return;
    }
#endif
    UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
      const int c = i * THREADS + threadIdx.x;
      if (c >= CHANNELS) break;
      float sum = 0;
      UNROLL for (int t = 0; t < TAPS; t++) sum += window[i][t] * weights[i][t];
      UNROLL for (int t = 1; t < (LOGS ? 0 : TAPS); t++) recent[(t - 1) * CHANNELS + c] = window[i][t];
      memory.mixed[c] = sum * sigmoid(sum);
    }
    UNROLL for (int i = 0; i < OWN_OUTPUTS; i++)
      if (i * THREADS + threadIdx.x < VALUE) memory.gains[own_output(i)] = gains[i] * z[i] * sigmoid(z[i]);
    __syncthreads();

    // With S as it was, the new matrix is decay S + k change', and the output is decay S'q + (q . k) change.
    const float *q = memory.mixed, *k = q + KEY, *v = k + KEY;
    float recalled[COLUMNS] = {}, read[COLUMNS] = {}, qq = 0, kk = 0, qk = 0;
    UNROLL for (int r = 0; r < ROWS; r++) {
      const int at = r * WARPS + warp;
      const float query = at < KEY ? q[at] : 0.f;
      keys[r] = at < KEY ? k[at] : 0.f;
      UNROLL for (int i = 0; i < COLUMNS; i++)
        recalled[i] += keys[r] * __uint_as_float(state[r][i]), read[i] += query * __uint_as_float(state[r][i]);
    }
    // A lane's columns lie 32 apart here, each in its own bank.
    UNROLL for (int i = 0; i < COLUMNS; i++)
      memory.sums[0][warp][i * 32 + lane] = recalled[i], memory.sums[1][warp][i * 32 + lane] = read[i];
    for (int i = lane; i < KEY; i += 32) qq += q[i] * q[i], kk += k[i] * k[i], qk += q[i] * k[i];
    const float q_scale = rsqrtf((warp_sum(qq) + UNIT_EPSILON) * KEY), k_scale = rsqrtf(warp_sum(kk) + UNIT_EPSILON);
    qk = warp_sum(qk);
    if constexpr (WEIGHTS) {
      UNROLL for (int i = 0; i < 3; i++) {
        gates[i] = 0;
        UNROLL for (int w = 0; w < WARPS; w++) gates[i] += memory.gates[i][w];
      }
      const float scale = p.x_weight ? rsqrtf(gates[2] / float(p.hidden) + float(p.x_epsilon)) : 1.f;
      gates[0] *= scale, gates[1] *= scale;
    }
    const float strength = sigmoid(gates[0]), decay = expf(-rate * softplus(gates[1] + bias));
    __syncthreads();

    auto total = [&](int which, int i) {
      float sum = 0;
      UNROLL for (int w = 0; w < WARPS; w++) sum += memory.sums[which][w][i * 32 + lane];
      return decay * sum;
    };
    UNROLL for (int i = 0; i < COLUMNS; i++)
      change[i] = column_of(i) < VALUE ? k_scale * strength * (v[column_of(i)] - k_scale * total(0, i)) : 0.f;
    if constexpr (!LOGS) apply_change(decay), store_matrix();
    if (!warp) {
      float squares = 0;
      UNROLL for (int i = 0; i < COLUMNS; i++) read[i] = q_scale * (total(1, i) + qk * change[i]), squares += read[i] * read[i];
      const float scale = rsqrtf(warp_sum(squares) / VALUE + float(p.epsilon));
      UNROLL for (int i = 0; i < COLUMNS; i++)
        if (column_of(i) < VALUE) store_output(p.out, out + column_of(i), read[i] * scale * memory.gains[column_of(i)]);
    }
#if LOGS
    // The barriers above lie between these stores and all loads of what they replace.
    float* record = record_of(position);
    UNROLL for (int i = 0; i < OWN_CHANNELS; i++)
      if (i * THREADS + threadIdx.x < CHANNELS) record[own_channel(i)] = window[i][TAPS - 1];
    for (int i = threadIdx.x; i < KEY; i += THREADS) record[CHANNELS + i] = k[i];
    UNROLL for (int i = 0; i < COLUMNS; i++)
      if (warp == WARPS - 1 && column_of(i) < VALUE) record[CHANNELS + KEY + column_of(i)] = change[i];
    if (threadIdx.x == THREADS - 1) record[RECORD - 1] = decay, p.settled[place] = kept;
    if (!PROMPTS || ++position == length) return;
    apply_change(decay);
    __syncthreads();
    is_first = false, row++, out += gridDim.x * VALUE, gates[0] = gates[1] = gates[2] = 0;
    UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
      const int c = own_channel(i);
      shift(i, window[i][TAPS - 1]);
      const View view = c < KEY ? p.q : c < 2 * KEY ? p.k : p.v;
      window[i][TAPS - 1] = view.at<TYPE>(row, key_head, c < 2 * KEY ? c % KEY : member * VALUE + c - 2 * KEY);
    }
  } while (PROMPTS);
#endif
}
