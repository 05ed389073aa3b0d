// y = x W for a moderate number of rows, on any card. Each weight is decoded to fp16 in registers and used for ROWS rows.
// Constants: those of staged.cuh; PASS, the rows whose partial sums fit in shared memory at once.
#include "trellis/linear/staged.cuh"

// As the lanes load them: [ROW_TILES][2][32 lanes][4 pairs].
__device__ int prepared_byte(int row, int input) {
  return ((row / 8 * 2 + input / 4 % 2) * 32 + row % 8 * 4 + input / 16) * 16 + input / 2 % 2 * 8 + input / 8 % 2 * 4;
}

struct Memory {
  WeightStream::Ring rings[WARPS];
  Partials partials[LAYERS][PASS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "plan.py must agree");

// Rows past the last hold whatever the scratch did, and reach no other row.
extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS) gemm(const __grid_constant__ Product p) {
  Memory& memory = shared_memory<Memory>();
  const int g = lane_id() / 4, t = lane_id() % 4;
  if (ROUTED) await_previous_kernel();
  const Share share(p);
  if (share.idle()) return await_previous_kernel();
  WeightStream stream(share, memory.rings);
  stream.fill();
  const Prepared prepared(p, blockIdx.y, share.index);
  await_previous_kernel();

  int step = share.first + stream.layer;
  for (int panel = share.first_panel; share.reaches(panel); panel++) {
    float sums[COLUMNS][ROW_TILES][4] = {};
    const u8* inputs = prepared.inputs + (step - panel * share.panel_steps) * (ROWS * 128ll) + lane_id() * 16;
#pragma unroll 1
    for (; step < share.last_in(panel); step += LAYERS, inputs += LAYERS * ROWS * 128) {
      pair b[ROW_TILES][2][4];
      UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) load_words<4>(b[i / 2][i % 2], inputs + i * 512);
      const u32* tiles = stream.next();
      UNROLL for (int column = 0; column < COLUMNS; column++) {
        const Run<32> run(tiles + column * TILE_WORDS, g);
        UNROLL for (int j = 0; j < 4; j++) {
          pair a[4];
          operands(a, run, 8 * j);
          // Pairs j and j + 4 of a lane's 16 inputs lie side by side, as the instruction wants its registers.
          UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
            mma(sums[column][tile], a, b[tile][j / 2][j % 2 * 2], b[tile][j / 2][j % 2 * 2 + 1]);
        }
      }
      stream.refill();
    }

    UNROLL for (int first = 0; first < ROWS; first += PASS) {
      __syncthreads();
      UNROLL for (int column = 0; column < COLUMNS; column++)
        UNROLL for (int i = 0; i < PASS / 2; i++)
          memory.partials[stream.layer][i / 4 * 8 + 2 * t + i % 2][stream.first_column + column * 16 + i / 2 % 2 * 8 + g] =
              sums[column][first / 8 + i / 4][i % 4];
      __syncthreads();
      UNROLL for (int i = 0; i < PASS; i += WARPS) {
        const int row = i + stream.warp;
        if (row >= PASS || p.output_row(blockIdx.y, first + row) < 0) continue;
        float v[4] = {};
        add_layers(v, &memory.partials[0][row], PASS);
        ((float4*)piece(p, share.index, panel, share.rank, first + row))[lane_id()] = float4{v[0], v[1], v[2], v[3]};
      }
    }
  }
}
