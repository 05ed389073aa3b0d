// One step of LDLQ for any set of tiles of any matrices, a block a tile. wavefront.py has the definitions.
#include "runtime/warp.cuh"

struct Matrix {
  float* work;         // [k, n]: V until a tile's turn, and E R after it
  float* errors;       // [n, k]: V' until a tile's turn, and E' after it; null without output feedback
  const float* left;   // L [k, k]
  const float* right;  // R [n / panel, panel, panel]
  i64 k, n, panel;
};

struct Step {
  const Matrix* matrices;
  const int* places;  // [tiles, 3]: the matrix, and the tile's first row and column
  float* tiles;       // [tiles, 256] in ring order: `aim` writes the targets, and `settle` reads the rounded values
};

struct Memory {
  float parts[16][256];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "wavefront_cuda.py must agree");

// Entry (thread / 16, thread % 16) of a' b, for a and b of [count, 16]. Each sixteenth of the block takes every
// sixteenth row, with 4 x 4 entries a thread.
__device__ float product(const float* a, i64 a_stride, const float* b, i64 b_stride, int count) {
  const int part = threadIdx.x / 16, top = threadIdx.x / 4 % 4 * 4, side = threadIdx.x % 4 * 4;
  float sums[4][4] = {};
#pragma unroll 8
  for (int row = part; row < count; row += 16) {
    u32 x[4], y[4];
    load_words<4>(x, a + row * a_stride + top);
    load_words<4>(y, b + row * b_stride + side);
    UNROLL for (int i = 0; i < 16; i++) sums[i / 4][i % 4] += __uint_as_float(x[i / 4]) * __uint_as_float(y[i % 4]);
  }
  auto& parts = shared_memory<Memory>().parts;
  __syncthreads();
  UNROLL for (int i = 0; i < 16; i++) parts[part][(top + i / 4) * 16 + side + i % 4] = sums[i / 4][i % 4];
  __syncthreads();
  float total = 0;
  UNROLL for (int i = 0; i < 16; i++) total += parts[i][threadIdx.x];
  return total;
}

// A thread's entry of its block's tile.
struct Entry {
  Matrix m;
  i64 top, side, row, column;
  float* in_ring;

  __device__ Entry(const Step& step) {
    const int *place = step.places + 3ll * blockIdx.x, i = threadIdx.x / 16, j = threadIdx.x % 16;
    m = step.matrices[place[0]];
    top = place[1], side = place[2], row = top + i, column = side + j;
    in_ring = step.tiles + 256ll * blockIdx.x + (i % 2 + i / 8 * 2 + j / 8 * 4 + i / 2 % 4 * 8 + j % 8 * 32);
  }
};

extern "C" __global__ void __launch_bounds__(256) aim(const Step step) {
  const Entry e(step);
  const Matrix& m = e.m;
  float target = m.work[e.row * m.n + e.column];
  if (m.errors) {
    const i64 after = e.side + 16, within = e.side % m.panel;
    target += product(m.errors + after * m.k + e.top, m.k, m.right + after * m.panel + within, m.panel, m.panel - within - 16);
    m.work[e.row * m.n + e.column] = target;
  }
  const i64 below = e.top + 16;
  *e.in_ring = target + product(m.left + below * m.k + e.top, m.k, m.work + below * m.n + e.side, m.n, m.k - below);
}

extern "C" __global__ void __launch_bounds__(256) settle(const Step step) {
  const Entry e(step);
  const float value = *e.in_ring;
  e.m.work[e.row * e.m.n + e.column] -= value;
  if (e.m.errors) e.m.errors[e.column * e.m.k + e.row] -= value;
}
