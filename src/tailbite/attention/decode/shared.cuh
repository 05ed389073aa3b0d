// A block's shared memory, and the rings of tiles in it.
#pragma once
#include "attention/decode/decode.cuh"

constexpr int HEAD_BYTES = 2 * SIZE + 16, FRESH_HEADS = APPENDING ? 2 * MOST_QUERIES : 2;
// Queries that are read for each tile are padded so that two rows cover all banks.
constexpr int QUERY_BYTES = GROUPS > 8 || LATENT ? (2 * (KEY_SIZE + LATENT * SIZE) + 127 & -128) + 64 : HEAD_BYTES;
constexpr int RING_BYTES = SHARED_BYTES - CHUNK * QUERY_BYTES - FRESH_HEADS * HEAD_BYTES - 64 * WARPS - 64;

struct Shared {
  alignas(16) u8 q[CHUNK][QUERY_BYTES], fresh[FRESH_HEADS][HEAD_BYTES];  // fresh: each new token's key and value
  alignas(16) float factors[8], shifts[8];  // make a score, in units of log2, of a query's product with a key
  float2 weights[WARPS][8];  // of each warp: the largest score, and the sum of the weights
  alignas(16) u8 rings[RING_BYTES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <int KEY, int VALUE> struct Stage {
  using Keys = Tile<KEY, KEY_GROUPS>;
  using Values = Tile<VALUE, GROUPS>;
  Keys keys;
  Values values;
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
