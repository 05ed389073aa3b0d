// The norm and the gate on their own, for where no product takes them in: many rows, plain weights, and norms that
// follow a product. A thread moves eight numbers at a time, so 8 divides all widths and strides.
// Constants: those of activation.cuh; BF16; THREADS.
#include "rowwise/activation.cuh"
#include "rowwise/eight.cuh"

struct Norm {
  const u16 *x, *weight, *residual;  // [rows, width], [width], and [rows, width] or null
  const u16* gain;                   // one number, which multiplies the result, or null
  u16* y;                            // [rows, width]
  i64 x_stride, width;
  double epsilon, offset;
};

// Grid (rows). A thread keeps its first HELD runs in registers; the rest of a longer row is read twice.
extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const Norm p) {
  constexpr int HELD = 2, SPAN = THREADS * 8;
  float(&squares)[THREADS / 32] = shared_memory<float[THREADS / 32]>();
  const int width = p.width, first = threadIdx.x * 8;
  const u16* x = p.x + blockIdx.x * p.x_stride;
  Eight values[HELD], weights[HELD], residuals[HELD];
  auto load = [&](Eight(&to)[HELD], const u16* row, int start) {
    UNROLL for (int i = 0; i < HELD; i++) {
      to[i] = Eight();
      if (start + i * SPAN < width) to[i].load(row + start + i * SPAN);
    }
  };
  admit_next_kernel();
  load(weights, p.weight, first);
  const float gain = p.gain ? to_float<BF16>(*p.gain) : 1.f;
  await_previous_kernel();
  if (p.residual) load(residuals, p.residual + blockIdx.x * p.width, first);
  float sum = 0;
  for (int start = (width - 1) / (HELD * SPAN) * (HELD * SPAN) + first; start >= 0; start -= HELD * SPAN) {
    load(values, x, start);
    UNROLL for (int i = 0; i < 8 * HELD; i++) sum += values[i / 8][i % 8] * values[i / 8][i % 8];
  }
  squares[warp_id()] = warp_sum(sum);
  __syncthreads();
  sum = warp_sum(lane_id() < THREADS / 32 ? squares[lane_id()] : 0.f);
  const float scale = rsqrtf(sum / float(width) + float(p.epsilon)), offset = p.offset;
  for (int start = first; start < width; start += HELD * SPAN) {
    if (start != first) {
      load(values, x, start), load(weights, p.weight, start);
      if (p.residual) load(residuals, p.residual + blockIdx.x * p.width, start);
    }
    UNROLL for (int i = 0; i < HELD; i++)
      if (start + i * SPAN < width)
        store_eight(p.y + blockIdx.x * p.width + start + i * SPAN,
                    [&](int j) { return (values[i][j] * scale * (weights[i][j] + offset) + residuals[i][j]) * gain; });
  }
}

struct Gate {
  u16* first;  // [rows, width]; becomes activated(first, second)
  const u16* second;  // read only if GATED
  i64 first_stride, second_stride, width;
};

// Grid (rows, runs of 8 * THREADS columns).
extern "C" __global__ void __launch_bounds__(THREADS) gate(const Gate p) {
  const int column = (blockIdx.y * THREADS + threadIdx.x) * 8;
  admit_next_kernel();
  await_previous_kernel();
  if (column >= p.width) return;
  u16* place = p.first + blockIdx.x * p.first_stride + column;
  Eight first, second;
  first.load(place);
  if (GATED) second.load(p.second + blockIdx.x * p.second_stride + column);
  store_eight(place, [&](int i) { return activated(first[i], [&] { return second[i]; }); });
}

struct HeadGates {
  u16* heads;  // [rows, width], in heads of `size`; becomes heads * sigmoid(gates)
  const u16* gates;
  i64 row_stride, head_stride, width, size;
};

// Grid (rows, runs of 8 * THREADS columns).
extern "C" __global__ void __launch_bounds__(THREADS) gate_heads(const HeadGates p) {
  const int column = (blockIdx.y * THREADS + threadIdx.x) * 8, size = p.size;
  admit_next_kernel();
  await_previous_kernel();
  if (column >= p.width) return;
  u16* place = p.heads + blockIdx.x * p.width + column;
  Eight values, gates;
  values.load(place), gates.load(p.gates + blockIdx.x * p.row_stride + column / size * p.head_stride + column % size);
  store_eight(place, [&](int i) { return __fdividef(values[i], 1.f + __expf(-gates[i])); });
}
