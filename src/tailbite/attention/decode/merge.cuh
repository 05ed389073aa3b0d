// Joins the results of a block's warps and of a request's pieces, and stores the output.
//
// A thread has four channels of one query, so a block's result travels as LETTERS letters of mail.cuh. As a rule a request's
// pieces form a tree with the last at its root: that of rank r collects Boxes::AT_ONCE from rank AT_ONCE * r + 1 on, which
// have lower indices. If a.apart, all post their results, and `merge_pieces` collects them.
#pragma once
#include "attention/decode/shared.cuh"
#include "attention/decode/work.cuh"

constexpr int LETTERS = (CHUNK * SIZE + 127) / 128;
constexpr int MERGERS = 8;  // the warps of `merge_pieces`

// The running softmax of four channels.
struct State {
  float top = FLOOR, total = 0, sums[4] = {};

  template <int COUNT> __device__ void join(const State (&others)[COUNT]) {
    float best = top;
    UNROLL for (const State& other : others) best = fmaxf(best, other.top);
    const float mine = fast_exp2(top - best);
    top = best, total *= mine;
    UNROLL for (float& sum : sums) sum *= mine;
    UNROLL for (const State& other : others) {
      const float share = fast_exp2(other.top - best);
      total += other.total * share;
      UNROLL for (int i = 0; i < 4; i++) sums[i] += other.sums[i] * share;
    }
  }

  // The best key's weight is 1, so the floor only meets a query that saw nothing.
  __device__ float reciprocal() const { return __fdividef(1, fmaxf(total, 0.5f)); }
  __device__ float log2_total() const { return top + log2f(total); }

  // The four means. The lowest byte of each gives way to a byte of the weight's logarithm.
  __device__ float4 packed() const {
    const u32 weight = __float_as_uint(log2_total());
    const auto mean = [&](int i) { return __uint_as_float(__byte_perm(__float_as_uint(sums[i] * reciprocal()), weight, 0x3214 + i)); };
    return {mean(0), mean(1), mean(2), mean(3)};
  }

  __device__ static State of(float4 v) {
    const auto bytes = [](float low, float high) { return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x40); };
    return {__uint_as_float(__byte_perm(bytes(v.x, v.y), bytes(v.z, v.w), 0x5410)), 1, {v.x, v.y, v.z, v.w}};
  }

  // As tiles.cuh's `rotate`, of the group that eight lanes have.
  __device__ void rotate() {
    const float a = sums[0] + sums[1], b = sums[0] - sums[1], c = sums[2] + sums[3], d = sums[2] - sums[3];
    sums[0] = a + c, sums[1] = b + d, sums[2] = a - c, sums[3] = b - d;
    UNROLL for (float& x : sums) {
      UNROLL for (int m = 1; m < 8; m *= 2) x = __shfl_xor_sync(ALL_LANES, x, m) + (lane_id() & m ? -x : x);
      x *= ROTATION_SCALE;
    }
  }
};

// This thread's place in a letter. Lanes past the last member repeat it.
struct Place {
  int index, member, channel;
  __device__ Place(int letter) : index(32 * letter + lane_id()), member(min(index / (SIZE / 4), CHUNK - 1)), channel(index % (SIZE / 4) * 4) {}
};

// Calls call(letter) for this warp's letters.
template <typename Call> __device__ void each_letter(Tokens tokens, int warp, Call call) {
  _Pragma("unroll 1") for (int letter = warp; letter < LETTERS && tokens.has(letter * 128 / SIZE); letter += WARPS) call(letter);
}

// A thread's share of its warp's letters. With more than one entry it lies in local memory, and so takes no registers.
struct Letters {
  float4 own[LETTERS / WARPS + 2];
  __device__ float4& operator[](int letter) { return own[letter / WARPS]; }
};

template <typename Ring> __device__ State join_warps(Place place) {
  const Shared& s = shared_memory<Shared>();
  State state, warps[Ring::WORKERS];
  UNROLL for (int warp = 0; warp < Ring::WORKERS; warp++) {
    const float2 weight = s.weights[warp][place.member];
    const float4 own = *reinterpret_cast<float4*>(&Ring::result(warp)[place.member][place.channel]);
    warps[warp] = {weight.x, weight.y, {own.x, own.y, own.z, own.w}};
  }
  state.join(warps);
  return state;
}

// What the pages hold, as the values that were written to them.
__device__ inline State restored(State state, const Arguments& a, Place place, int seat) {
  if (VALUE_FORMAT != PLAIN) state.rotate();
  UNROLL for (int i = 0; i < 4 * CENTRED; i++) state.sums[i] += state.total * a.value_mean[a.channels(seat, key_head()) + place.channel + i];
  return state;
}

// A letter's boxes for the pieces of one request, from the last to the first.
struct Boxes {
  static constexpr int AT_ONCE = 6;
  Mailbox* last;
  int stride;

  // A last piece that collects the others needs no box.
  __device__ Boxes(const Arguments& a, Work work, u32 chunk, int letter) : stride(u32(a.heads) / (SEVERAL ? MEMBERS : CHUNK) * LETTERS) {
    last = a.boxes + ((blockIdx.z * u32(a.posters) + work.last - (a.apart ? 0 : work.request)) * stride + chunk * LETTERS + letter);
  }

  __device__ Mailbox& operator[](int rank) const { return last[-rank * stride]; }

  // Waits for up to AT_ONCE pieces, whose ranks lie `step` apart and below `end`, and joins them to `state`.
  __device__ void collect(State& state, int first, int step, int end) const {
    Mailbox::Letter letters[AT_ONCE] = {};
    const auto due = [&](int i) { return first + i * step < end; };
    const auto box = [&](int i) { return &(*this)[first + i * step]; };
    await_letters<true>(letters, due, box);
    State others[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (due(i)) others[i] = State::of(box(i)->take(letters[i]));
    state.join(others);
  }
};

__device__ inline void store_output(const Arguments& a, State state, Place place, Tokens tokens, u32 chunk) {
  if (place.index >= CHUNK * SIZE / 4 || !tokens.has(place.member)) return;
  const int token = tokens.first + tokens.query(place.member), head = Tokens::head(place.member, chunk);
  if (SINK_KIND > 0) state.join({{number<SINK_KIND>(a.sinks, head) * LOG2_E, 1}});
  u16* out = reinterpret_cast<u16*>(a.out.at(token, head)) + place.channel;
  UNROLL for (int i = 0; i < 4; i++) out[i] = to_pair<BF16>(state.sums[i] * state.reciprocal() * float(a.v_factor), 0);
  if (a.lse.data && place.channel == 0) *reinterpret_cast<float*>(a.lse.at(token, head)) = state.log2_total() * (1 / LOG2_E);
}

// Has a block for each letter of each request, where a tree would have too much to read in too few blocks. It starts only
// once `attend_pieces` has awaited the kernel before, so all that the latter does not write can be read at once.
extern "C" __global__ void __launch_bounds__(32 * MERGERS, 3) merge_pieces(const __grid_constant__ Arguments a) {
  admit_next_kernel();
  auto& results = shared_memory<float4[MERGERS][32]>();
  const int warp = warp_id(), chunk = blockIdx.x / LETTERS, letter = blockIdx.x % LETTERS;
  const Work work = find_work<true>(a, length_of(a, lane_id()));
  const Tokens tokens(a, work.request);
  const Boxes boxes(a, work, chunk, letter);
  await_previous_kernel();
  if (!__any_sync(ALL_LANES, tokens.has(letter * 128 / SIZE))) return;
  State state, others[MERGERS - 1];
  _Pragma("unroll 1") for (int first = warp; __any_sync(ALL_LANES, first < work.pieces); first += MERGERS * Boxes::AT_ONCE)
    boxes.collect(state, first, MERGERS, work.pieces);
  if (warp) results[warp][lane_id()] = state.packed();
  __syncthreads();
  if (warp) return;
  UNROLL for (int i = 1; i < MERGERS; i++) others[i - 1] = State::of(results[i][lane_id()]);
  state.join(others);
  store_output(a, state, letter, tokens, chunk);
}
