// Attention of one query a request, or of SEVERAL, on 16-bit or packed pages and, if APPENDING, all else that a layer
// does between its projections: norms, RoPE, and the write of the new tokens. launch.py lists the constants.
// If LATENT, each query has a second part, whose product with a value joins the score.
//
// `attend_parts` has a block for each part (see decode.cuh) and each CHUNK query heads that share a key head. Its warps
// take tiles in turn, each through its own ring in shared memory. `merge_parts` joins the parts' results.
// No block reads what another stores: the new tokens are attended to from shared memory.
#include "attention/decode/decode.cuh"

constexpr int HEAD_BYTES = 2 * SIZE + 16, FRESH_HEADS = APPENDING ? 2 * MOST_QUERIES : 2;
// Queries that are read for each tile are padded so that two rows cover all banks.
constexpr int QUERY_BYTES = GROUPS > 8 || LATENT ? (2 * (KEY_SIZE + LATENT * SIZE) + 127 & -128) + 64 : HEAD_BYTES;
constexpr int RING_BYTES = SHARED_BYTES - 8 * QUERY_BYTES - FRESH_HEADS * HEAD_BYTES - 640;

struct Shared {
  alignas(16) u8 q[8][QUERY_BYTES], fresh[FRESH_HEADS][HEAD_BYTES];  // fresh: each new token's key and value
  alignas(16) float factors[8], shifts[8];  // make a score, in units of log2, of a query's product with a key
  float2 weights[WARPS][8];
  alignas(16) u8 rings[RING_BYTES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int KEY, int VALUE> struct Stage {
  using Keys = Tile<KEY, KEY_GROUPS>;
  using Values = Tile<VALUE, GROUPS>;
  Keys keys;
  Values values;
};

using Head = float[GROUPS];  // lane l has value l of each group

__device__ inline int key_head() { return blockIdx.x / CHUNKS; }

template <int COUNT, int KIND = 1 + BF16> __device__ void load_head(float* x, const void* from) {
  UNROLL for (int j = 0; j < COUNT; j++) x[j] = number<KIND>(from, 32 * j + lane_id());
}

// Rotary.apply on a head.
template <int NORM> __device__ void load_turned(float* x, const Arguments& a, int token, const u8* row, const void* norm) {
  load_head<KEY_GROUPS>(x, row);
  if constexpr (TURNED > 0) {
    float squares = 0;
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) {
      const int i = 32 * j + lane_id(), partner = (i + TURNED / 2) % TURNED, column = min(i, TURNED - 1);
      const auto place = [](int i) { return ADJACENT && i < TURNED ? i % (TURNED / 2) * 2 + i / (TURNED / 2) : i; };
      if (ADJACENT) x[j] = number(row, place(i));
      float other = number(row, place(partner));
      squares += x[j] * x[j];
      if constexpr (NORM > 0) x[j] *= number<NORM>(norm, i), other *= number<NORM>(norm, partner);
      const float cos = number<COS_KIND>(a.cos.at(token, 0), column), sin = number<SIN_KIND>(a.sin.at(token, 0), column);
      if (i < TURNED) x[j] = x[j] * cos + (i < TURNED / 2 ? -other : other) * sin;
    }
    const float shrink = NORM > 0 ? rsqrtf(warp_sum(squares) / KEY_SIZE + float(a.eps)) : 1;
    UNROLL for (int j = 0; j < KEY_GROUPS; j++) x[j] = to_float<BF16>(to_pair<BF16>(x[j] * shrink, 0));
  }
}

// Rotary.normed on a value.
__device__ inline void load_value(Head& x, const Arguments& a, const u8* row) {
  load_head<GROUPS>(x, row);
  if constexpr (VALUE_NORM_KIND > 0) {
    float squares = 0;
    UNROLL for (int j = 0; j < GROUPS; j++) squares += x[j] * x[j], x[j] *= number<VALUE_NORM_KIND>(a.value_norm, 32 * j + lane_id());
    const float shrink = rsqrtf(warp_sum(squares) / SIZE + float(a.eps));
    UNROLL for (float& value : x) value = to_float<BF16>(to_pair<BF16>(value * shrink, 0));
  }
}

// One of the block's queries, in the hands of one warp, on its way to shared memory in the form that its keys need.
template <typename Stage, bool CENTRING> struct Query {
  using Keys = typename Stage::Keys;
  using Values = typename Stage::Values;
  static constexpr int COUNT = KEY_GROUPS + LATENT * GROUPS;
  float x[COUNT], mean[COUNT], spread[KEY_GROUPS];

  __device__ void load(const Arguments& a, int token, int head, int seat) {
    if (CENTRING) load_head<KEY_GROUPS, 3>(mean, a.key_mean + a.channels(seat, key_head(), KEY_SIZE));
    if (CENTRING) load_head<KEY_GROUPS, 3>(spread, a.key_spread + a.channels(seat, key_head(), KEY_SIZE));
    if (LATENT && CENTRING) load_head<GROUPS, 3>(mean + KEY_GROUPS, a.value_mean + a.channels(seat, key_head()));
    if (LATENT) load_head<GROUPS>(x + KEY_GROUPS, a.value_q.at(token, head));
    load_turned<QUERY_NORM_KIND>(x, a, token, a.q.at(token, head), a.query_norm);
  }

  __device__ void share(const Arguments& a, int member) {
    Shared& s = shared_memory<Shared>();
    float shift = 0;
    u32 peak = 0;
    UNROLL for (int j = 0; j < COUNT; j++) {
      if (CENTRING) shift += x[j] * mean[j];
      if (CENTRING && j < KEY_GROUPS) x[j] *= spread[j];
      if (j < KEY_GROUPS ? Keys::PACKED : Values::PACKED) x[j] = rotate(x[j]);
      peak = max(peak, magnitude(x[j]));
    }
    // A power of two brings the largest value to 2^13, high in the range of fp16, and rounds nothing.
    const int exponent = min(max(int(__reduce_max_sync(ALL_LANES, peak) >> 23), 64), 200) - 127 - 13;
    const float lift = __uint_as_float(127 - exponent - Keys::place(lane_id() / 2) << 23), scale = float(a.scale) * LOG2_E;
    const float value_lift = __uint_as_float(127 - exponent - Values::place(lane_id() / 2) << 23);
    UNROLL for (int j = 0; j < COUNT; j++)
      reinterpret_cast<u16*>(s.q[member])[32 * j + lane_id()] =
          j < KEY_GROUPS ? to_pair<Keys::BRAIN>(x[j] * lift, 0) : to_pair<Values::BRAIN>(x[j] * value_lift, 0);
    if (CENTRING) shift = warp_sum(shift) * scale;
    if (lane_id() == 0) s.factors[member] = __uint_as_float(127 + exponent << 23) * scale * Keys::UNIT, s.shifts[member] = shift;
  }
};

// A warp's running softmax for queries 2t and 2t + 1. The tops are the warp's, and the totals this lane's.
template <typename Stage> struct Softmax {
  using Keys = typename Stage::Keys;
  using Values = typename Stage::Values;
  typename Keys::Queries q;
  typename Values::Queries value_q;
  float factors[2] = {}, shifts[2] = {}, tops[2] = {FLOOR, FLOOR}, totals[2] = {};
  typename Values::Sums sums;

  __device__ Softmax() {
    const Shared& s = shared_memory<Shared>();
    const int g = lane_id() / 4, t = lane_id() % 4;
    const u8* row = s.q[Values::Queries::HELD ? g : min(g, CHUNK - 1)];
    q.load(row, g < CHUNK);
    if (LATENT) value_q.load(row + 2 * KEY_SIZE, g < CHUNK);
    UNROLL for (int i = 0; i < 2; i++)
      if (2 * t + i < CHUNK) factors[i] = s.factors[2 * t + i], shifts[i] = s.shifts[2 * t + i];
  }

  // sees(row, i) says whether query 2t + i sees that key.
  template <typename Sees> __device__ void add(const Arguments& a, const Stage& stage, Sees sees) {
    float scores[4] = {}, best[2];
    stage.keys.multiply(scores, q);
    if constexpr (LATENT) {
      float more[4] = {};
      stage.values.multiply(more, value_q);
      UNROLL for (int i = 0; i < 4; i++) scores[i] += more[i] * (Values::UNIT / Keys::UNIT);
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const float score = scores[i] * factors[i % 2] + shifts[i % 2], cap = float(a.soft_cap) * LOG2_E;
      scores[i] = CAPPED ? cap * tanhf(__fdividef(score, cap)) : score;
      if (!sees(lane_id() / 4 + i / 2 * 8, i % 2)) scores[i] = __uint_as_float(0xff800000);  // -inf
    }
    UNROLL for (int i = 0; i < 2; i++) best[i] = fmaxf(tops[i], fmaxf(scores[i], scores[i + 2]));
    if (__any_sync(ALL_LANES, best[0] > tops[0] || best[1] > tops[1])) {
      float shrink[2];
      UNROLL for (int i = 0; i < 2; i++) {
        UNROLL for (int m = 4; m < 32; m *= 2) best[i] = fmaxf(best[i], __shfl_xor_sync(ALL_LANES, best[i], m));
        shrink[i] = fast_exp2(tops[i] - best[i]), tops[i] = best[i], totals[i] *= shrink[i];
      }
      sums.shrink(shrink);
    }
    pair weights[2];
    UNROLL for (int h = 0; h < 2; h++) {
      const float even = fast_exp2(scores[2 * h] - tops[0]), odd = fast_exp2(scores[2 * h + 1] - tops[1]);
      totals[0] += even, totals[1] += odd;
      weights[h] = transposed(to_pair<Values::BRAIN>(even * Values::MIDDLE, odd * Values::MIDDLE));
    }
    stage.values.add_to(sums, weights);
  }
};

// How the rings are laid out. In the end a warp leaves its sums in its own.
template <typename Stage, int MOST_WORKERS, int MOST_STAGES> struct Rings {
  using Result = float[CHUNK][SIZE + 4];
  static constexpr int FITTING = RING_BYTES / (sizeof(Stage) > sizeof(Result) ? sizeof(Stage) : sizeof(Result));
  static constexpr int WORKERS = FITTING < MOST_WORKERS ? FITTING : MOST_WORKERS, BYTES = RING_BYTES / WORKERS & -16;
  static constexpr int STAGES = BYTES / sizeof(Stage) < MOST_STAGES ? BYTES / sizeof(Stage) : MOST_STAGES;

  __device__ static Stage* stages(int warp) { return reinterpret_cast<Stage*>(shared_memory<Shared>().rings + warp * BYTES); }
  __device__ static Result& result(int warp) { return *reinterpret_cast<Result*>(stages(warp)); }
};

// Joins the warps' results and stores them as the block's part.
template <typename Rings> __device__ void store_part(const Arguments& a, Tokens tokens) {
  const Shared& s = shared_memory<Shared>();
  __syncthreads();
  for (u32 i = threadIdx.x; i < CHUNK * SIZE / 2; i += 32 * WARPS) {
    const int member = i / (SIZE / 2), channel = i % (SIZE / 2) * 2;
    if (!tokens.has(member)) break;
    float top = FLOOR, total = 0;
    float2 sum{0, 0};
    UNROLL for (int warp = 0; warp < Rings::WORKERS; warp++) top = fmaxf(top, s.weights[warp][member].x);
    UNROLL for (int warp = 0; warp < Rings::WORKERS; warp++) {
      const float2 weight = s.weights[warp][member], own = *reinterpret_cast<float2*>(&Rings::result(warp)[member][channel]);
      const float share = fast_exp2(weight.x - top);
      total += weight.y * share, sum.x += own.x * share, sum.y += own.y * share;
    }
    const u32 at = a.part_at(tokens.query(member) * int(a.heads) + tokens.head(member), blockIdx.y);
    *reinterpret_cast<float2*>(a.sums + times(at, SIZE) + channel) = sum;
    if (channel == 0) a.weights[at] = {top, total};
  }
}

// Attends to the tiles source.begin to source.end - 1.
template <typename Source> __device__ void attend(const Arguments& a, Source& source) {
  using Stage = typename Source::Stage;
  using Ring = typename Source::Ring;
  constexpr int WORKERS = Ring::WORKERS, STAGES = Ring::STAGES;
  const Tokens tokens = source.tokens;
  if (!tokens.has(0)) return;
  const int warp = warp_id(), end = warp < WORKERS ? source.end : 0;
  int tile = source.begin + warp, pages[STAGES];
  Stage* stages = Ring::stages(warp);
  Query<Stage, Source::CENTRING> query;
  UNROLL for (int i = 0; i < STAGES; i++) pages[i] = source.page(tile + i * WORKERS);
  if (warp < CHUNK) query.load(a, tokens.first + tokens.query(warp), tokens.head(warp), source.seat);
  UNROLL for (int i = 0; i < STAGES; i++) {
    if (tile + i * WORKERS < end) source.fetch(stages[i], tile + i * WORKERS, pages[i]);
    commit_copies();
  }
  source.prepare(warp);
  if (warp < CHUNK) query.share(a, warp);
  __syncthreads();

  if (warp < WORKERS) {
    Softmax<Stage> softmax;
    int positions[2];
    UNROLL for (int i = 0; i < 2; i++) positions[i] = source.length - tokens.size() + tokens.query(lane_id() % 4 * 2 + i);
    _Pragma("unroll 1") for (int slot = 0; tile < end; tile += WORKERS, slot = slot + 1 < STAGES ? slot + 1 : 0) {
      const int later = tile + STAGES * WORKERS, page = source.page(later);
      await_copies<STAGES - 1>();
      __syncwarp();
      source.complete(stages[slot], tile);
      softmax.add(a, stages[slot], [&](int row, int i) { return SEVERAL ? source.sees(positions[i], tile, row) : source.live(tile, row); });
      __syncwarp();
      if (later < end) source.fetch(stages[slot], later, page);
      commit_copies();
    }
    UNROLL for (int i = 0; i < 2; i++) {
      UNROLL for (int m = 4; m < 32; m *= 2) softmax.totals[i] += __shfl_xor_sync(ALL_LANES, softmax.totals[i], m);
      if (lane_id() < 4) shared_memory<Shared>().weights[warp][2 * lane_id() + i] = {softmax.tops[i], softmax.totals[i]};
    }
    softmax.sums.each([&](int member, int channel, float sum) {
      if (member < CHUNK) Ring::result(warp)[member][channel] = sum;
    });
  }
  source.finish(warp);
  store_part<Ring>(a, tokens);
}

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

// A request's first and latest tokens, end to end. Even warps bring the new keys and odd ones the values.
struct Recent {
  using Stage = ::Stage<PLAIN, PLAIN>;
  using Ring = Rings<Stage, SEVERAL ? 4 : 3, 1>;
  static constexpr bool CENTRING = false;
  const Arguments& a;
  Tokens tokens;
  int seat, length, skipped, count, begin = 0, end;  // skipped: the keys between the first tokens and the latest
  Head fresh;

  __device__ Recent(const Arguments& a, int request)
      : a(a), tokens(a, request), seat(seat_of(a, request)), length(length_of(a, request)) {
    skipped = max(length - (EXACT ? tokens.size() - 1 : 0) - int(a.latest) - int(a.first), 0);
    count = length - skipped, end = (count + TILE - 1) / TILE;
  }

  __device__ int key(int tile, int row) const { return tile * TILE + row + (tile * TILE + row < int(a.first) ? 0 : skipped); }
  __device__ int page(int) const { return seat; }
  __device__ bool live(int tile, int row) const { return key(tile, row) < length && key(tile, row) >= length - (tokens.size() - 1) - int(a.window); }
  __device__ bool sees(int position, int tile, int row) const {
    const int age = position - key(tile, row);
    return age >= 0 && age < int(a.window) && (key(tile, row) < int(a.first) || age < int(a.latest));
  }

  __device__ void fetch(Stage& stage, int tile, int page) const {
    const int first = a.first, own = key(tile, lane_id() % TILE);
    const int ring_row = own < first ? own : first + u32(own - first) % u32(a.exact_rows - first);
    const int wanted_row = EXACT && live(tile, lane_id() % TILE) ? ring_row : -1;
    constexpr int ACROSS = SIZE < 256 ? SIZE / 8 : 32;
    const int at = lane_id() % ACROSS * 16;
    const u8 *keys = a.exact_keys.at(page, 0, key_head()) + at, *values = a.exact_values.at(page, 0, key_head()) + at;
    UNROLL for (int i = 0; i < TILE; i += 32 / ACROSS) {
      const int row = i + lane_id() / ACROSS, from = __shfl_sync(ALL_LANES, wanted_row, row);
      UNROLL for (int on = 0; on < 2 * SIZE; on += 16 * ACROSS) {
        if (KEY_SIZE == SIZE || at + on < 2 * KEY_SIZE)
          copy_or_clear<16>(&stage.keys.rows[row][at + on], keys + on + times(max(from, 0), a.exact_keys.row_stride), from >= 0);
        copy_or_clear<16>(&stage.values.rows[row][at + on], values + on + times(max(from, 0), a.exact_values.row_stride), from >= 0);
      }
    }
  }

  __device__ static void prefetch_start(const Arguments& a, int seat) {
    if (CENTRED && threadIdx.x < SIZE) prefetch(a.value_mean + a.channels(seat, key_head()) + threadIdx.x);
    for (int i = threadIdx.x; EXACT && i < int(a.exact_rows) * GROUPS; i += 32 * WARPS) {
      prefetch(a.exact_keys.at(seat, i / GROUPS, key_head()) + i % KEY_GROUPS * 64);
      prefetch(a.exact_values.at(seat, i / GROUPS, key_head()) + i % GROUPS * 64);
    }
  }

  __device__ void prepare(int warp) {
    if (APPENDING && !SEVERAL && warp >= WARPS - 2) bring(warp, 0);
    for (int query = warp / 2; APPENDING && SEVERAL && query < tokens.count; query += WARPS / 2) bring(warp, query);
  }

  __device__ void bring(int warp, int query) {
    const int token = tokens.first + query;
    if (warp % 2) load_value(fresh, a, a.values.at(token, key_head()));
    else load_turned<KEY_NORM_KIND>(fresh, a, token, a.keys.at(token, key_head()), a.key_norm);
    UNROLL for (int j = 0; j < GROUPS; j++)
      if (j < KEY_GROUPS || warp % 2) reinterpret_cast<u16*>(shared_memory<Shared>().fresh[2 * query + warp % 2])[32 * j + lane_id()] = to_pair<BF16>(fresh[j], 0);
  }

  __device__ void complete(Stage& stage, int tile) const {
    if (!APPENDING || (!SEVERAL && tile != end - 1)) return;
    if (!SEVERAL) insert(stage, (count - 1) % TILE, 0);
    const int ahead = count - tokens.size() - tile * TILE;  // the tile's row for the first new token
    for (int row = max(ahead, 0); SEVERAL && row < min(ahead + tokens.count, TILE); row++) insert(stage, row, row - ahead);
    __syncwarp();
  }

  __device__ static void insert(Stage& stage, int row, int query) {
    const int side = lane_id() / 16;
    uint4* to = reinterpret_cast<uint4*>(side ? stage.values.rows[row] : stage.keys.rows[row]);
    for (int i = lane_id() % 16; i < (side ? SIZE : KEY_SIZE) / 8; i += 16) to[i] = reinterpret_cast<uint4*>(shared_memory<Shared>().fresh[2 * query + side])[i];
  }

  __device__ void finish(int warp) {
    if (APPENDING && !SEVERAL && warp >= WARPS - 2 && blockIdx.x % CHUNKS == 0) keep(warp, tokens.first);
    for (int query = (blockIdx.z * WARPS + warp) / 2; APPENDING && SEVERAL && query < tokens.count; query += gridDim.z * WARPS / 2) {
      load_head<GROUPS>(fresh, shared_memory<Shared>().fresh[2 * query + warp % 2]);
      keep(warp, tokens.first + query);
    }
  }

  __device__ void keep(int warp, int token) {
    if (KEY_GROUPS == GROUPS) store<GROUPS>(warp % 2, token);
    else if (warp % 2) store<GROUPS>(true, token);
    else store<KEY_GROUPS>(false, token);
  }

  template <int COUNT> __device__ void store(bool value, int token) {
    const int slot = a.slots[token], exact_slot = EXACT ? a.exact_slots[token] : -1;
    float mean[COUNT], spread[COUNT] = {};
    if (CENTRED) load_head<COUNT, 3>(mean, (value ? a.value_mean : a.key_mean) + a.channels(seat, key_head(), 32 * COUNT));
    if (CENTRED && COUNT == KEY_GROUPS) load_head<COUNT, 3>(spread, a.key_spread + a.channels(seat, key_head(), KEY_SIZE));
    if (const u32 rows = a.exact_rows; exact_slot >= 0 && exact_slot / rows < a.exact_pages)
      Tile<PLAIN, COUNT>::write({value ? a.exact_values : a.exact_keys}, exact_slot / rows, exact_slot % rows, key_head(), fresh);
    UNROLL for (int j = 0; j < COUNT * CENTRED; j++)
      fresh[j] = __fdividef(fresh[j] - mean[j], value ? 1 : spread[j]) * float(value ? a.value_gain : a.key_gain);
    if (!__any_sync(ALL_LANES, slot >= 0 && slot / PAGE_SIZE < a.pages)) return;
    const Store& store = value ? a.value_pages : a.key_pages;
    if (KEY_FORMAT != VALUE_FORMAT && value) Tile<VALUE_FORMAT, COUNT>::write(store, slot / PAGE_SIZE, slot % PAGE_SIZE, key_head(), fresh);
    else Tile<KEY_FORMAT, COUNT>::write(store, slot / PAGE_SIZE, slot % PAGE_SIZE, key_head(), fresh);
  }
};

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
