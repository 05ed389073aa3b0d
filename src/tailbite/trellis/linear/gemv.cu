// y = x W for up to four rows, with both rotations, in one launch. It multiplies as terms.cuh says.
//
// WARPS multipliers rotate the inputs and take the weights. One more warp for each row, its ender, takes their sums of
// each panel to the output. All that can be done before the last sums arrive, it does while they multiply.
// Constants: those of product.cuh; ROUNDS, the runs of 128 inputs that one warp rotates; PASS, the panels
// whose sums can wait for the enders; ADAPTED, whether the matrices have low-rank updates.
#include "runtime/mail.cuh"
#include "trellis/linear/low_rank.cuh"
#include "trellis/linear/product.cuh"
#include "trellis/linear/terms.cuh"

constexpr int MULTIPLIERS = 32 * WARPS, THREADS = MULTIPLIERS + 32 * ROWS;

// The barriers. The first two are among the multipliers, and there is one of each of the last two for each turn.
enum { ROTATED = 1, STORED, TOTALLED, FILLED, EMPTIED = FILLED + PASS };

struct Memory {
  WeightStream::Ring rings[WARPS];
  Partials partials[PASS][ROWS][LAYERS];  // panels take turns
  // The inputs from step `origin` on, round the end of k if need be.
  u8 activations[ROWS][ROUNDS * WARPS * 256 + 16];
  int totals[ROWS][ROUNDS * WARPS];  // of each 128 activations
  u32 peaks[ROWS][WARPS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

#if ADAPTED
using Arguments = Adapted;
#else
using Arguments = Product;
#endif
__device__ inline const Adapted& adapted(const Product& p) { return static_cast<const Adapted&>(p); }

__device__ inline float peak_of(const Memory& memory, int row) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, memory.peaks[row][lane_id() % WARPS]));
}

// The step that has the first activations, as seen from a panel. A block that needs all of k holds it in order.
__device__ inline int origin(const Share& share, int panel) {
  return share.last - share.first < share.panel_steps ? share.first : panel * share.panel_steps;
}

// A multiplier's part of the block's inputs. Making it starts the loads of the constants.
struct Activations {
  const int warp, units;
  u32 sources[ROUNDS];
  Factors factors[ROUNDS];
  Inputs inputs[ROWS][ROUNDS];

  __device__ Activations(const Product& p, const Share& share, int warp)
      : warp(warp), units(min(share.last - share.first, share.panel_steps) / 2) {
    const u32 first = (origin(share, share.first_panel) - share.first_panel * share.panel_steps) * 64 + threadIdx.x * 4;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const u32 place = first + round * WARPS * 128;
      sources[round] = min(place, place - u32(p.k));
      if (needs(round)) factors[round].load(p, share.matrix.suh + share.expert * p.k, sources[round]);
    }
  }

  __device__ bool needs(int round) const { return round * WARPS + warp < units; }

  __device__ void load(const Product& p) {
    UNROLL for (int i = 0; i < ROWS * ROUNDS; i++) {
      const int row = p.output_row(blockIdx.y, i / ROUNDS), round = i % ROUNDS;
      if (needs(round) && row >= 0) inputs[i / ROUNDS][round].load(p, p.input(row), sources[round]);
    }
  }

  // Leaves the block's part of (x * suh) P in shared memory.
  __device__ void share(const Product& p, Memory& memory) const {
    const bool busy = ROUNDS > 1 || needs(0);
    float v[ROWS][ROUNDS][4];
    UNROLL for (int row = 0; row < ROWS; row++) {
      u32 peak = magnitude(1e-30f);
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        if (!busy) break;
        inputs[row][round].scale(v[row][round], p, factors[round]);
        butterflies(v[row][round]);
        UNROLL for (int i = 0; i < 4; i++) peak = max(peak, magnitude(v[row][round][i]));
      }
      memory.peaks[row][warp] = __reduce_max_sync(ALL_LANES, peak);
    }
    sync_named(ROTATED, MULTIPLIERS);
    int totals[ROWS][ROUNDS] = {};
    UNROLL for (int row = 0; row < ROWS; row++) {
      if (!busy) break;
      const float scale = __fdividef(PEAK, peak_of(memory, row));
      UNROLL for (int round = 0; round < ROUNDS; round++)
        totals[row][round] = store_activations(memory.activations[row] + round * WARPS * 256, threadIdx.x, v[row][round], scale);
    }
    sync_named(STORED, MULTIPLIERS);
    UNROLL for (int i = 0; i < ROWS * ROUNDS * MUL1; i++) memory.totals[i / ROUNDS][i % ROUNDS * WARPS + warp] = totals[i / ROUNDS][i % ROUNDS];
    arrive_named(TOTALLED, THREADS);
  }
};

__device__ void multiply(const Product& p, const Share& share, Memory& memory, int warp) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  Activations own(p, share, warp);
  WeightStream stream(share, memory.rings);
  await_previous_kernel();
  own.load(p);
  own.share(p, memory);
  stream.fill();

  const int place = activations_place<ROWS>(sizeof memory.activations[0]);
#pragma unroll 1
  for (int panel = share.first_panel, turn = 0; share.reaches(panel); panel++, turn = turn == PASS - 1 ? 0 : turn + 1) {
    Sum sums[COLUMNS][4] = {};
    const int later = __shfl_sync(ALL_LANES, share.last - share.last_in(panel), 0), end = opaque(place + (share.last - origin(share, panel)) * 128);
#pragma unroll 1
    while (stream.unread() > later) multiply_step(sums, memory.activations[0] + (end - stream.unread() * 128), stream);
    if (panel - share.first_panel >= PASS) sync_named(EMPTIED + turn, THREADS);
    UNROLL for (int i = 0; i < 2 * COLUMNS; i++) {
      const float high = sums[i / 2][i % 2 * 2], low = sums[i / 2][i % 2 * 2 + 1];
      if (t < ROWS) memory.partials[turn][t][stream.layer][stream.first_column + i * 8 + g] = MUL1 ? 256.f * high + low : high;
    }
    arrive_named(FILLED + turn, THREADS);
  }
}

// One warp's sum of a row's squares: the diagonal of a tensor core's product.
__device__ inline float squares_of(const Product& p, const u16* row) {
  constexpr int AT_ONCE = BLOCKS == 1 ? 32 : 16;
  float sums[2][4] = {};
#pragma unroll 1
  for (int start = 0; start < int(p.in_features); start += AT_ONCE * 128) {
    Inputs inputs[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) inputs[i].load(p, row, start + i * 128 + lane_id() * 4);
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const uint2 x = inputs[i].x;
      mma<IN_BF16>(sums[i % 2], {x.x, x.x, x.y, x.y}, x.x, x.y);
    }
  }
  const int g = lane_id() / 4, t = lane_id() % 4;
  return warp_sum(g / 2 != t ? 0 : g % 2 ? sums[0][1] + sums[1][1] : sums[0][0] + sums[1][0]);
}

// The sum of a row's activations over the steps that the block has of a panel.
__device__ inline float total_of(const Share& share, const Memory& memory, int row, int panel) {
  int total = 0;
#pragma unroll 1
  for (int step = share.first_in(panel) + 2 * lane_id(); step < share.last_in(panel); step += 64)
    total += memory.totals[row][u32(step - origin(share, panel)) / 2];
  return __reduce_add_sync(ALL_LANES, total);
}

// The block that has a panel's first unit owns it, and writes its outputs. The others post their sums to that one.
__device__ void end_row(const Product& p, const Share& share, const Memory& memory, int row) {
  Mailbox* const mail = (Mailbox*)p.sums + (i64(blockIdx.y) * gridDim.x + blockIdx.x) * ROWS + row;
  const int first_owned = share.first_panel + (share.first > share.first_panel * share.panel_steps);
  prefetch((u8*)mail + lane_id() * 32);  // a look at a box that is not in the L2 would wait for memory
  await_previous_kernel();
  const int output_row = p.output_row(blockIdx.y, row);
  const bool busy = output_row >= 0;
  const float norm = NORMED && busy && share.reaches(first_owned) ? inverse_rms(p, squares_of(p, p.input(output_row))) : 1;
  sync_named(TOTALLED, THREADS);
  const float scale = peak_of(memory, row) * (ROTATION_NORM / PEAK);
#pragma unroll 1
  for (int panel = share.first_panel, turn = 0; share.reaches(panel); panel++, turn = turn == PASS - 1 ? 0 : turn + 1) {
    const bool owned = busy && panel >= first_owned;
    const float offset = MUL1 ? MUL1_OFFSET * total_of(share, memory, row, panel) * scale : 0;
    float v[4] = {offset, offset, offset, offset}, sums[4] = {}, update[4] = {};
    Outputs outputs;
    if (owned) {
      outputs = Outputs(p, share.matrix, share.expert, panel, output_row);
      if (ADAPTED) prefetch_update(adapted(p), share.index, panel), add_update(update, adapted(p), share.index, panel, row);
      int others = 0;
      while (share.start(share.rank + others + 1) < (panel + 1) * share.panel_steps) others++;
      collect(v, mail - ROWS, -ROWS, others);
    }
    sync_named(FILLED + turn, THREADS);
    add_layers(sums, memory.partials[turn][row], 1);
    UNROLL for (int i = 0; i < 4; i++) v[i] = fmaf(sums[i], MUL1 ? scale * MUL1_SLOPE : scale, v[i]) * (owned ? norm : 1);
    if (owned) outputs.write(v, ADAPTED ? update : nullptr);
    else if (busy) mail->post({v[0], v[1], v[2], v[3]});
    if (share.reaches(panel + PASS)) arrive_named(EMPTIED + turn, THREADS);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) gemv(const __grid_constant__ Arguments p) {
  Memory& memory = shared_memory<Memory>();
  const int warp = warp_id();
  if (ROUTED && !ACTIVATED) await_previous_kernel();  // so the activated product that follows finds the routes ready
  admit_next_kernel();
  if (ADAPTED && blockIdx.x < adapted(p).updates.helpers) return warp < WARPS ? help(adapted(p)) : void();
  const Share share(p);
  if (share.idle()) await_previous_kernel();
  else if (warp < WARPS) multiply(p, share, memory, warp);
  else end_row(p, share, memory, ROWS == 1 ? 0 : warp - WARPS);
}
