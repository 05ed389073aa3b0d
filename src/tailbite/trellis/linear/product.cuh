// What the two fused products share: their arguments, the division of work, the stream of packed weights, and the way
// from partial sums to the output.
//
// A matrix is cut into units of 128 x 128, in panels of 128 columns (which the output's rotation ties together), and
// its blocks take equal runs of units, panel after panel. So any shape fills the card evenly. The sums of blocks
// that share a panel are always added in the same order, so every run gives the same bits.
//
// Each warp takes COLUMNS tiles across and every LAYERS-th step of 64 inputs. In a step, lane (g, t) holds positions
// 32g .. 32g + 31 of tile row t: all 16 inputs of the tile's columns g and g + 8.
//
// Grid (blocks of all matrices, groups of ROWS rows). Constants: those of format.cuh and activation.cuh; IN_BF16;
// MATRICES that share the input; INPUT, from plan.input_kind; ROUTED, whether the matrices are stacks of experts; EXTRA,
// if not 0, the number of one more expert, which lies apart from the stacks; ROWS; WARPS; COLUMNS; STAGES of the stream;
// BLOCKS that fit a processor; SHARED_BYTES.
#pragma once
#include "rowwise/activation.cuh"
#include "trellis/format/format.cuh"
#include "trellis/format/rotation.cuh"

constexpr int ACROSS = 8 / COLUMNS, LAYERS = WARPS / ACROSS;
constexpr bool NORMED = INPUT == 1, ACTIVATED = INPUT == 2;

struct Matrix {
  const u8* trellis;     // [experts, k / 16, n / 16, TILE_BYTES]
  const u16 *suh, *svh;  // [experts, k], [experts, n]
  const u16* bias;       // [experts, n], or null
  i64 n, out_features, first_output;
  i64 blocks_end;  // its blocks follow those of the matrix before it, and end here
  i64 units;       // that each block takes, while any are left
};

struct Product {
  Matrix matrices[EXTRA ? 2 * MATRICES : MATRICES];  // those of expert EXTRA come last, and have the same sizes
  const u16* x;         // [rows, in_features], then as many `up` values if GATED; aligned to 8 bytes, rows too
  const u16* norm;      // [in_features]: an RMSNorm's weight
  const u16* residual;  // like y, or null
  u16* y;               // [rows, y_stride]: the matrices' outputs, side by side
  void* sums;           // scratch for the blocks' partial sums
  u8* prepared;         // the rotated inputs of gemm.cu
  const int* experts;   // [groups], if ROUTED; a negative one marks an idle group
  const int* places;    // [groups, ROWS], if ROUTED and ROWS > 1: the row of y, or -1
  i64 fan;              // rows of y that one row of x feeds
  i64 x_stride, y_stride, rows, in_features, k;
  double epsilon, norm_offset;

  // The row of y that a group's row gives, or -1.
  __device__ int output_row(int group, int row) const {
    if (ROUTED && ROWS > 1) return places[group * ROWS + row];
    return group * ROWS + row < rows ? group * ROWS + row : -1;
  }
  __device__ const u16* input(int output_row) const { return x + (ROUTED ? output_row / int(fan) : output_row) * x_stride; }

  // A group's matrix, and its expert's place in that.
  __device__ const Matrix& matrix(int index, int group) const {
    return matrices[EXTRA && __ldcg(experts + group) == EXTRA ? MATRICES + index : index];
  }
  __device__ int expert(int group) const {
    const int number = ROUTED ? __ldcg(experts + group) : 0;
    return EXTRA && number == EXTRA ? 0 : number;
  }
};

// What a lane's four inputs are multiplied by. These are constants, which a kernel may fetch before it waits.
struct Factors {
  uint2 suh = {}, norm = {};

  __device__ void load(const Product& p, const u16* all_suh, int at) {
    suh = *(const uint2*)(all_suh + at);
    if (NORMED && at < int(p.in_features)) norm = *(const uint2*)(p.norm + at);
  }
};

// A lane's four inputs; zeros in the padding.
struct Inputs {
  uint2 x = {}, up = {};

  __device__ void load(const Product& p, const u16* row, int at) {
    if (at >= int(p.in_features)) return;
    x = __ldcg((const uint2*)(row + at));
    if (GATED) up = __ldcg((const uint2*)(row + p.in_features + at));
  }

  // All but the norm's division by the row's RMS, which can wait for the output.
  __device__ void scale(float (&v)[4], const Product& p, const Factors& factors) const {
    UNROLL for (int i = 0; i < 4; i++) {
      float value = to_float<IN_BF16>(x, i);
      if (NORMED) value *= to_float<IN_BF16>(factors.norm, i) + float(p.norm_offset);
      if (ACTIVATED) value = activated(value, [&] { return to_float<IN_BF16>(up, i); });
      v[i] = value * to_float(factors.suh, i);
    }
  }
};

// A warp's part of a row's sum of squares, when a block of THREADS reads the row.
template <int THREADS> __device__ float sum_of_squares(const Product& p, const u16* row) {
  constexpr int AT_ONCE = 1024 / THREADS;
  float sum = 0;
  for (int start = threadIdx.x * 4; start < p.in_features; start += 4096) {
    Inputs inputs[AT_ONCE];
    UNROLL for (int j = 0; j < AT_ONCE; j++) inputs[j].load(p, row, start + j * THREADS * 4);
    UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) sum += to_float<IN_BF16>(inputs[i / 4].x, i % 4) * to_float<IN_BF16>(inputs[i / 4].x, i % 4);
  }
  return warp_sum(sum);
}

__device__ inline float inverse_rms(const Product& p, float squares) {
  return rsqrtf(__fdividef(squares, float(int(p.in_features))) + float(p.epsilon));
}

// A block's run of steps, numbered through all the panels of its matrix.
struct Share {
  const int index;
  const Matrix& matrix;
  const int expert, panel_steps, rank, first, last, first_panel;

  __device__ static int matrix_index(const Product& p) {
    int index = 0;
    UNROLL for (int i = 0; i < MATRICES - 1; i++) index += blockIdx.x >= p.matrices[i].blocks_end;
    return index;
  }

  // Ranks run against the blocks' indices, so that the block that finishes a panel waits only for earlier blocks.
  __device__ explicit Share(const Product& p)
      : index(matrix_index(p)), matrix(p.matrix(index, blockIdx.y)), expert(p.expert(blockIdx.y)),
        panel_steps(int(p.k) / 64), rank(int(matrix.blocks_end) - 1 - blockIdx.x), first(start(rank)),
        last(start(rank + 1)), first_panel(u32(first) / u32(panel_steps)) {}

  __device__ int start(int rank) const {
    return min(2 * rank * int(matrix.units), int(matrix.n) / 128 * panel_steps);
  }
  // The steps that the block has of a panel.
  __device__ int first_in(int panel) const { return max(first, panel * panel_steps); }
  __device__ int last_in(int panel) const { return min(last, (panel + 1) * panel_steps); }
  __device__ bool reaches(int panel) const { return panel * panel_steps < last; }
  __device__ bool idle() const { return first == last || expert < 0; }
};

// A warp's weights, copied STAGES steps ahead into shared memory of its own, so that no barrier joins the warps.
struct WeightStream {
  static constexpr int BYTES = COLUMNS * TILE_BYTES, STAGE_BYTES = 4 * staged_bytes(BYTES);
  using Ring = u8[STAGES][4][staged_bytes(BYTES)];

  const int warp = warp_id(), layer = u32(warp) / ACROSS, first_column = u32(warp) % ACROSS * COLUMNS * 16;
  const u8* rings;
  const u8* source;  // the lane's place in the first step of the panel being fetched
  u32 step_bytes;
  u32 first_target, target;  // the lane's place in the first stage, and in the one that is next
  int to_row;                // from `target` to the row that the lane reads, as an offset in `rings`
  int panel_steps, in_panel, unfetched;

  __device__ WeightStream(const Share& share, Ring* rings) : rings(rings[0][0][0]), panel_steps(share.panel_steps) {
    const int panel = share.first_panel;
    step_bytes = u32(share.matrix.n) / 4 * TILE_BYTES;
    source = share.matrix.trellis + i64(share.expert) * panel_steps * step_bytes + lane_id() / 8 * (step_bytes / 4);
    source += (panel * 8 + first_column / 16) * TILE_BYTES + lane_id() % 8 * 16;
    in_panel = share.first - panel * panel_steps + layer, unfetched = share.last - share.first - layer;
    target = first_target = opaque(shared_address(rings[warp][0][lane_id() / 8] + lane_id() % 8 * 16));
    to_row = opaque(warp * sizeof(Ring) + lane_id() % 4 * staged_bytes(BYTES) - target);
    refill();
  }

  // Starts the other stages. That is more than memory serves at once, and every other load on the card waits behind it.
  __device__ void fill() {
    UNROLL for (int i = 1; i < STAGES; i++) refill();
  }

  // The block's steps from the warp's next one on, once the stream is filled.
  __device__ int unread() const { return unfetched + STAGES * LAYERS; }

  // The lane's row of tiles in the next step.
  __device__ const u32* next() const {
    await_copies<STAGES - 1>();
    __syncwarp();
    return (const u32*)(rings + int(target + to_row));
  }

  // Gives up the step just read for a later one.
  __device__ void refill() {
    __syncwarp();
    if (unfetched > 0) {
#pragma unroll 1
      while (in_panel >= panel_steps) in_panel -= panel_steps, source += 8 * TILE_BYTES;
      const u8* from = source + u32(in_panel) * u64(step_bytes);
      UNROLL for (int at = 0; at < BYTES; at += 128)
        if (at + 128 <= BYTES || at + lane_id() % 8 * 16 < BYTES) copy_async_once(target + at, from + at);
    }
    commit_copies();
    in_panel += LAYERS, unfetched -= LAYERS;
    target = target == first_target + (STAGES - 1) * STAGE_BYTES ? first_target : target + STAGE_BYTES;
  }
};

// Each layer's sums for one row of a panel. The 4 spare floats keep the rows in different banks.
using Partials = float[132];

// A lane's four columns of one row, from layers that lie `apart`.
__device__ inline void add_layers(float (&v)[4], const Partials* layers, int apart) {
  UNROLL for (int layer = 0; layer < LAYERS; layer++) add(v, ((const float4*)layers[layer * apart])[lane_id()]);
}

// A warp's way from one row of a panel's sums to y. Making it starts the loads, which the sums can then overtake.
struct Outputs {
  u16* to;
  int width;
  bool whole;
  uint2 factors, bias = {}, residual = {};

  Outputs() = default;
  __device__ Outputs(const Product& p, const Matrix& matrix, int expert, int panel, int row) {
    const int column = panel * 128 + lane_id() * 4;
    const i64 at = row * p.y_stride + matrix.first_output + column;
    to = p.y + at, width = int(matrix.out_features) - column, whole = width >= 4 && at % 4 == 0;
    factors = *(const uint2*)(matrix.svh + expert * matrix.n + column);
    if (matrix.bias) bias = *(const uint2*)(matrix.bias + expert * matrix.n + column);
    if (p.residual && whole) residual = __ldcg((const uint2*)(p.residual + at));  // it comes only with aligned rows
  }

  // `more` is added to the outputs as it is, with no rotation.
  __device__ void write(float (&v)[4], const float* more = nullptr) const {
    butterflies(v);
    UNROLL for (int i = 0; i < 4; i++)
      v[i] = v[i] * ROTATION_NORM * to_float(factors, i) + to_float(bias, i) + to_float<IN_BF16>(residual, i);
    UNROLL for (int i = 0; i < 4; i++)
      if (more) v[i] += more[i];
    const uint2 packed = to_pairs<IN_BF16>(v);
    if (whole) *(uint2*)to = packed;
    UNROLL for (int i = 0; i < 4; i++)
      if (!whole && i < width) to[i] = (i < 2 ? packed.x : packed.y) >> i % 2 * 16;
  }
};
