// y = x W for up to four rows, with both rotations, in one launch.
//
// No weight is ever formed. Each is a sum (format.cuh), whose terms go to the tensor core as they are, against an
// activation repeated for each term: a weight costs one bit field, one multiply and, but for mul1, one mask. Under
// mul1 the terms are bytes, and an activation keeps 16 bits as a high and a low int8 column.
// Constants: those of product.cuh; ROUNDS, the runs of 128 inputs that one warp rotates; PASS, the panels
// that a pass takes; ADAPTED, whether the matrices have low-rank updates.
#include "runtime/mail.cuh"
#include "trellis/linear/low_rank.cuh"
#include "trellis/linear/product.cuh"

// The inputs that a block needs are scaled to this peak, which fits int16 (with the low byte's carry) and fp16 alike.
constexpr float PEAK = 32000.f;

struct Memory {
  WeightStream::Ring rings[WARPS];
  Partials partials[2][PASS * ROWS][LAYERS];  // passes take turns, so one barrier ends each
  // The inputs of the block's first unit and on, round the end of k if need be. 32 bytes for each 16 inputs: fp16
  // numbers, or 16 high bytes and then 16 low ones.
  u8 activations[ROWS][ROUNDS * WARPS * 256 + 16];
  int totals[ROWS][ROUNDS * WARPS];  // of each 128 activations
  u32 peaks[ROWS][WARPS];
  float squares[ROWS][WARPS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

#if ADAPTED
using Arguments = Adapted;
#else
using Arguments = Product;
#endif
__device__ inline const Adapted& adapted(const Product& p) { return static_cast<const Adapted&>(p); }

template <bool BYTES> struct Accumulator { using type = float; };
template <> struct Accumulator<true> { using type = int; };

__device__ inline float peak_of(const Memory& memory, int row) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, memory.peaks[row][lane_id() % WARPS]));
}

// Leaves the block's part of (x * suh) P in shared memory.
__device__ void prepare_activations(const Product& p, const Share& share, WeightStream& stream, Memory& memory) {
  const int warp = stream.warp;
  const u32 k = p.k, size = min(share.last - share.first, share.panel_steps) * 64;
  const u32 first = (share.first - share.first_panel * share.panel_steps) * 64;
  auto needed = [&](int round) { return (round * WARPS + warp) * 128 < size; };
  auto place = [&](int round) { return round * WARPS * 128 + threadIdx.x * 4; };
  auto source = [&](int round) { return first + place(round) - (first + place(round) < k ? 0 : k); };
  Factors factors[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; round++)
    if (needed(round)) factors[round].load(p, share.matrix.suh + share.expert * p.k, source(round));
  await_previous_kernel();
  Inputs inputs[ROWS][ROUNDS];
  UNROLL for (int i = 0; i < ROWS * ROUNDS; i++) {
    const int row = p.output_row(blockIdx.y, i / ROUNDS);
    if (needed(i % ROUNDS) && row >= 0) inputs[i / ROUNDS][i % ROUNDS].load(p, p.input(row), source(i % ROUNDS));
  }
  float v[ROWS][ROUNDS][4];
  UNROLL for (int row = 0; row < ROWS; row++) {
    if (NORMED && p.output_row(blockIdx.y, row) >= 0)
      memory.squares[row][warp] = sum_of_squares<WARPS * 32>(p, p.input(p.output_row(blockIdx.y, row)));
    u32 peak = magnitude(1e-30f);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      if (ROUNDS == 1 && !needed(0)) break;
      inputs[row][round].scale(v[row][round], p, factors[round]);
      butterflies(v[row][round]);
      UNROLL for (int i = 0; i < 4; i++) peak = max(peak, magnitude(v[row][round][i]));
    }
    memory.peaks[row][warp] = __reduce_max_sync(ALL_LANES, peak);
  }
  stream.fill();
  __syncthreads();
  UNROLL for (int row = 0; row < ROWS; row++) {
    if (!needed(0)) break;
    const float scale = __fdividef(PEAK, peak_of(memory, row));
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const u32 at = place(round);
      float(&four)[4] = v[row][round];
      UNROLL for (int i = 0; i < 4; i++) four[i] *= scale;
      if constexpr (MUL1) {
        int q[4];
        UNROLL for (int i = 0; i < 4; i++) q[i] = __float2int_rn(four[i]);
        memory.totals[row][at / 128] = __reduce_add_sync(ALL_LANES, q[0] + q[1] + q[2] + q[3]);
        // The low byte counts as signed, so the high one takes a carry.
        const u32 early = __byte_perm(q[0] + 128, q[1] + 128, 0x5140), late = __byte_perm(q[2] + 128, q[3] + 128, 0x5140);
        u32* to = (u32*)(memory.activations[row] + at / 16 * 32 + at % 16);
        to[0] = __byte_perm(early, late, 0x7632), to[4] = __byte_perm(early, late, 0x5410) ^ 0x80808080;
      } else {
        *(uint2*)(memory.activations[row] + at * 2) = to_pairs(four);
      }
    }
  }
  __syncthreads();
}

__device__ void multiply_step(Accumulator<MUL1>::type (&sums)[COLUMNS][4], const u8* activations, WeightStream& stream) {
  u32 stored[MUL1 ? 4 : 8], repeated[16];
  load_words<MUL1 ? 4 : 8>(stored, activations);
  UNROLL for (int i = 0; i < 16; i++)
    repeated[i] = MUL1 ? __byte_perm(stored[i / 4], 0, i % 4 * 0x1111) : twice(stored[i / 2], i % 2);
  const u32* tiles = stream.next();
  UNROLL for (int column = 0; column < COLUMNS; column++) {
    const Run<32> run(tiles + column * TILE_WORDS, lane_id() / 4);
    UNROLL for (int i = 0; i < 8; i++) {
      const int at = i / 2 * 8 + i % 2 * 2, input = i / 2 * 2 + i % 2 * 8;
      const u32 a[4] = {summands(run.state(at)), summands(run.state(at + 4)), summands(run.state(at + 1)),
                        summands(run.state(at + 5))};
      mma(sums[column], a, repeated[input], repeated[input + 1]);
    }
  }
  stream.refill();
}

// Where a step of a panel has its activations, in steps.
__device__ inline int activation_step(const Share& share, int panel, int step) {
  const int place = step - share.first - max(0, panel - share.first_panel - 1) * share.panel_steps;
  return place < share.panel_steps ? place : place - share.panel_steps;
}

// The row of a panel that a warp ends in a pass, if any. Making it starts the loads that the output needs.
struct Duty {
  const int index, panel, row;
  bool busy;
  Outputs outputs;

  __device__ Duty(const Product& p, const Share& share, int first_panel, int end_panel, int index)
      : index(index), panel(first_panel + index / ROWS), row(index % ROWS) {
    const int output_row = p.output_row(blockIdx.y, row);
    busy = panel < end_panel && share.reaches(panel) && output_row >= 0;
    if (!busy) return;
    outputs = Outputs(p, share.matrix, share.expert, panel, output_row);
    prefetch((u8*)mailbox(p) + lane_id() * 32);  // a look at a box that is not in the L2 would wait for memory
    if (ADAPTED && share.first <= panel * share.panel_steps) prefetch_update(adapted(p), share.index, panel);
  }

  __device__ Mailbox* mailbox(const Product& p) const {
    return (Mailbox*)p.sums + (i64(blockIdx.y) * gridDim.x + blockIdx.x) * ROWS + row;
  }
};

// A warp posts its row's sums to the block that has the panel's first unit; or it is that block, and writes outputs.
__device__ void end_pass(const Product& p, const Share& share, const Memory& memory, const Duty& duty, int turn) {
  const int panel = duty.panel, row = duty.row;
  float scale, offset = 0, v[4] = {}, update[4] = {};
  if (duty.busy) {
    scale = peak_of(memory, row) * (ROTATION_NORM / PEAK);
    if (NORMED) scale *= inverse_rms(p, warp_sum(lane_id() < WARPS ? memory.squares[row][lane_id()] : 0.f));
    int total = 0;
#pragma unroll 1
    for (int step = share.first_in(panel) + 2 * lane_id(); MUL1 && step < share.last_in(panel); step += 64)
      total += memory.totals[row][activation_step(share, panel, step) / 2];
    if (MUL1) offset = MUL1_OFFSET * __reduce_add_sync(ALL_LANES, total);
    if (ADAPTED && share.first <= panel * share.panel_steps) add_update(update, adapted(p), share.index, panel, row);
  }
  __syncthreads();
  if (!duty.busy) return;
  add_layers(v, memory.partials[turn][duty.index], 1);
  UNROLL for (int i = 0; i < 4; i++) v[i] = (MUL1 ? v[i] * MUL1_SLOPE + offset : v[i]) * scale;

  Mailbox* const mail = duty.mailbox(p);
  if (share.first > panel * share.panel_steps) return mail->post({v[0], v[1], v[2], v[3]});
  constexpr int AT_ONCE = 4;
  auto helps = [&](int other) { return share.start(share.rank + other) < (panel + 1) * share.panel_steps; };
#pragma unroll 1
  for (int other = 1; helps(other); other += AT_ONCE) {
    Mailbox::Letter letters[AT_ONCE];
    Patience patience;
    bool waiting;
    do {
      waiting = false;
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (helps(other + i)) letters[i] = mail[-(other + i) * ROWS].look();
      UNROLL for (int i = 0; i < AT_ONCE; i++) waiting |= helps(other + i) && !letters[i].arrived();
    } while (waiting && patience.lasts());
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (helps(other + i)) add(v, mail[-(other + i) * ROWS].take(letters[i]));
  }
  duty.outputs.write(v, ADAPTED ? update : nullptr);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS) gemv(const __grid_constant__ Arguments p) {
  Memory& memory = shared_memory<Memory>();
  const int g = lane_id() / 4, t = lane_id() % 4;
  if (ROUTED && !ACTIVATED) await_previous_kernel();  // so the activated product that follows finds the routes ready
  admit_next_kernel();
  if (ADAPTED && blockIdx.x < adapted(p).updates.helpers) return help(adapted(p));
  const Share share(p);
  if (share.idle()) return await_previous_kernel();
  WeightStream stream(share, memory.rings);
  prepare_activations(p, share, stream, memory);

  // Columns 2r and 2r + 1 of the tensor core's B operand belong to row r.
  const u8* activations = memory.activations[g / 2 % ROWS] + t * 32 + (MUL1 ? g % 2 * 16 : 0);
  for (int panel = share.first_panel, step = share.first + stream.layer, turn = 0; share.reaches(panel); turn ^= 1) {
    // Another block waits for the sums of a panel that it began, so they get a pass of their own.
    const int end_panel = panel + (share.first > panel * share.panel_steps ? 1 : PASS);
    const Duty duty(p, share, panel, end_panel, WARPS - 1 - stream.warp);  // the late layers have the fewest steps
#pragma unroll 1
    for (int held = 0; panel < end_panel && share.reaches(panel); held++, panel++) {
      Accumulator<MUL1>::type sums[COLUMNS][4] = {};
#pragma unroll 1
      for (; step < share.last_in(panel); step += LAYERS)
        multiply_step(sums, activations + activation_step(share, panel, step) * 128, stream);
      UNROLL for (int i = 0; i < 2 * COLUMNS; i++) {
        const float high = sums[i / 2][i % 2 * 2], low = sums[i / 2][i % 2 * 2 + 1];
        if (t < ROWS) memory.partials[turn][held * ROWS + t][stream.layer][stream.first_column + i * 8 + g] = MUL1 ? 256.f * high + low : high;
      }
    }
    end_pass(p, share, memory, duty, turn);
  }
}
