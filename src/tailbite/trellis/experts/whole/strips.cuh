// A block's part of an expert's two products, in which no weight is formed (terms.cuh).
//
// A block takes whole strips of 16 columns, so no sum is split between blocks. In a round, each of its WORKERS warps takes
// one item: a strip's weights for a run of 128 inputs. A warp's copies run STAGES rounds ahead, on into the next product.
// Constants: those of format.cuh, for the matrices before the activation; DOWN_HALF_BITS; WORKERS; STAGES.
#pragma once
#include "trellis/experts/whole/letters.cuh"
#include "trellis/linear/terms.cuh"

constexpr int TILE = 16;

template <int RUNS_, int PANELS, int MATRICES, int HALVES_> struct Product {
  static constexpr int RUNS = RUNS_, HALVES = HALVES_, BYTES = TILE * HALVES;
  static constexpr int STRIPS = MATRICES * PANELS * 8, OWN = over(STRIPS, SHARERS);  // the most that a block has
  static constexpr int ITEMS = RUNS * OWN, ROUNDS = over(ITEMS, WORKERS), ROW_BYTES = PANELS * 128 * HALVES;
  static constexpr i64 MATRIX_BYTES = i64(8 * RUNS) * ROW_BYTES;
};

// Gate and up. Their panels alternate, and the blocks take turns along them, so the first panels are done early.
struct Up : Product<HIDDEN_RUNS, INNER_RUNS, FIRSTS, HALF_BITS> {
  static constexpr int FIRST_ROUND = 0;
  static constexpr bool ONE_MATRIX = SHARERS % (8 * FIRSTS) == 0;  // for each block
  __device__ static u32 item(u32 run, u32 own) { return own * RUNS + run; }
  __device__ static u32 strip(u32 own) { return own * SHARERS + blockIdx.x; }
  __device__ static bool has(u32 own) { return STRIPS % SHARERS == 0 || strip(own) < STRIPS; }
  __device__ static u32 matrix(u32 own) { return strip(own) / 8 % FIRSTS; }
};

// It goes run by run, so it needs the last panels of the middle late.
struct Down : Product<INNER_RUNS, HIDDEN_RUNS, 1, DOWN_HALF_BITS> {
  static constexpr int FIRST_ROUND = Up::ROUNDS;
  __device__ static u32 item(u32 run, u32 own) { return run * OWN + own; }
  __device__ static u32 strip(u32 own) { return blockIdx.x * STRIPS / SHARERS + own; }
  __device__ static bool has(u32 own) { return STRIPS % SHARERS == 0 || strip(own) < (blockIdx.x + 1) * STRIPS / SHARERS; }
};

constexpr int ROUNDS = Up::ROUNDS + Down::ROUNDS;
constexpr int STRIDE = staged_bytes(larger(Up::BYTES, Down::BYTES));

// A run of rotated inputs with a scale of its own, as the tensor core takes them: each byte four times, or each fp16
// number twice.
struct Inputs {
  uint4 words[2][4][2][4];  // by step of 64 inputs, four within a tile, high or low byte, and row of tiles
  float2 line;              // the slope and the offset that turn the tensor core's sums into true ones

  __device__ void store(float (&v)[4]) {
    butterflies(v);
    u32 peak = magnitude(1e-30f);
    UNROLL for (int i = 0; i < 4; i++) peak = max(peak, magnitude(v[i]));
    const float top = __uint_as_float(__reduce_max_sync(ALL_LANES, peak));
    const float scale = __fdividef(PEAK, top), factor = top * (ROTATION_NORM / PEAK);
    auto& planes = words[lane_id() / 16][lane_id() % 4];
    u32 high[4], low[4];
    int total = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const int q = __float2int_rn(v[i] * scale);
      high[i] = MUL1 ? __byte_perm(q + 128, 0, 0x1111) : to_pair(v[i] * scale, v[i] * scale);
      low[i] = MUL1 ? __byte_perm(q, 0, 0) : 0, total += q;
    }
    store_words<4>(&planes[0][lane_id() / 4 % 4], high), store_words<4>(&planes[1][lane_id() / 4 % 4], low);
    line = MUL1 ? float2{MUL1_SLOPE * factor, MUL1_OFFSET * factor * __reduce_add_sync(ALL_LANES, total)} : float2{factor, 0.f};
  }
};

// Where an item's weights and inputs lie. These are worked out while the kernel ahead still runs.
struct alignas(16) Order {
  i64 source;         // from the expert's first matrix of the product
  int inputs, stage;  // in bytes; no inputs, if negative: the warp rests in this round
};

struct Strips {
  u8 rings[WORKERS][STAGES][8][STRIDE];
  Order orders[ROUNDS * WORKERS];
  Inputs inputs[FIRSTS * HIDDEN_RUNS + INNER_RUNS];
  float up_sums[Up::ITEMS][TILE], down_sums[Down::ITEMS][TILE];

  __device__ Inputs& up_inputs(int matrix, int run) { return inputs[matrix * HIDDEN_RUNS + run]; }
  __device__ Inputs& down_inputs(int run) { return inputs[FIRSTS * HIDDEN_RUNS + run]; }

  // `apart` is the distance from the stack of gates to that of ups.
  __device__ void write_order(u32 at, i64 apart) {
    Order order{0, -1, int((at % WORKERS * STAGES + at / WORKERS % STAGES) * 8 * STRIDE)};
    auto offset = [&](const Inputs& own) { return int((&own - inputs) * sizeof(Inputs)); };
    if (const u32 own = at / Up::RUNS, run = at % Up::RUNS; at < Up::ITEMS && Up::has(own)) {
      const u32 tile = Up::strip(own) / (8 * FIRSTS) * 8 + Up::strip(own) % 8;
      order.source = Up::matrix(own) * apart + run * 8 * Up::ROW_BYTES + tile * Up::BYTES;
      order.inputs = offset(up_inputs(Up::matrix(own), run));
    } else if (const u32 item = at - Up::ROUNDS * WORKERS; item < Down::ITEMS && Down::has(item % Down::OWN)) {
      order.source = item / Down::OWN * 8 * Down::ROW_BYTES + Down::strip(item % Down::OWN) * Down::BYTES;
      order.inputs = offset(down_inputs(item / Down::OWN));
    }
    orders[at] = order;
  }

  // Adds up the runs of the block's strips from `first` to `end`, and posts them. For `threads` threads.
  template <typename P>
  __device__ static void post(const float (&sums)[P::ITEMS][TILE], Panel* panels, u32 first, u32 end, u32 thread, u32 threads) {
#pragma unroll 1
    for (u32 at = first * TILE + 2 * thread; at < end * TILE && P::has(at / TILE); at += 2 * threads) {
      float a = 0, b = 0;
      UNROLL for (int run = 0; run < P::RUNS; run++) {
        const float2 two = *(const float2*)&sums[P::item(run, at / TILE)][at % TILE];
        a += two.x, b += two.y;
      }
      const u32 column = P::strip(at / TILE) * TILE + at % TILE;
      panels[column / 128].of(column % 128).post(a, b);
    }
    __syncwarp();
  }
};

// A warp on its way through the rounds.
struct Worker {
  Strips& strips;
  const u32 warp, g, t;
  const u32 target;
  const u8 *up, *down;  // the lane's place in the expert's matrices

  __device__ Worker(Strips& strips, u32 warp)
      : strips(strips), warp(warp), g(opaque(lane_id() / 4)), t(opaque(lane_id() % 4)),
        target(opaque(shared_address(strips.rings) + lane_id() / 8 * STRIDE + lane_id() % 8 * 16)) {}

  __device__ void aim(const u8* first_matrix, const u8* down_matrix) {
    const u32 row = lane_id() / 8, at = lane_id() % 8 * 16;
    up = first_matrix + opaque(row * Up::ROW_BYTES + at), down = down_matrix + opaque(row * Down::ROW_BYTES + at);
  }

  template <typename P> __device__ static bool rests(const Order& order) {
    return (P::ITEMS % WORKERS || P::STRIPS % SHARERS) && order.inputs < 0;
  }

  template <typename P> __device__ void copy(const u8* matrix, const Order order) const {
    if (rests<P>(order)) return;
    const u32 to = target + order.stage;
    UNROLL for (int row = 0; row < 8; row += 4)
      UNROLL for (int at = 0; at < P::BYTES; at += 128)
        if (at + 128 <= P::BYTES || at + lane_id() % 8 * 16 < P::BYTES)
          copy_async_once(to + row * STRIDE + at, matrix + order.source + row * P::ROW_BYTES + at);
  }

  template <bool MAYBE_UP = true> __device__ void fetch(u32 round) const {
    if (MAYBE_UP && round < Up::ROUNDS) copy<Up>(up, strips.orders[round * WORKERS + warp]);
    else if (round < ROUNDS) copy<Down>(down, strips.orders[round * WORKERS + warp]);
    commit_copies();
  }

  // Leaves an item's 16 sums at `out`, which points at the lane's own.
  //
  // Each pair of columns of the tensor core's B operand holds another four of a tile's inputs, so one load serves a step.
  // The products with each four have sums of their own, of which the lanes with t == four hold the right columns.
  template <typename P> __device__ void multiply_item(const u8* tiles, const u8* inputs, float2 line, float* out) const {
    u32 repeated[2][4];
    UNROLL for (int step = 0; step < 2; step++) load_words<4>(repeated[step], inputs + 512 * step);
    await_copies<STAGES - 1>();
    __syncwarp();
    Sum sums[4][4] = {};
    UNROLL for (int step = 0; step < 2; step++) {
      const Run<32, P::HALVES> run((const u32*)(tiles + step * 4 * STRIDE), g);
      UNROLL for (int i = 0; i < 8; i++) {
        const int at = i / 2 * 8 + i % 2 * 2, input = i / 2 * 2 + i % 2 * 8;
        const u32 a[4] = {summands(run.state(at)), summands(run.state(at + 4)), summands(run.state(at + 1)),
                          summands(run.state(at + 5))};
        mma(sums[input / 4], a, repeated[step][input % 4], repeated[step][input % 4 + 1]);
      }
    }
    auto own = [&](int i) { return t & 2 ? (t & 1 ? sums[3][i] : sums[2][i]) : t & 1 ? sums[1][i] : sums[0][i]; };
    // Under mul1, the sum over 64 inputs still fits an int: 64 * 1020 * PEAK.
    const Sum a = MUL1 ? 256 * own(0) + own(1) : own(0), b = MUL1 ? 256 * own(2) + own(3) : own(2);
    const float half = (t & 1 ? b : a) + __shfl_xor_sync(ALL_LANES, t & 1 ? a : b, 1);
    const float sum = (half + __shfl_xor_sync(ALL_LANES, half, 2)) * line.x + line.y;
    if (t < 2) *out = sum;
  }

  // Calls `before` and `after` with the number of each of the product's rounds.
  template <typename P, typename Before, typename After>
  __device__ void multiply(float (&sums)[P::ITEMS][TILE], Before before, After after) const {
    constexpr int AT_ONCE = P::ROUNDS <= 6 ? P::ROUNDS : 1;
    const u8 *tiles = (u8*)strips.rings + opaque(t * STRIDE), *inputs = (u8*)strips.inputs + opaque(lane_id() * 16);
    float* out = sums[0] + opaque(warp * TILE + g + t % 2 * 8);
#pragma unroll AT_ONCE
    for (u32 round = 0; round < P::ROUNDS; round++, out += WORKERS * TILE) {
      const Order order = strips.orders[(P::FIRST_ROUND + round) * WORKERS + warp];
      before(round);
      if (!rests<P>(order))
        multiply_item<P>(tiles + order.stage, inputs + order.inputs, ((Inputs*)((u8*)strips.inputs + order.inputs))->line, out);
      __syncwarp();
      after(round);
      fetch<P::FIRST_ROUND == 0>(P::FIRST_ROUND + round + STAGES);
    }
  }
};
