// Quantizes the indexer's queries as its keys are, and folds each head's scale into its weight. Eight lanes to a head.
#include "deepseek_v4/caches/records.cuh"

constexpr int THREADS = 128, COUNT = 16;

struct Arguments {
  const u16* q;
  i64 q_stride, q_head_stride;
  const void* weights;  // float32 if WEIGHT_BYTES is 4, else 16-bit; BFLOAT_WEIGHTS says which
  u8* codes;
  float* folded;
  i64 rows, heads;
  double factor;
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const __grid_constant__ Arguments a) {
  const i64 thread_index = i64(blockIdx.x) * THREADS + threadIdx.x, row = min(thread_index / 8, a.rows - 1);
  const int channel = threadIdx.x % 8 * COUNT;
  const bool real = thread_index / 8 == row;
  admit_next_kernel();
  await_previous_kernel();
  pair pairs[COUNT / 2];
  load_words<COUNT / 2>(pairs, a.q + row / a.heads * a.q_stride + row % a.heads * a.q_head_stride + channel);
  const float weight = WEIGHT_BYTES == 4 ? static_cast<const float*>(a.weights)[row] : to_float<BFLOAT_WEIGHTS>(static_cast<const u16*>(a.weights)[row]);
  u32 scale = 0;
  write_record<COUNT, true>({real ? a.codes + row * SIZE : nullptr, reinterpret_cast<u8*>(&scale)}, channel, pairs, UE8M0);
  if (real && channel == 0) a.folded[row] = weight * float(a.factor) * __uint_as_float(scale);
}
