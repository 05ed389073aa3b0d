// Makes the Inputs and Scales of a product. `survey` looks for outliers in a few rows, and `prepare` rounds all rows.
//
// A block takes whole rows for one matrix. Four lanes share a step: lane u has inputs 32t + 8u + 0 .. 7, for t < 4.
// Constants: those of job.cuh and activation.cuh; INPUT, from plan.input_kind; SAMPLES; PADDING; THREADS; SHARED_BYTES.
#include "rowwise/activation.cuh"
#include "trellis/linear/int8/job.cuh"

constexpr bool NORMED = INPUT == 1, ACTIVATED = INPUT == 2;
constexpr bool LOOPS = THREADS <= 512;  // with registers enough to keep the factors, and to fetch the next row

// An outlier is so many times its row's mean magnitude. Its step is wide if it is one in half of the samples.
constexpr float OUTLIER = 10;
// A wide step's values may be so many times the range of a byte. Then no sum passes 8192, or overflows in its rotation.
constexpr float HEADROOM = 31;

// Each warp's part of a row's totals. There are two, so that one barrier a row is enough.
struct Totals { int peak[32]; float squares[32], sum[32]; };
static_assert(2 * sizeof(Totals) == SHARED_BYTES, "plan.py must agree");

template <typename T> __device__ T of_warp(const T (&parts)[32]) { return lane_id() < THREADS / 32 ? parts[lane_id()] : 0; }

// A thread's part of a vector; zeros in the padding.
struct Part {
  uint4 pieces[4] = {};

  __device__ void load(const Job& job, const u16* vector) {
    const int first = threadIdx.x / 4 * 128 + threadIdx.x % 4 * 8;
    UNROLL for (int t = 0; t < 4; t++)
      if (first + 32 * t < int(job.in_features)) pieces[t] = __ldcg((const uint4*)(vector + first) + 4 * t);
  }
  template <bool BFLOAT> __device__ float at(int i) const { return to_float<BFLOAT>(pieces[i / 8], i % 8); }
};

// What a thread's inputs are multiplied by. The norm's division is left to the row's Scale.
struct Factors {
  Part suh, norm;

  __device__ Factors(const Job& job, int index) {
    suh.load(job, job.matrices[index].suh);
    if (NORMED) norm.load(job, job.norm);
  }
  __device__ float at(const Job& job, int i) const {
    return NORMED ? suh.at<false>(i) * (norm.at<IN_BF16>(i) + float(job.norm_offset)) : suh.at<false>(i);
  }
};

struct Row {
  Part x, up;

  __device__ void load(const Job& job, int row) {
    x.load(job, job.x + row * job.x_stride);
    if (GATED) up.load(job, job.x + row * job.x_stride + job.in_features);
  }
  // Returns the sum of the inputs' squares.
  __device__ float scale(float (&v)[32], const Job& job, const Factors& factors) const {
    float squares = 0;
    UNROLL for (int i = 0; i < 32; i++) {
      const float value = x.at<IN_BF16>(i);
      v[i] = (ACTIVATED ? activated(value, [&] { return up.at<IN_BF16>(i); }) : value) * factors.at(job, i);
      squares += value * value;
    }
    return squares;
  }
};

// Grid (SAMPLES x MATRICES). A row has one vote for each input whatever its size, and none if it is not finite.
extern "C" __global__ void __launch_bounds__(THREADS) survey(const __grid_constant__ Job job) {
  const int sample = blockIdx.x / MATRICES, index = blockIdx.x % MATRICES;
  Totals& totals = shared_memory<Totals>();
  const Factors factors(job, index);
  await_previous_kernel();
  admit_next_kernel();
  Row row;
  row.load(job, (2 * sample + 1) * max(int(job.rows) - PADDING, (int(job.rows) + 1) / 2) / (2 * SAMPLES));
  float v[32], sum = 0;
  row.scale(v, job, factors);
  UNROLL for (int i = 0; i < 32; i++) sum += fabsf(v[i]);
  sum = warp_sum(sum);
  if (lane_id() == 0) totals.sum[threadIdx.x / 32] = sum;
  __syncthreads();
  const float limit = warp_sum(of_warp(totals.sum)) * (OUTLIER / int(job.in_features));
  u32 votes = 0;
  UNROLL for (int i = 0; i < 32; i++) votes |= u32(fabsf(v[i]) > limit) << i;
  job.votes[(index * THREADS + threadIdx.x) * SAMPLES + sample] = votes;
}

// Whether the thread's step is wide. The first block of each matrix tells the product.
__device__ bool count_votes(const Job& job, int index) {
  u32 votes[SAMPLES], more_than[SAMPLES / 2] = {};
  load_words<SAMPLES>(votes, job.votes + (index * THREADS + threadIdx.x) * SAMPLES);
  UNROLL for (int sample = 0; sample < SAMPLES; sample++)
    UNROLL for (int i = SAMPLES / 2 - 1; i >= 0; i--) more_than[i] |= votes[sample] & (i ? more_than[i - 1] : ~0u);
  const u32 lanes = __ballot_sync(ALL_LANES, more_than[SAMPLES / 2 - 1] != 0);
  const u32 steps = __ballot_sync(ALL_LANES, (lanes >> lane_id() % 8 * 4 & 15) != 0);
  if (blockIdx.x < MATRICES && lane_id() == 0) ((u8*)job.wide)[32 * index + threadIdx.x / 32] = steps;
  return steps >> lane_id() / 4 & 1;
}

// Without the division by sqrt(128).
__device__ void rotate(float (&v)[32]) {
  UNROLL for (int m = 1; m < 32; m *= 2)
    UNROLL for (int i = 0; i < 32; i++)
      if (!(i & m)) {
        const float sum = v[i] + v[i + m];
        v[i + m] = v[i] - v[i + m], v[i] = sum;
      }
  UNROLL for (int m = 1; m < 4; m *= 2) {
    const float sign = lane_id() & m ? -1.f : 1.f;
    UNROLL for (int i = 0; i < 32; i++) v[i] = fmaf(sign, v[i], __shfl_xor_sync(ALL_LANES, v[i], m));
  }
}

// Four values times `factor`, as bytes. Added to 1.5 * 2^23, a number is rounded into the lowest bits.
__device__ u32 to_bytes(const float* v, float factor) {
  auto rounded = [&](int i) { return __float_as_uint(fmaf(v[i], factor, 12582912.f)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}

// Grid (at most rows x MATRICES). It starts once the survey has, and so when x is complete.
extern "C" __global__ void __launch_bounds__(THREADS, LOOPS ? 512 / THREADS : 1) prepare(const __grid_constant__ Job job) {
  const int index = blockIdx.x % MATRICES, step = threadIdx.x / 4, warp = warp_id(), u = threadIdx.x % 4;
  const int first = blockIdx.x / MATRICES, stride = gridDim.x / MATRICES;
  const Factors factors(job, index);
  Row given;
  given.load(job, first);
  const float sum_unit = WEIGHT_UNIT / narrowing(job), per_input = 1.f / int(job.in_features);
  bool wide;
#pragma unroll 1
  for (int row = first, turn = 0; LOOPS ? row < int(job.rows) : !turn; row += stride, turn++) {
    float v[32], squares = given.scale(v, job, factors);
    if (LOOPS && row + stride < int(job.rows)) given.load(job, row + stride);
    const float mean = v[0];  // of a step's values once they are rotated, in its first lane
    rotate(v);
    float largest = 0x1p-114f;  // the factor must stay finite
    UNROLL for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(v[i]));
    if (v[0] != v[0]) largest = v[0];  // fmaxf drops a NaN, which by now is in all of a step's values
    if (!turn) await_previous_kernel(), admit_next_kernel(), wide = count_votes(job, index);

    Totals& totals = shared_memory<Totals[2]>()[turn % 2];
    const int warp_peak = __reduce_max_sync(ALL_LANES, int(magnitude(wide ? largest * (1 / HEADROOM) : largest)));
    const float sum = warp_sum(wide || u ? 0 : mean);
    squares = NORMED ? warp_sum(squares) : 0;
    if (lane_id() == 0) totals.peak[warp] = warp_peak, totals.squares[warp] = squares, totals.sum[warp] = sum;
    __syncthreads();
    const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, of_warp(totals.peak))), factor = 127 / peak;

    const int slot = index * int(job.groups) + row / ROWS;
    Inputs* to = job.inputs + 2 * (slot * int(job.steps) + step);
    if (wide) {
      const float wide_factor = __fdividef(factor, sum_unit);
      auto two = [&](int i) { return to_pair(v[i] * wide_factor, v[i + 1] * wide_factor); };
      UNROLL for (int i = 0; i < 8; i += 2) *(uint4*)to[u / 2].at(row % ROWS, 16 * (i + u % 2)) = uint4{two(i), two(i + 8), two(i + 16), two(i + 24)};
    } else if (step < int(job.steps)) {
      auto four = [&](int i) { return to_bytes(v + i, factor); };
      UNROLL for (int i = 0; i < 8; i += 4) *(uint4*)to->at(row % ROWS, 16 * (i + u)) = uint4{four(i), four(i + 8), four(i + 16), four(i + 24)};
    }
    if (warp == turn % (THREADS / 32)) {  // with the divisions that both rotations leave out
      const float gain = NORMED ? rsqrtf(warp_sum(of_warp(totals.squares)) * per_input + float(job.epsilon)) : 1.f;
      const Scale scale{peak * gain * (sum_unit * (1.f / 127 / 128)), warp_sum(of_warp(totals.sum)) * gain * WEIGHT_SHIFT};
      if (lane_id() == 0) job.scales[slot * ROWS + row % ROWS] = scale;
    }
  }
}
