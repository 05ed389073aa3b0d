// The gated delta rule for a few tokens: all that lies between a layer's two products.
// Grid (value heads, sequences). A block holds its head's matrix in registers: a warp has some rows, a lane some columns.
// Constants: KEY, VALUE, TAPS and GROUP; TYPE of the tokens and GATE_TYPE; HIDDEN if it works out the gates; THREADS.
// With a log (see log.py), shared memory holds RECORDS of it at a time; without, RECORDS is 0.
// Each sequence brings one token, unless they are PROMPTS. Those need a log, and it takes their last `undo`, by TOKENS.
//
// A token makes the matrix decay S + k change'. So what a later token reads follows from S as it was, and from its own
// products with the keys between. All TOKENS thus read the matrix at once, and none waits for another.
// PROMPTS have two teams of THREADS: one brings the matrix up to date while the other prepares the tokens.
#include "runtime/warp.cuh"

enum { FP32, FP16, BF16 };
constexpr int WARPS = THREADS / 32, CHANNELS = 2 * KEY + VALUE, OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int WIDTH = VALUE % 4 ? 1 : 4, COLUMNS = (VALUE + 32 * WIDTH - 1) / (32 * WIDTH) * WIDTH, WIDE = 32 * COLUMNS;
constexpr int ROWS = (KEY + 4 * WARPS - 1) / (4 * WARPS) * 4, TALL = WARPS * ROWS;
constexpr int RECORD = CHANNELS + KEY + VALUE + 1;  // see rule.py
constexpr int TEAMS = PROMPTS ? 2 : 1;
constexpr bool LOGS = RECORDS > 0;
constexpr float UNIT_EPSILON = 1e-6f;
static_assert(TOKENS <= WARPS && WARPS == 8);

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
  View b, a;        // [rows, key heads, GROUP], or as weights [key heads, GROUP, HIDDEN]
  const u16 *x, *x_weight;  // with HIDDEN: [rows, HIDDEN], and the weight of its norm or null
  i64 x_stride;
  double x_epsilon, x_offset;
  const float *convolution, *rates, *biases, *norm_weight;  // see rule.py for these and the states
  double epsilon;
  float *matrices, *recent;
  const int *lengths, *seats;
  void* out;  // [rows, heads, VALUE]
  float* records;  // with LOGS, as are the next two
  int* settled;
  i64 undo;
  const int* starts;  // with PROMPTS, as are the next two
  i64 rows;
  i64 settles;  // only to bring the states of prompts with more than `undo` tokens up to their first
  i64 early;    // the states and the batch may be used before the kernel ahead has ended
};

// Vectors are filled up with zeros.
struct alignas(16) Shared {
  struct {
    float q[TALL], k[TALL], v[WIDE];                 // after the convolution
    float recalled[WARPS][WIDE], read[WARPS][WIDE];  // each warp's share of k'S and q'S
    float gates[3][WARPS];                           // and of b, a and the squares of x
    float kk[WARPS], qk[WARPS];                      // with the key of each token up to this one
    float q_scale, k_scale, strength, decay;
  } tokens[TOKENS];
  struct {
    float k[TALL], change[WIDE], decay, unused[3];
  } records[LOGS ? RECORDS : 1];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline int team_thread() { return threadIdx.x % THREADS; }
__device__ inline float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }
__device__ inline int own_channel(int i) { return min(i * THREADS + team_thread(), CHANNELS - 1); }
__device__ inline bool has_channel(int i) { return i * THREADS + team_thread() < CHANNELS; }
__device__ inline int column_of(int i) { return (i / WIDTH * 32 + lane_id()) * WIDTH + i % WIDTH; }
__device__ inline bool has_column(int i) { return VALUE == WIDE || column_of(i) < VALUE; }

__device__ inline void store_output(void* out, i64 index, float value) {
  if constexpr (TYPE == FP32) ((float*)out)[index] = value;
  else ((u16*)out)[index] = to_pair<TYPE == BF16>(value, 0.f);
}

__device__ inline void prefetch_bytes(const void* start, int count) {
#pragma unroll 1
  for (int at = team_thread() * 128; at < count; at += THREADS * 128) prefetch((const u8*)start + at);
}

// A lane's numbers of a row.
struct Columns {
  u32 bits[COLUMNS] = {};

  __device__ float operator[](int i) const { return __uint_as_float(bits[i]); }
  template <typename Value> __device__ void set(Value value) {
    UNROLL for (int i = 0; i < COLUMNS; i++) bits[i] = __float_as_uint(value(i));
  }
  __device__ Columns& load(const float* row) {
    UNROLL for (int i = 0; i < COLUMNS; i += WIDTH)
      if (has_column(i)) load_words<WIDTH>(bits + i, row + column_of(i));
    return *this;
  }
  __device__ void store(float* row) const {
    UNROLL for (int i = 0; i < COLUMNS; i += WIDTH)
      if (has_column(i)) store_words<WIDTH>(row + column_of(i), bits + i);
  }
  __device__ void add(float decay, float weight, const Columns& other) { set([&](int i) { return decay * (*this)[i] + weight * other[i]; }); }
};

__device__ inline Columns total(const float (&shares)[WARPS][WIDE]) {
  Columns sum = Columns().load(shares[0]);
  UNROLL for (int w = 1; w < WARPS; w++) sum.add(1.f, 1.f, Columns().load(shares[w]));
  return sum;
}

// A thread's share of a head's matrix. Vectors lie in shared memory.
struct Matrix {
  Columns rows[ROWS];
  int first_row;

  __device__ explicit Matrix(int warp) : first_row(warp * ROWS) {}
  __device__ void load(const float* from) {
    UNROLL for (int r = 0; r < ROWS; r++)
      if (KEY == TALL || first_row + r < KEY) rows[r].load(from + (first_row + r) * VALUE);
  }
  __device__ void store(float* to) const {
    UNROLL for (int r = 0; r < ROWS; r++)
      if (KEY == TALL || first_row + r < KEY) rows[r].store(to + (first_row + r) * VALUE);
  }
  template <typename Action> __device__ void each_row(const float* vector, Action action) const {
    UNROLL for (int r = 0; r < ROWS; r += 4) {
      const float4 four = *(const float4*)(vector + first_row + r);
      action(r, four.x), action(r + 1, four.y), action(r + 2, four.z), action(r + 3, four.w);
    }
  }
  __device__ Columns read(const float* vector) const {
    Columns sum;
    each_row(vector, [&](int r, float entry) { sum.add(1.f, entry, rows[r]); });
    return sum;
  }
  __device__ void update(float decay, const float* k, const Columns& change) {
    each_row(k, [&](int r, float entry) { rows[r].add(decay, entry, change); });
  }
};

// This warp's share of each token's b and a, before the norm's scale, and of the squares that give that scale.
__device__ inline void multiply_gates(const Arguments& p, int row, int count, int head, Shared& memory) {
  const u16 *b = p.b.row(head / GROUP, head % GROUP), *a = p.a.row(head / GROUP, head % GROUP);
  const float offset = p.x_weight ? float(p.x_offset) : 1.f;
  auto number = [](const uint4& eight, int i) { return to_float<GATE_TYPE == BF16>(eight, i); };
  float sums[TOKENS][3] = {};
#pragma unroll 3
  for (int start = 0; start < HIDDEN; start += THREADS * 8) {
    const int at = start + team_thread() * 8;
    if (HIDDEN % (THREADS * 8) && at >= HIDDEN) break;
    uint4 x[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) x[t] = __ldcg((const uint4*)(p.x + (row + min(t, count - 1)) * p.x_stride + at));
    const uint4 weight = p.x_weight ? __ldg((const uint4*)(p.x_weight + at)) : uint4{};
    const uint4 of_b = __ldg((const uint4*)(b + at)), of_a = __ldg((const uint4*)(a + at));
    UNROLL for (int i = 0; i < 8; i++) {
      const float gain = number(weight, i) + offset, to_b = gain * number(of_b, i), to_a = gain * number(of_a, i);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const float value = number(x[t], i);
        sums[t][0] += value * to_b, sums[t][1] += value * to_a, sums[t][2] += value * value;
      }
    }
  }
  UNROLL for (int t = 0; t < TOKENS; t++)
    UNROLL for (int i = 0; i < 3; i++) memory.tokens[t].gates[i][team_thread() / 32] = warp_sum(sums[t][i]);
}

// As many as fit of `count` records, from that in `slot` on.
__device__ inline void stage_records(const float* records, int undo, int slot, int count, Shared& memory) {
  constexpr int OWN = (TALL + WIDE + THREADS - 1) / THREADS;
  float entries[LOGS ? RECORDS : 1][OWN];
  const int own = slot + team_thread();
  if (team_thread() < min(count, RECORDS)) memory.records[team_thread()].decay = __ldcg(records + (own < undo ? own + 1 : own + 1 - undo) * RECORD - 1);
  UNROLL for (int n = 0; n < RECORDS; n++, slot = slot + 1 < undo ? slot + 1 : 0)
    UNROLL for (int i = 0; i < OWN; i++) {
      const int at = i * THREADS + team_thread();
      const bool is_held = n < count && (at < KEY || (at >= TALL && at < TALL + VALUE));
      entries[n][i] = is_held ? __ldcg(records + slot * RECORD + CHANNELS + (at < KEY ? at : at - TALL + KEY)) : 0.f;
    }
  UNROLL for (int n = 0; n < RECORDS; n++)
    UNROLL for (int i = 0; i < OWN; i++)
      if (const int at = i * THREADS + team_thread(); at < TALL + WIDE) ((float*)&memory.records[n])[at] = entries[n][i];
}

// A warp's work on what the columns of token `t` share. Without HIDDEN, `gates` has its b and a.
__device__ inline void relate(const Arguments& p, int t, float (&gates)[3], float rate, float bias, Shared& memory) {
  auto& token = memory.tokens[t];
  float qq = 0, kk[TOKENS] = {}, qk[TOKENS] = {};
  UNROLL for (int i = 0; i < TALL; i += 32) {
    const float q = token.q[i + lane_id()], k = token.k[i + lane_id()];
    qq += q * q;
    UNROLL for (int s = 0; s < TOKENS; s++) {
      const float other = memory.tokens[s].k[i + lane_id()];
      kk[s] += k * other, qk[s] += q * other;
    }
  }
  if constexpr (HIDDEN > 0) {
    UNROLL for (int i = 0; i < 3; i++)
      UNROLL for (int w = 0; w < WARPS; w++) gates[i] += token.gates[i][w];
    const float scale = p.x_weight ? rsqrtf(gates[2] / HIDDEN + float(p.x_epsilon)) : 1.f;
    gates[0] *= scale, gates[1] *= scale;
  }
  float own = 0;
  UNROLL for (int s = 0; s < TOKENS; s++) kk[s] = warp_sum(kk[s]), qk[s] = warp_sum(qk[s]), own = s == t ? kk[s] : own;
  UNROLL for (int s = 0; s < TOKENS; s++) token.kk[s] = kk[s], token.qk[s] = qk[s];
  token.q_scale = rsqrtf((warp_sum(qq) + UNIT_EPSILON) * KEY), token.k_scale = rsqrtf(own + UNIT_EPSILON);
  token.strength = sigmoid(gates[0]), token.decay = expf(-rate * softplus(gates[1] + bias));
}

// The change that token `t` makes, with its key's scale. `read` goes from q'S to its output before the scale of q.
__device__ inline Columns change_of(int t, const Shared& memory, Columns& read) {
  Columns changes[TOKENS], change;
  UNROLL for (int s = 0; s < TOKENS; s++) {
    if (s > t) break;
    const auto& token = memory.tokens[s];
    Columns recalled = total(token.recalled);
    UNROLL for (int r = 0; r < s; r++) recalled.add(memory.tokens[r].decay, token.kk[r], changes[r]);
    const Columns v = Columns().load(token.v);
    change.set([&](int i) { return token.k_scale * token.strength * (v[i] - token.k_scale * (token.decay * recalled[i])); });
    read.add(token.decay, memory.tokens[t].qk[s], changes[s] = change);
  }
  return change;
}

// One team's work on the matrix, on the tokens, or on both. Teams meet wherever one needs what the other has made.
template <bool OF_MATRIX, bool OF_TOKENS> __device__ inline void work(const Arguments& p, Shared& memory) {
  const int head = blockIdx.x, key_head = head / GROUP, member = head % GROUP, sequence = blockIdx.y, undo = p.undo;
  const int warp = warp_id() % WARPS, lane = lane_id();
  auto output_of = [&](int row) { return (i64(row) * gridDim.x + head) * VALUE; };
  auto meet = [] { sync_named(0, TEAMS * THREADS); };
  const int length = __ldcg(p.lengths + sequence), end = PROMPTS ? __ldcg(p.starts + sequence + 1) : sequence + 1;
  const i64 place = i64(__ldcg(p.seats + sequence)) * gridDim.x + head;
  const int brought = PROMPTS ? end - __ldcg(p.starts + sequence) : length > 0;
  const bool settles = PROMPTS && p.settles;
  auto await_tokens = [&] {
    if (!OF_TOKENS) return;
    await_previous_kernel();
    const int last_idle = !PROMPTS ? end : !settles && sequence == gridDim.y - 1 ? p.rows : 0;
    for (int row = PROMPTS || brought ? end : sequence; row < last_idle; row++)
      for (int i = team_thread(); i < VALUE; i += THREADS) store_output(p.out, output_of(row) + i, 0.f);
  };
  if (OF_TOKENS && HIDDEN && sequence < EARLY_ROWS)
    prefetch_bytes(p.b.row(key_head, member), 2 * HIDDEN), prefetch_bytes(p.a.row(key_head, member), 2 * HIDDEN);
  if (brought <= (settles ? undo : 0)) return await_tokens();

  // The state is brought up to the first token. All loads are under way before the first is used.
  const int first = length - (!PROMPTS || settles ? brought : min(brought, undo));
  const int settled = LOGS ? __ldcg(p.settled + place) : first, kept = settles ? first : max(settled, length - undo);
  float *stored = p.matrices + place * KEY * VALUE, *recent = p.recent + place * (TAPS - 1) * CHANNELS;
  float* const records = p.records + place * undo * RECORD;
  if (OF_TOKENS && LOGS && sequence < EARLY_ROWS) prefetch_bytes(records, 4 * undo * RECORD), prefetch_bytes(recent, 4 * (TAPS - 1) * CHANNELS);
  Matrix matrix(warp);
  if (OF_MATRIX) matrix.load(stored);
  const float rate = __ldg(p.rates + head), bias = __ldg(p.biases + head);
  float window[OWN_CHANNELS][TAPS - 1 + TOKENS], weights[OWN_CHANNELS][TAPS], oldest[OWN_CHANNELS][TAPS], gains[COLUMNS];
  const int lap = LOGS ? first / u32(undo) * undo : 0;  // all tokens lie within `undo` of the first
  auto slot_of = [&](int token) { return token - lap + (token < lap ? undo : token - lap < undo ? 0 : -undo); };
  auto input_of = [&](int token, int i) {
    return __ldcg((LOGS && token >= settled ? records + slot_of(token) * RECORD : recent + (token - settled + TAPS - 1) * CHANNELS) + own_channel(i));
  };
  if constexpr (OF_TOKENS) {
    UNROLL for (int i = 0; i < COLUMNS; i++) gains[i] = has_column(i) ? __ldg(p.norm_weight + column_of(i)) : 0.f;
    UNROLL for (int i = 0; i < OWN_CHANNELS; i++)
      UNROLL for (int t = 0; t < TAPS; t++) weights[i][t] = __ldg(p.convolution + (head * TAPS + t) * CHANNELS + own_channel(i));
    UNROLL for (int t = 0; t < TAPS - 1; t++)
      UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
        window[i][t] = input_of(first - (TAPS - 1) + t, i);
        if (LOGS) oldest[i][t] = input_of(kept - (TAPS - 1) + t, i);
      }
  }
  auto keep_oldest = [&] {
    UNROLL for (int i = 0; i < OWN_CHANNELS; i++)
      UNROLL for (int t = 0; t < TAPS - 1; t++)
        if (LOGS && has_channel(i)) recent[t * CHANNELS + own_channel(i)] = oldest[i][t];
  };
  if constexpr (!OF_MATRIX) keep_oldest();

  int position = first, reached = settled;
  do {
    const bool stores_late = PROMPTS && !settles && reached < kept && kept == position;  // when no one waits for it
#pragma unroll 1
    for (int n = RECORDS; OF_MATRIX && LOGS && reached < position; n++) {
      if (n == RECORDS) {
        if (reached > settled) sync_named(1, THREADS);
        stage_records(records, undo, slot_of(reached), position - reached, memory), n = 0;
        sync_named(1, THREADS);
      }
      matrix.update(memory.records[n].decay, memory.records[n].k, Columns().load(memory.records[n].change));
      if (++reached == kept && !stores_late) matrix.store(stored);
    }
    if constexpr (TEAMS == 1) keep_oldest();  // once the records are under way too
    if (position == first) await_tokens();
    if (settles) {
      meet();
      if (OF_TOKENS && !team_thread()) p.settled[place] = length - undo;  // as the chunks will leave it
      return;
    }

    const int row = end - (length - position), count = PROMPTS ? min(length - position, TOKENS) : 1;
    const int own_row = row + min(warp, count - 1);  // each token has a warp for what concerns all its channels
    float z[COLUMNS], gates[3] = {};
    if constexpr (OF_TOKENS) {
      UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
        const int c = own_channel(i), column = c < 2 * KEY ? c % KEY : member * VALUE + c - 2 * KEY;
        const View view = c < KEY ? p.q : c < 2 * KEY ? p.k : p.v;
        UNROLL for (int t = 0; t < TOKENS; t++) window[i][TAPS - 1 + t] = view.at<TYPE>(row + min(t, count - 1), key_head, column);
      }
      UNROLL for (int i = 0; i < COLUMNS; i++) z[i] = p.z.at<TYPE>(own_row, key_head, member * VALUE + min(column_of(i), VALUE - 1));
      if constexpr (HIDDEN > 0) multiply_gates(p, row, count, head, memory);
      else gates[0] = p.b.at<GATE_TYPE>(own_row, key_head, member), gates[1] = p.a.at<GATE_TYPE>(own_row, key_head, member);
      UNROLL for (int i = 0; i < OWN_CHANNELS; i++) {
        const int c = own_channel(i), at = c < KEY ? c : c < 2 * KEY ? c - KEY + TALL : c - 2 * KEY + 2 * TALL;
        if (!has_channel(i)) break;
        UNROLL for (int t = 0; t < TOKENS; t++) {
          float sum = 0;
          UNROLL for (int tap = 0; tap < TAPS; tap++) sum += window[i][t + tap] * weights[i][tap];
          ((float*)&memory.tokens[t])[at] = sum * sigmoid(sum);
          if (LOGS && t < count) records[slot_of(position + t) * RECORD + c] = window[i][TAPS - 1 + t];
        }
        UNROLL for (int t = 0; t < TAPS - 1; t++) {
          window[i][t] = window[i][t + TOKENS];
          if (!LOGS) recent[t * CHANNELS + c] = window[i][t];
        }
      }
      if (warp < TOKENS && KEY + lane < TALL) memory.tokens[warp].q[KEY + lane] = memory.tokens[warp].k[KEY + lane] = 0;
    }
    meet();

    if (OF_TOKENS && warp < count) relate(p, warp, gates, rate, bias, memory);
#pragma unroll 1
    for (int t = 0; OF_MATRIX && t < count; t++) {
      auto& token = memory.tokens[t];
      const Columns recalled = matrix.read(token.k), read = matrix.read(token.q);
      recalled.store(token.recalled[warp]), read.store(token.read[warp]);
    }
    meet();

    if (OF_MATRIX && stores_late) matrix.store(stored);
    if (OF_TOKENS && LOGS && !team_thread()) p.settled[place] = kept;
    if (OF_TOKENS && (warp < count || !LOGS)) {
      const int t = PROMPTS ? warp : 0;
      const auto& token = memory.tokens[t];
      Columns read = warp < count ? total(token.read) : Columns();
      const Columns change = change_of(t, memory, read);
      if (warp < count) {
        float squares = 0;
        UNROLL for (int i = 0; i < COLUMNS; i++) squares += token.q_scale * read[i] * (token.q_scale * read[i]);
        const float scale = token.q_scale * rsqrtf(warp_sum(squares) / VALUE + float(p.epsilon));
        UNROLL for (int i = 0; i < COLUMNS; i++)
          if (has_column(i)) store_output(p.out, output_of(own_row) + column_of(i), read[i] * scale * (gains[i] * z[i] * sigmoid(z[i])));
      }
      if constexpr (LOGS) {
        float* const record = records + slot_of(position + t) * RECORD + CHANNELS;
        for (int i = lane; i < KEY; i += 32) record[i] = token.k[i];
        UNROLL for (int i = 0; i < COLUMNS; i++)
          if (has_column(i)) record[KEY + column_of(i)] = change[i];
        if (!lane) record[KEY + VALUE] = token.decay;
      } else {
        matrix.update(token.decay, token.k, change), matrix.store(stored);
      }
    }
    position += TOKENS;
    if (PROMPTS && position < length) meet();  // the next pass goes through these records
  } while (PROMPTS && position < length);
}

extern "C" __global__ void __launch_bounds__(TEAMS * THREADS, 2 / TEAMS) advance(const Arguments p) {
  Shared& memory = shared_memory<Shared>();
  admit_next_kernel();
  if (!p.early) await_previous_kernel();
  if constexpr (TEAMS == 1) work<true, true>(p, memory);
  else if (warp_id() < WARPS) work<true, false>(p, memory);
  else work<false, true>(p, memory);
}
