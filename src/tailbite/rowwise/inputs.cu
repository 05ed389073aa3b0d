// What a step needs before its first block; inputs.py defines it. Grid (rows). Constants: THREADS.
#include "runtime/warp.cuh"

struct Lookup {
  const uint4* table;  // [count, width]
  const int* ids;
  uint4* rows;
  i64 count, width, id_stride;
};

extern "C" __global__ void __launch_bounds__(THREADS) embed(const Lookup p) {
  admit_next_kernel();
  const u32 id = p.ids[blockIdx.x * p.id_stride];
  if (id >= p.count) trap();
#pragma unroll 4
  for (int at = threadIdx.x; at < int(p.width); at += THREADS) p.rows[blockIdx.x * p.width + at] = __ldg(p.table + id * p.width + at);
}

struct Turns {
  const int* positions;
  const float* rates;  // [width]
  float *cos, *sin;    // [rows, width]
  i64 width;
  double gain;
};

extern "C" __global__ void __launch_bounds__(THREADS) turn(const Turns p) {
  admit_next_kernel();
  await_previous_kernel();
  const float position = __ldcg(p.positions + blockIdx.x), gain = p.gain;
  for (int at = threadIdx.x; at < int(p.width); at += THREADS) {
    const float angle = __fmul_rn(position, __ldcg(p.rates + at));
    p.cos[blockIdx.x * p.width + at] = cosf(angle) * gain, p.sin[blockIdx.x * p.width + at] = sinf(angle) * gain;
  }
}
