// y = x W for up to 16 rows, with both rotations, in one launch.
//
// Rotating all the inputs would take each block longer than its product. So a block rotates one slice of k, and
// multiplies it by a run of panels. The blocks that share those panels, a crew, send each other their sums, and each
// ends some of the rows. They wait for each other, so a whole crew must fit the card at once.
//
// Grid (blocks of all matrices), crew after crew. A matrix's `units` counts the panels of each of its crews. Teams of
// ACROSS warps take the panels in turn. x and the norm's weight are aligned to 16 bytes, and 8 divides in_features.
// Constants: those of product.cuh, with ROWS 8 or 16 and STAGES of one unit; UNITS of a slice; SLICES, a crew's blocks.
#include "trellis/linear/letters.cuh"
#include "trellis/linear/operands.cuh"
#include "trellis/linear/product.cuh"

constexpr int TEAMS = WARPS / ACROSS, ROW_TILES = ROWS / 8, WARP_BYTES = COLUMNS * TILE_BYTES;
constexpr float PEAK = 32000.f;  // that each row of a slice is scaled to
static_assert(ROW_TILES * UNITS <= WARPS, "a warp rotates eight rows of one unit");

using StepInputs = uint4[ROW_TILES][2][32];  // the B operands of a step's four products, as the lanes load them

struct Memory {
  StepInputs inputs[2 * UNITS];
  u8 weights[WARPS][STAGES][8][staged_bytes(WARP_BYTES)];
  u32 peaks[UNITS][ROWS];
  float totals[UNITS][ROWS], squares[UNITS][ROWS], scales[ROWS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "sliced.py must agree");

// A block's part of the product. The last slice ends with k, and takes for zeros what it shares with the one before.
struct Part {
  const int index;
  const Matrix& matrix;
  const int crew, slice, first_unit, first_panel, panels;

  __device__ explicit Part(const Product& p)
      : index(Share::matrix_index(p)), matrix(p.matrices[index]), crew(blockIdx.x / SLICES), slice(blockIdx.x % SLICES),
        first_unit(min(slice * UNITS, int(p.k) / 128 - UNITS)),
        first_panel((blockIdx.x - (index ? int(p.matrices[index - 1].blocks_end) : 0)) / SLICES * int(matrix.units)),
        panels(min(int(matrix.units), int(matrix.n) / 128 - first_panel)) {}

  // Those for row `duty % ROWS` of the crew's panel `duty / ROWS`.
  __device__ Letters letters(const Product& p, u32 duty) const {
    return {(uint4*)p.sums + i64(u32(crew * int(matrix.units)) * ROWS + duty) * (SLICES * Letters::PIECES)};
  }
};

// A warp's tiles, unit after unit and panel after panel, copied STAGES units ahead into shared memory of its own.
struct Stream {
  static constexpr int STRIDE = staged_bytes(WARP_BYTES);
  const u32 row_bytes;
  const u8 *source, *ring;
  int panels;  // from the one being fetched to the block's last
  u32 target, stage;

  __device__ Stream(const Part& part, Memory& memory, int warp)
      : row_bytes(u32(part.matrix.n) / 16 * TILE_BYTES), ring(memory.weights[warp][0][0]), panels(part.panels - warp / ACROSS) {
    source = part.matrix.trellis + i64(part.first_unit * 8 + lane_id() / 8) * row_bytes;
    source += part.first_panel * 8 * TILE_BYTES + warp * WARP_BYTES + lane_id() % 8 * 16;
    stage = opaque(threadIdx.y);  // 0
    target = opaque(shared_address(ring + lane_id() / 8 * STRIDE + lane_id() % 8 * 16));
    refill(UNITS == 1);
  }

  // Starts the other stages. Every other load on the card waits behind them.
  __device__ void fill() {
    UNROLL for (int i = 1; i < STAGES; i++) refill(i % UNITS == UNITS - 1);
  }

  // The lane's row of tiles in the first step of the next unit. That of the second lies 4 * STRIDE further on.
  __device__ const u8* next() const {
    await_copies<STAGES - 1>();
    __syncwarp();
    return ring + stage + lane_id() % 4 * STRIDE;
  }

  // Gives up the unit just read for a later one, which may be the `last` of its panel.
  __device__ void refill(bool last) {
    UNROLL for (int row = 0; row < 8; row += 4)
      UNROLL for (int at = 0; at < WARP_BYTES; at += 128)
        if (panels > 0 && (at + 128 <= WARP_BYTES || at + lane_id() % 8 * 16 < WARP_BYTES))
          copy_async_once(target + stage + row * STRIDE + at, source + row * i64(row_bytes) + at);
    commit_copies();
    source += 8 * i64(row_bytes), stage = stage == (STAGES - 1) * 8 * STRIDE ? 0 : stage + 8 * STRIDE;
    if (last) panels -= TEAMS, source += WARPS * WARP_BYTES - 8 * UNITS * i64(row_bytes);
  }
};

// The rotation of 128 values in four lanes. Before it, v[i] of lane t is value 32 (i / 8) + 8 t + i % 8. After it, it is
// value 64 (i / 16) + 16 t + i % 16, as the products want it. The tensor core does the three stages that join lanes.
__device__ void rotate(float (&v)[32]) {
  UNROLL for (int m = 1; m < 32; m *= m == 4 ? 4 : 2)
    UNROLL for (int i = 0; i < 32; i++)
      if (!(i & m)) {
        const float a = v[i], b = v[i + m];
        v[i] = a + b, v[i + m] = a - b;
      }
  const int g = lane_id() / 4;
  const float b0 = __popc(lane_id() % 4 & g) % 2 ? -1.f : 1.f, b1 = g & 4 ? -b0 : b0;
  UNROLL for (int i = 0; i < 32; i += i % 8 == 6 ? 10 : 2) {
    float c[4];
    mma_tf32(c, {v[i], v[i + 1], v[i + 8], v[i + 9]}, b0, b1);
    v[i] = c[0], v[i + 8] = c[1], v[i + 1] = c[2], v[i + 9] = c[3];
  }
}

// A lane's share in leaving the slice of (x * suh) P in shared memory. The norm's division waits for the outputs.
struct Rotation {
  const int unit, row, first;
  const bool busy;
  uint4 suh[4] = {}, norm[4] = {};
  float v[32];

  template <bool BFLOAT> __device__ static float number(const uint4 (&eights)[4], int i) {
    return to_float<BFLOAT>((&eights[i / 8].x)[i % 8 / 2], i % 2);
  }

  // Fetches constants alone.
  __device__ Rotation(const Product& p, const Part& part, int warp)
      : unit(warp / ROW_TILES), row(threadIdx.x / 4 % ROWS), first((part.first_unit + unit) * 128 + lane_id() % 4 * 8), busy(unit < UNITS) {
    UNROLL for (int j = 0; j < 4; j++)
      if (busy && first + 32 * j < int(p.in_features)) {
        suh[j] = *(const uint4*)(part.matrix.suh + first + 32 * j);
        if (NORMED) norm[j] = *(const uint4*)(p.norm + first + 32 * j);
      }
  }

  __device__ void begin(const Product& p, const Part& part, Memory& memory) {
    uint4 x[4] = {}, up[4] = {};
    const u16* from = p.x + row * p.x_stride + first;
    UNROLL for (int j = 0; j < 4; j++)
      if (row < int(p.rows) && first >= part.slice * UNITS * 128 && first + 32 * j < int(p.in_features)) {
        x[j] = __ldcg((const uint4*)(from + 32 * j));
        if (GATED) up[j] = __ldcg((const uint4*)(from + int(p.in_features) + 32 * j));
      }
    UNROLL for (int i = 0; i < 32; i++) v[i] = number<false>(suh, i) * (NORMED ? number<IN_BF16>(norm, i) + float(p.norm_offset) : 1.f);
    float squares = 0, largest = 1e-30f;
    UNROLL for (int i = 0; i < 32; i++) {
      const float value = number<IN_BF16>(x, i);
      squares += value * value;
      v[i] *= ACTIVATED ? activated(value, [&] { return number<IN_BF16>(up, i); }) : value;
    }
    rotate(v);
    UNROLL for (int i = 1; i < 32; i++) largest = fmaxf(largest, fabsf(v[i]));
    u32 peak = max(magnitude(largest), magnitude(v[0]));  // a NaN is in all 128 values, so also in this one
    UNROLL for (int m = 1; m < 4; m *= 2) {
      peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, m));
      if (NORMED) squares += __shfl_xor_sync(ALL_LANES, squares, m);
    }
    memory.peaks[unit][row] = peak;
    if (NORMED) memory.squares[unit][row] = squares;
  }

  // Once all the block's lanes have begun.
  __device__ void end(Memory& memory) const {
    u32 peak = 0;
    UNROLL for (int i = 0; i < UNITS; i++) peak = max(peak, memory.peaks[i][row]);
    const float scale = __fdividef(PEAK, __uint_as_float(peak));
    float total[4] = {};
    UNROLL for (int i = 0; i < 4; i++) {
      pair pairs[4];
      UNROLL for (int j = 0; j < 4; j++) {
        const int at = i / 2 * 16 + i % 2 * 4 + j / 2 * 2 + j % 2 * 8;
        pairs[j] = to_pair(v[at] * scale, v[at + 1] * scale);
      }
      store_words<4>(&memory.inputs[2 * unit + i / 2][row / 8][i % 2][lane_id()], pairs);
      if (MUL1) mma(total, pairs, 0x3c003c00, 0x3c003c00);  // ones
    }
    memory.totals[unit][row] = total[0] + total[2];
    if (unit == 0) memory.scales[row] = __uint_as_float(peak) * (ROTATION_NORM / PEAK);
  }
};

using Sums = float[COLUMNS][ROW_TILES][4];

__device__ void multiply_step(Sums& sums, const u8* tiles, const StepInputs& inputs) {
  pair b[ROW_TILES][2][4];
  UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) load_words<4>(b[i / 2][i % 2], &inputs[i / 2][i % 2][lane_id()]);
  UNROLL for (int column = 0; column < COLUMNS; column++) {
    const Run<32> run((const u32*)tiles + column * TILE_WORDS, lane_id() / 4);
    UNROLL for (int j = 0; j < 4; j++) {
      pair a[4];
      operands(a, run, 8 * j);
      UNROLL for (int i = 0; i < ROW_TILES; i++) mma(sums[column][i], a, b[i][j / 2][j % 2 * 2], b[i][j / 2][j % 2 * 2 + 1]);
    }
  }
}

// A lane has sums for columns g and g + 8 of two rows. It trades one row with lane g ^ 1, and posts four sums of the other.
struct Sender {
  float scales[ROW_TILES], totals[ROW_TILES] = {}, squares[ROW_TILES] = {};

  __device__ static int row(int tile) { return 8 * tile + lane_id() % 4 * 2 + lane_id() / 4 % 2; }

  __device__ explicit Sender(const Memory& memory) {
    UNROLL for (int i = 0; i < ROW_TILES; i++) {
      UNROLL for (int unit = 0; unit < UNITS; unit++) totals[i] += memory.totals[unit][row(i)], squares[i] += memory.squares[unit][row(i)];
      scales[i] = memory.scales[row(i)];
    }
  }

  __device__ void post(const Product& p, const Part& part, const Sums& sums, int panel, int first_tile) const {
    const int g = lane_id() / 4;
    UNROLL for (int i = 0; i < ROW_TILES; i++) {
      const Letters letters = part.letters(p, panel * ROWS + row(i));
      const bool real = row(i) < int(p.rows);
      UNROLL for (int column = 0; column < COLUMNS; column++) {
        float v[4];
        UNROLL for (int j = 0; j < 4; j += 2) {
          const float even = sums[column][i][j], odd = sums[column][i][j + 1], got = __shfl_xor_sync(ALL_LANES, g % 2 ? even : odd, 4);
          v[j] = g % 2 ? got : even, v[j + 1] = g % 2 ? odd : got;
        }
        UNROLL for (int j = 0; j < 4; j++) v[j] = weighted(v[j], totals[i]) * scales[i];
        if (real) letters.post(part.slice, first_tile + column, g / 2, v);
      }
      if (NORMED && real && first_tile == 0 && g < 4) letters.post_squares(part.slice, g / 2, squares[i]);
    }
  }
};

__device__ void end_row(const Product& p, const Part& part, u32 duty) {
  const Outputs outputs(p, part.matrix, 0, part.first_panel + duty / ROWS, duty % ROWS);
  const Letters letters = part.letters(p, duty);
  float v[4] = {}, squares = 0;
  letters.collect<NORMED>(v, squares);
  const float scale = NORMED ? inverse_rms(p, warp_sum(squares)) : 1.f;
  UNROLL for (int i = 0; i < 4; i++) v[i] *= scale;
  outputs.write(v);
  letters.wipe();
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) sliced(const __grid_constant__ Product p) {
  Memory& memory = shared_memory<Memory>();
  const int warp = warp_id();
  const Part part(p);
  admit_next_kernel();
  Rotation rotation(p, part, warp);
  Stream stream(part, memory, warp);
  await_previous_kernel();
  if (rotation.busy) rotation.begin(p, part, memory);
  __syncthreads();
  stream.fill();
  if (rotation.busy) rotation.end(memory);
  __syncthreads();

  const Sender sender(memory);
  // The crew's warps take the rows of its panels in turn, and end each a round after it was posted.
  u32 duty = (WARPS - 1 - warp) * SLICES + part.slice;
  const u32 rows = p.rows;
  if (duty < part.panels * ROWS && duty % ROWS < rows) part.letters(p, duty).warm();
  if (threadIdx.x < part.panels * 2) prefetch(part.matrix.svh + part.first_panel * 128 + threadIdx.x * 64);
#pragma unroll 1
  for (int first = 0; first < part.panels; first += TEAMS) {
    const int panel = first + warp / ACROSS;
    if (panel < part.panels) {
      Sums sums = {};
#pragma unroll 1
      for (int unit = 0; unit < UNITS; unit++) {
        const u8* tiles = stream.next();
        UNROLL for (int i = 0; i < 2; i++) multiply_step(sums, tiles + 4 * i * Stream::STRIDE, memory.inputs[2 * unit + i]);
        __syncwarp();
        stream.refill(unit == UNITS - 1 - STAGES % UNITS);
      }
      sender.post(p, part, sums, panel, warp % ACROSS * COLUMNS);
    }
#pragma unroll 1
    for (; duty < ROWS * (first + TEAMS < part.panels ? first : part.panels); duty += WARPS * SLICES)
      if (duty % ROWS < rows) end_row(p, part, duty);
  }
}
