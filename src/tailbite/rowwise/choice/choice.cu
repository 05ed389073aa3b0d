// The choice of a token for each row, as reference.py defines it, in two launches.
//
// `summarize` spreads a row over the card. A warp edits the logits of one group of tokens and notes the group's best
// score, its mass and the winner of its Gumbel race. `decide` has a block for each row. Greedy and plain draws need only
// those notes; the cuts go back to the scores, but only of the groups that can matter. Sums have a fixed order and
// atomics are on integers, so every run gives the same bits.
// Constants: LONGEST_MATCH, MOST_LOGPROBS; MULTIPLIER_0 to MULTIPLIER_3.
#include "runtime/warp.cuh"

constexpr int GROUP = 256, SLICE_THREADS = 256, SLICE = SLICE_THREADS / 32 * GROUP, ROW_THREADS = 1024;
constexpr float LN_2 = 0.693147181f, LARGEST_SCORE = 1e38f, LARGEST_DRY = 1e30f;
constexpr u32 BREAKER = 1u << 31;
enum Kind { KIND_FP16, KIND_BF16, KIND_FP32 };
enum Fault { NO_FAULT, NOT_FINITE, NO_TOKEN };

// records.py packs it and explains the fields.
struct alignas(16) Row {
  u32* text;
  u32 key[2];
  int source, forced, length;
  u32 last;
  int bans_at, bans, mask_at, mask_words, cut, draft;
  const uint2* biases;
  int bias_count, prompt_length, range, dry_allowed, top_k, logprobs;
  float heat, gap, min_p, top_p, repetition, presence, frequency, dry_multiplier, dry_log2_base, spare;
};
static_assert(sizeof(Row) == 128);

// A number and its token, in bits that order as the numbers do, and the first of equals highest. 0 is below all.
using Rank = u64;
constexpr int TOKEN_BITS = 23, RANK_BITS = 32 + TOKEN_BITS, LAST_TOKEN = (1 << TOKEN_BITS) - 1;

__device__ inline Rank rank_of(float v, int token) {
  const u32 bits = __float_as_uint(v + 0.f);  // -0 becomes 0
  return Rank(bits ^ (u32(int(bits) >> 31) | 1u << 31)) << TOKEN_BITS | u32(LAST_TOKEN - token);
}
__device__ inline int token_of(Rank rank) { return LAST_TOKEN - int(rank & LAST_TOKEN); }
__device__ inline float value_of(Rank rank) {
  const u32 bits = rank >> TOKEN_BITS;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}
__device__ inline Rank higher(Rank a, Rank b) { return a > b ? a : b; }

__device__ inline Rank warp_max(Rank mine) {
  const u32 high = __reduce_max_sync(ALL_LANES, u32(mine >> 32));
  return Rank(high) << 32 | __reduce_max_sync(ALL_LANES, u32(mine >> 32) == high ? u32(mine) : 0u);
}

struct Notes {
  Rank best_logit, best_score;
  Rank best_noisy, winner;      // one token, by its score with noise and without
  float logit_mass, score_mass;  // relative to the group's own best
};

struct Choice {
  const u8* logits;  // [any, vocabulary]
  const Row* rows;   // followed by their bans and masks
  Notes* notes;      // [rows, groups]
  float* scores;     // [rows with a cut, groups * GROUP]
  int* results;      // tokens [rows], faults [rows], then reports [rows, report_words]
  int* kept;         // the tokens and the faults again, since `results` lies on the host
  i64 kind, stride, vocabulary, groups, report_words;
};

// A lane's eight numbers of a group: two runs of four, half a group apart.
struct Eight {
  float v[8];
  int first;

  __device__ explicit Eight(int group) : first(group * GROUP + lane_id() * 4) {}
  __device__ int token(int i) const { return first + i / 4 * (GROUP / 2) + i % 4; }
  __device__ Rank rank(int i) const { return rank_of(v[i], token(i)); }

  __device__ void load(const float* row) {
    UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 run = __ldcg((const float4*)(row + token(i)));
      v[i] = run.x, v[i + 1] = run.y, v[i + 2] = run.z, v[i + 3] = run.w;
    }
  }
  __device__ void store(float* row) const {
    UNROLL for (int i = 0; i < 8; i += 4) *(float4*)(row + token(i)) = float4{v[i], v[i + 1], v[i + 2], v[i + 3]};
  }
  __device__ Rank best() const {
    float top = v[0];
    int place = token(0);
    UNROLL for (int i = 1; i < 8; i++)
      if (v[i] > top) top = v[i], place = token(i);
    return warp_max(rank_of(top, place));
  }
  __device__ float mass(float peak, float scale) const {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += fast_exp2((v[i] - peak) * scale);
    return warp_sum(peak == negative_infinity() ? 0.f : sum);
  }
};

// One row. A NaN is read as infinity, so that no maximum loses it, and a token past the end as -infinity.
struct Logits {
  const u8* start;
  int kind, vocabulary;

  __device__ Logits(const Choice& p, const Row& row)
      : start(p.logits + row.source * p.stride * (p.kind == KIND_FP32 ? 4 : 2)), kind(p.kind), vocabulary(p.vocabulary) {}

  __device__ float operator[](int token) const {
    if (kind == KIND_FP32) return __ldcg((const float*)start + token);
    const u16 bits = __ldcg((const u16*)start + token);
    return kind == KIND_BF16 ? to_float<true>(u32(bits)) : to_float<false>(u32(bits));
  }
  __device__ Eight group(int group) const {
    Eight x(group);
    if (i64(start) % (kind == KIND_FP32 ? 16 : 8) || (group + 1) * GROUP > vocabulary) {
      UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.token(i) < vocabulary ? (*this)[x.token(i)] : negative_infinity();
    } else if (kind == KIND_FP32) {
      x.load((const float*)start);
    } else {
      uint2 runs[2];
      UNROLL for (int i = 0; i < 2; i++) runs[i] = __ldcg((const uint2*)((const u16*)start + x.token(4 * i)));
      UNROLL for (int i = 0; i < 8; i++)
        x.v[i] = kind == KIND_BF16 ? to_float<true>(runs[i / 4], i % 4) : to_float<false>(runs[i / 4], i % 4);
    }
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = fminf(x.v[i], -negative_infinity());
    return x;
  }
};

// The score plus the temperature times Gumbel noise.
struct Race {
  u32 key[2];
  float heat;

  __device__ explicit Race(const Row& row) : key{row.key[0], row.key[1]}, heat(row.heat) {}
  __device__ float noisy(float score, int token) const {
    u32 bits = token * u32(MULTIPLIER_0) + key[0];
    bits = (bits ^ bits >> 17) * u32(MULTIPLIER_1) + key[1];
    bits = (bits ^ bits >> 11) * u32(MULTIPLIER_2);
    bits = (bits ^ bits >> 15) * u32(MULTIPLIER_3);
    const float u = (float(bits >> 1) + 0.5f) * 0x1.fffffep-32f;
    // Winners have a small u, of which 1 - u would keep few bits.
    const float wait = u < 0.03125f ? u * fmaf(u, fmaf(u, fmaf(u, 0.25f, 1 / 3.f), 0.5f), 1.f) : -LN_2 * quick_log2(1 - u);
    return fmaf(-LN_2 * heat, quick_log2(wait), score);
  }
};

// What the lists and the text say about each token of a slice. Every block reads the whole text: that needs no counts
// to be kept, and takes far less time than attention does over the same tokens.
struct Edits {
  static constexpr u32 BANNED = 1, IN_RANGE = 2, WRITTEN = 4;  // WRITTEN once for each time in the answer
  float biases[SLICE];
  u32 marks[SLICE], matches[SLICE];  // a match of n tokens sets the n lowest bits

  __device__ void gather(const Row& row, const int* words, u32 first) {
    for (int i = threadIdx.x; i < SLICE; i += SLICE_THREADS) biases[i] = 0, marks[i] = matches[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < row.bans; i += SLICE_THREADS)
      if (const u32 slot = words[row.bans_at + i] - first; slot < SLICE) atomicOr(&marks[slot], BANNED);
    for (int i = threadIdx.x; i < row.bias_count; i += SLICE_THREADS)
      if (const uint2 entry = row.biases[i]; entry.x - first < SLICE) biases[entry.x - first] = __uint_as_float(entry.y);
    if (row.length) read_text(row, first);
    __syncthreads();
  }

  // The last token comes in the row, and is stored for the launches that follow.
  __device__ void read_text(const Row& row, u32 first) {
    static_assert(LONGEST_MATCH == 32);
    const u32 *const text = row.text, last = row.last;
    const int end = row.length - 1, range_start = row.length - row.range, answer_start = row.prompt_length;
    const bool dry = row.dry_multiplier != 0 && last < BREAKER;
    auto note = [&](int i, u32 entry) {
      const u32 slot = (entry & ~BREAKER) - first;
      if (slot >= SLICE) return;
      if (i >= range_start) atomicOr(&marks[slot], IN_RANGE);
      if (i >= answer_start) atomicAdd(&marks[slot], WRITTEN);
      if (!dry || entry >= BREAKER || !i || text[i - 1] != last || atomicOr(&matches[slot], 1u) == ~0u) return;
      int n = 1;
      while (n < min(i, LONGEST_MATCH) && text[end - n] < BREAKER && text[i - 1 - n] == text[end - n]) n++;
      atomicOr(&matches[slot], ~0u >> (32 - n));
    };
    const int start = dry ? 0 : max(min(range_start, answer_start), 0) / 4 * 4, whole = end / 4 * 4;
    for (int i = start + threadIdx.x * 4; i < whole; i += SLICE_THREADS * 4) {
      const uint4 run = *(const uint4*)(text + i);
      note(i, run.x), note(i + 1, run.y), note(i + 2, run.z), note(i + 3, run.w);
    }
    if (const int i = whole + threadIdx.x; i <= end) note(i, i == end ? last : text[i]);
    if (!first && !threadIdx.x) row.text[end] = last;
  }

  __device__ float apply(const Row& row, float score, int slot) const {
    const u32 mark = marks[slot], match = matches[slot];
    score += biases[slot];
    if (!(mark | match)) return score;
    if (mark & IN_RANGE) score = fminf(score > 0 ? score / row.repetition : score * row.repetition, LARGEST_SCORE);
    if (mark >= WRITTEN) score -= __fmul_rn(float(mark / WRITTEN), row.frequency) + row.presence;
    if (const int excess = __popc(match) - row.dry_allowed; excess >= 0)
      score -= fminf(row.dry_multiplier * fast_exp2(excess * row.dry_log2_base), LARGEST_DRY);
    return mark & BANNED ? negative_infinity() : score;
  }
};

// Grid (rows, slices).
extern "C" __global__ void __launch_bounds__(SLICE_THREADS) summarize(const Choice p) {
  admit_next_kernel();
  await_previous_kernel();
  const Row row = p.rows[blockIdx.x];
  const int* words = (const int*)p.rows;
  const int group = blockIdx.y * (SLICE / GROUP) + warp_id();
  Eight x = Logits(p, row).group(group);
  Edits& edits = shared_memory<Edits>();
  const bool edited = row.length | row.bans | row.bias_count, masked = row.mask_words >= 0;
  if (edited) edits.gather(row, words, blockIdx.y * SLICE);
  if (group >= p.groups) return;

  Notes notes = {};
  notes.best_score = notes.best_logit = x.best();
  if (row.logprobs >= 0) notes.logit_mass = x.mass(value_of(notes.best_logit), LOG2_E);
  if (masked) {
    UNROLL for (int run = 0; run < 8; run += 4) {
      const int token = x.token(run), bits = token / 32 < row.mask_words ? words[row.mask_at + token / 32] >> token % 32 : 0;
      UNROLL for (int i = 0; i < 4; i++) x.v[run + i] = bits >> i & 1 ? x.v[run + i] : negative_infinity();
    }
  }
  if (edited) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = edits.apply(row, x.v[i], x.token(i) % SLICE);
  }
  if (edited || masked) notes.best_score = x.best();
  if (row.heat) {
    const Race race(row);
    Eight noisy = x;
    UNROLL for (int i = 0; i < 8; i++) noisy.v[i] = race.noisy(x.v[i], x.token(i));
    notes.best_noisy = noisy.best();
    if (row.cut >= 0) {
      x.store(p.scores + row.cut * p.groups * GROUP);
      UNROLL for (int i = 0; i < 8; i++)
        if (x.token(i) == token_of(notes.best_noisy)) notes.winner = x.rank(i);
      notes.winner = warp_max(notes.winner);
      notes.score_mass = x.mass(value_of(notes.best_score), LOG2_E / row.heat);
    }
  }
  if (!lane_id()) p.notes[blockIdx.x * p.groups + group] = notes;
}

constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS;

struct Board {
  Rank ranks[32], top[32];
  float sums[32];
  int counts[32], histogram[DIGITS];
  int digit, above, among, listed;
};
static_assert(DIGITS == 2 * ROW_THREADS && RANK_BITS % DIGIT_BITS == 0 && MOST_LOGPROBS <= 32 && sizeof(Board) <= 9 << 10);

// A block's work on one row. All its threads call each function, and all get the result.
struct Team {
  const Notes* notes;
  int groups, warp;
  Board& board;

  __device__ Rank max_of(Rank mine) const {
    mine = warp_max(mine);
    __syncthreads();
    if (!lane_id()) board.ranks[warp] = mine;
    __syncthreads();
    return warp_max(board.ranks[lane_id()]);
  }
  __device__ float sum_of(float mine) const {
    mine = warp_sum(mine);
    __syncthreads();
    if (!lane_id()) board.sums[warp] = mine;
    __syncthreads();
    return warp_sum(board.sums[lane_id()]);
  }
  __device__ int sum_before(int mine) const {
    int running = mine;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_sync(ALL_LANES, running, lane_id() + 32 - step);
      if (lane_id() >= step) running += other;
    }
    if (lane_id() == 31) board.counts[warp] = running;
    __syncthreads();
    return running - mine + __reduce_add_sync(ALL_LANES, lane_id() < warp ? board.counts[lane_id()] : 0);
  }

  template <typename Visit> __device__ void each_note(Visit visit) const {
    for (int group = threadIdx.x; group < groups; group += ROW_THREADS) visit(notes[group]);
  }
  // A whole warp visits each group that is wanted.
  template <typename Wanted, typename Visit> __device__ void each_group(Wanted wanted, Visit visit) const {
    for (int first = warp; first < groups; first += ROW_THREADS) {
      const int mine = first + 32 * lane_id();
      for (u32 left = __ballot_sync(ALL_LANES, mine < groups && wanted(notes[mine])); left; left &= left - 1)
        visit(first + 32 * (__ffs(left) - 1));
    }
  }

  // Raises `floor` until only `count` of the ranks that `each` gives reach it, by a digit in each pass. With fewer
  // passes than a rank has digits, more may be left.
  template <typename Each> __device__ Rank select(Rank floor, int count, int passes, Each each) const {
    Rank prefix = 0;
    for (int shift = RANK_BITS - DIGIT_BITS; passes--; shift -= DIGIT_BITS) {
      __syncthreads();
      board.histogram[threadIdx.x] = board.histogram[threadIdx.x + ROW_THREADS] = 0;
      if (!threadIdx.x) board.among = 0;
      __syncthreads();
      each(floor, [&](Rank rank) {
        if (const Rank digit = (rank - prefix) >> shift; rank >= floor && digit < DIGITS) atomicAdd(&board.histogram[digit], 1);
      });
      __syncthreads();
      const int digit = DIGITS - 1 - 2 * threadIdx.x, upper = board.histogram[digit], lower = board.histogram[digit - 1];
      const int above = sum_before(upper + lower);
      if (above < count && count <= above + upper + lower) {
        const bool is_upper = count <= above + upper;
        board.digit = digit - !is_upper, board.above = is_upper ? above : above + upper, board.among = is_upper ? upper : lower;
      }
      __syncthreads();
      if (!board.among) break;  // there are fewer than `count`
      prefix |= Rank(board.digit) << shift, floor = higher(floor, prefix), count -= board.above;
      if (board.among == count) break;
    }
    return floor;
  }

  // The floor that leaves the best `count` tokens. The best `count` groups give one that leaves few more.
  template <typename Best, typename Load> __device__ Rank keep(Rank floor, int count, Best best, Load load) const {
    if (count <= groups)
      floor = select(floor, count, 2, [&](Rank, auto tally) { each_note([&](const Notes& n) { tally(best(n)); }); });
    return select(floor, count, RANK_BITS / DIGIT_BITS, [&](Rank least, auto tally) {
      each_group([&](const Notes& n) { return best(n) >= least; }, [&](int group) {
        const Eight x = load(group);
        UNROLL for (int i = 0; i < 8; i++) tally(x.rank(i));
      });
    });
  }
};

// The winner among all tokens also wins among those that top-p keeps, if it is one of them. If it is not, neither is
// any token below it, and the race is decided among those above. That takes 1 - ln(top_p) rounds on average.
__device__ int draw_with_cuts(const Team& team, const Row& row, const float* scores, Rank best) {
  const Race race(row);
  const float peak = value_of(best), scale = LOG2_E / row.heat;
  auto load = [&](int group) {
    Eight x(group);
    return x.load(scores), x;
  };
  auto mass_from = [&](Rank floor) {
    float sum = 0;
    team.each_group([&](const Notes& n) { return n.best_score >= floor; }, [&](int group) {
      const Eight x = load(group);
      UNROLL for (int i = 0; i < 8; i++) sum += x.rank(i) >= floor ? fast_exp2((x.v[i] - peak) * scale) : 0.f;
    });
    return team.sum_of(sum);
  };
  auto winner_from = [&](Rank floor) {
    Rank mine = 0;
    team.each_note([&](const Notes& n) { mine = higher(mine, n.winner >= floor ? n.best_noisy : 0); });
    const Rank known = team.max_of(mine);
    team.each_group([&](const Notes& n) { return n.best_score >= floor && n.best_noisy > known; }, [&](int group) {
      const Eight x = load(group);
      UNROLL for (int i = 0; i < 8; i++)
        if (x.rank(i) >= floor) mine = higher(mine, rank_of(race.noisy(x.v[i], x.token(i)), x.token(i)));
    });
    const int token = token_of(team.max_of(mine));
    return rank_of(__ldcg(scores + token), token);
  };

  Rank floor = rank_of(peak + row.gap, LAST_TOKEN);
  if (row.top_k) floor = team.keep(floor, row.top_k, [](const Notes& n) { return n.best_score; }, load);
  Rank winner = winner_from(floor);
  if (row.top_p >= 1 || winner == best) return token_of(winner);
  float total = 0;
  if (row.top_k || row.min_p) {
    total = mass_from(floor);
  } else {
    team.each_note([&](const Notes& n) { total += n.score_mass * fast_exp2((value_of(n.best_score) - peak) * scale); });
    total = team.sum_of(total);
  }
  while (winner != best && mass_from(winner + 1) >= row.top_p * total) winner = winner_from(winner + 1);
  return token_of(winner);
}

// to: the token's log-probability, how many of the likeliest follow, and each of those with its own.
__device__ void report(const Team& team, const Logits& logits, int count, int token, float peak, int* to) {
  float mass = 0;
  team.each_note([&](const Notes& n) { mass += n.logit_mass * fast_exp2((value_of(n.best_logit) - peak) * LOG2_E); });
  const float log_mass = logf(team.sum_of(mass));
  auto logprob = [&](float logit) { return int(__float_as_uint(logit - peak - log_mass)); };
  Board& board = team.board;
  if (!threadIdx.x) board.listed = 0;
  if (count) {
    auto load = [&](int group) { return logits.group(group); };
    const Rank finite = rank_of(negative_infinity(), 0) + 1;
    const Rank floor = team.keep(finite, count, [](const Notes& n) { return n.best_logit; }, load);
    team.each_group([&](const Notes& n) { return n.best_logit >= floor; }, [&](int group) {
      const Eight x = load(group);
      UNROLL for (int i = 0; i < 8; i++)
        if (x.rank(i) >= floor) board.top[atomicAdd(&board.listed, 1) % 32] = x.rank(i);
    });
  }
  __syncthreads();
  const int listed = min(board.listed, count);
  if (!threadIdx.x) to[0] = logprob(logits[token]), to[1] = listed;
  if (threadIdx.x >= listed) return;
  const Rank mine = board.top[threadIdx.x];
  int place = 0;
  for (int i = 0; i < listed; i++) place += board.top[i] > mine;
  to[2 + 2 * place] = token_of(mine), to[3 + 2 * place] = logprob(value_of(mine));
}

// Grid (rows).
extern "C" __global__ void __launch_bounds__(ROW_THREADS) decide(const Choice p) {
  admit_next_kernel();
  await_previous_kernel();
  const Row& row = p.rows[blockIdx.x];
  const Team team{p.notes + blockIdx.x * p.groups, int(p.groups), warp_id(), shared_memory<Board>()};
  const int forced = row.forced, cut = row.cut, logprobs = row.logprobs;
  const bool greedy = !row.heat;
  Rank best_logit = 0, best = 0, best_noisy = 0;
  team.each_note([&](const Notes& n) {
    best_logit = higher(best_logit, n.best_logit), best = higher(best, n.best_score), best_noisy = higher(best_noisy, n.best_noisy);
  });
  const float peak = value_of(team.max_of(best_logit));
  best = team.max_of(best);
  Fault fault = forced < 0 && value_of(best) == negative_infinity() ? NO_TOKEN : NO_FAULT;
  if (fabsf(peak) == -negative_infinity()) fault = NOT_FINITE;
  int token;
  if (forced >= 0 || fault) token = max(forced, 0);
  else if (greedy) token = token_of(best);
  else if (cut < 0) token = token_of(team.max_of(best_noisy));
  else token = draw_with_cuts(team, row, p.scores + cut * p.groups * GROUP, best);
  if (!threadIdx.x) p.results[blockIdx.x] = token, p.results[gridDim.x + blockIdx.x] = fault;
  if (!threadIdx.x) p.kept[blockIdx.x] = token, p.kept[gridDim.x + blockIdx.x] = fault;
  if (logprobs >= 0 && !fault)
    report(team, Logits(p, row), logprobs, token, peak, p.results + 2 * gridDim.x + blockIdx.x * p.report_words);
}
