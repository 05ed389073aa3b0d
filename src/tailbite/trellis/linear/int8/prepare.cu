// Makes the Inputs and Scales of a product. The first blocks survey a few rows for outliers, and the others round all rows.
//
// A block takes whole rows for one matrix. Four lanes share a step: lane u has inputs 32t + 8u + 0 .. 7, for t < 4.
// Constants: those of job.cuh and activation.cuh; INPUT, from plan.input_kind; PADDING; THREADS; SHARED_BYTES; LOOPS,
// whether a block takes one row after another.
#include "rowwise/activation.cuh"
#include "runtime/mail.cuh"
#include "trellis/linear/int8/job.cuh"

constexpr bool NORMED = INPUT == 1, ACTIVATED = INPUT == 2;

// An outlier is OUTLIER times its row's RMS, in which no input counts for more than CLIP times their mean magnitude.
// Its step is wide if it is one in half of the samples.
constexpr float OUTLIER = 8, CLIP = 10;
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

// Where two threads' votes travel, with stamps as in mail.cuh. The product wipes them.
__device__ uint4* ballot(const Job& job, int index, int sample) {
  return job.votes + (index * SAMPLES + sample) * 2 * int(job.steps) + threadIdx.x / 2;
}

// A row has one vote for each input whatever its size, and none if it is not finite.
__device__ void vote(const Job& job, const float (&v)[32], int index, int sample) {
  Totals& totals = shared_memory<Totals>();
  const float per_input = __fdividef(1.f, float(int(job.in_features)));
  auto mean = [&](float (&parts)[32], float own) {
    own = warp_sum(own);
    if (lane_id() == 0) parts[threadIdx.x / 32] = own;
    __syncthreads();
    return warp_sum(of_warp(parts)) * per_input;
  };
  float sum = 0, squares = 0;
  UNROLL for (int i = 0; i < 32; i++) sum += fabsf(v[i]);
  const float clip = CLIP * mean(totals.sum, sum), per_clip = __fdividef(1.f, clip);
  UNROLL for (int i = 0; i < 32; i++) {
    const float share = fminf(fabsf(v[i]) * per_clip, 1.f);
    squares += share * share;
  }
  const float limit = __fdividef(OUTLIER * clip, rsqrtf(mean(totals.squares, squares)));
  u32 votes = 0;
  UNROLL for (int i = 0; i < 32; i++) votes |= u32(fabsf(v[i]) > limit) << i;
  const u32 next = __shfl_xor_sync(ALL_LANES, votes, 1);
  if (threadIdx.x % 2 == 0 && threadIdx.x / 4 < int(job.steps))
    store_whole(ballot(job, index, sample), uint4{votes, next, Mailbox::STAMP, Mailbox::STAMP});
}

// Waits for the votes, and says whether the thread's step is wide. Of two lanes, each fetches half of the samples.
__device__ bool count_votes(const Job& job, int index, bool tells) {
  const bool odd = threadIdx.x % 2;
  uint4 ballots[SAMPLES / 2] = {};
  bool waiting = threadIdx.x / 4 < int(job.steps);
  for (Patience patience; waiting && patience.lasts();) {
    waiting = false;
    UNROLL for (int i = 0; i < SAMPLES / 2; i++) ballots[i] = load_whole(ballot(job, index, 2 * i + odd));
    UNROLL for (int i = 0; i < SAMPLES / 2; i++) waiting |= (ballots[i].z != Mailbox::STAMP) | (ballots[i].w != Mailbox::STAMP);
  }
  u32 more_than[SAMPLES / 2] = {};
  UNROLL for (int sample = 0; sample < SAMPLES; sample++) {
    const uint4& both = ballots[sample / 2];
    const u32 votes = sample % 2 ? __shfl_xor_sync(ALL_LANES, odd ? both.x : both.y, 1) : odd ? both.y : both.x;
    UNROLL for (int i = SAMPLES / 2 - 1; i >= 0; i--) more_than[i] |= votes & (i ? more_than[i - 1] : ~0u);
  }
  const u32 lanes = __ballot_sync(ALL_LANES, more_than[SAMPLES / 2 - 1] != 0);
  const u32 steps = __ballot_sync(ALL_LANES, (lanes >> lane_id() % 8 * 4 & 15) != 0);
  if (tells && lane_id() == 0) ((u8*)job.wide)[32 * index + threadIdx.x / 32] = steps;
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

// Grid ((SAMPLES + at most rows) x MATRICES). The first blocks only vote.
extern "C" __global__ void __launch_bounds__(THREADS, (LOOPS || NORMED && THREADS <= 512 ? 512 : 1024) / THREADS) prepare(const __grid_constant__ Job job) {
  const int index = blockIdx.x % MATRICES, step = threadIdx.x / 4, warp = warp_id(), u = threadIdx.x % 4;
  const int first = int(blockIdx.x / MATRICES) - SAMPLES, stride = gridDim.x / MATRICES - SAMPLES;
  const int sampled = (2 * (first + SAMPLES) + 1) * max(int(job.rows) - PADDING, (int(job.rows) + 1) / 2) / (2 * SAMPLES);
  admit_next_kernel();
  const Factors factors(job, index);
  await_previous_kernel();
  Row given;
  given.load(job, first < 0 ? sampled : first);
  const float sum_unit = WEIGHT_UNIT * 8192 * int(job.steps), per_input = __fdividef(1.f, float(int(job.in_features)));
  if (first < 0) {
    float v[32];
    given.scale(v, job, factors);
    return vote(job, v, index, first + SAMPLES);
  }
  bool wide = LOOPS && count_votes(job, index, first == 0);
#pragma unroll 1
  for (int row = first, turn = 0; LOOPS ? row < int(job.rows) : !turn; row += stride, turn++) {
    float v[32], squares = given.scale(v, job, factors);
    if (LOOPS && row + stride < int(job.rows)) given.load(job, row + stride);
    const float mean = v[0];  // of a step's values once they are rotated, in its first lane
    rotate(v);
    float largest = 0x1p-114f;  // the factor must stay finite
    UNROLL for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(v[i]));
    if (v[0] != v[0]) largest = v[0];  // fmaxf drops a NaN, which by now is in all of a step's values
    if (!LOOPS) wide = count_votes(job, index, first == 0);

    Totals& totals = shared_memory<Totals[2]>()[turn % 2];
    const int warp_peak = __reduce_max_sync(ALL_LANES, int(magnitude(wide ? largest * (1 / HEADROOM) : largest)));
    const float sum = warp_sum(wide || u ? 0 : mean);
    squares = NORMED ? warp_sum(squares) : 0;
    if (lane_id() == 0) totals.peak[warp] = warp_peak, totals.squares[warp] = squares, totals.sum[warp] = sum;
    __syncthreads();
    const float peak = __uint_as_float(__reduce_max_sync(ALL_LANES, of_warp(totals.peak))), factor = __fdividef(127.f, peak);

    const int slot = index * int(job.groups) + row / ROWS;
    Inputs* to = job.inputs + 3 * (slot * int(job.steps) + step);
    if (wide) {
      const float wide_factor = __fdividef(factor, sum_unit);
      auto two = [&](int i) { return to_pair(v[i] * wide_factor, v[i + 1] * wide_factor); };
      UNROLL for (int i = 0; i < 8; i += 2) *(uint4*)to[1 + u / 2].at(row % ROWS, 16 * (i + u % 2)) = uint4{two(i), two(i + 8), two(i + 16), two(i + 24)};
    }
    if (step < int(job.steps)) {
      auto four = [&](int i) { return to_bytes(v + i, wide ? 0.f : factor); };
      UNROLL for (int i = 0; i < 8; i += 4) *(uint4*)to->at(row % ROWS, 16 * (i + u)) = uint4{four(i), four(i + 8), four(i + 16), four(i + 24)};
    }
    if (warp == turn % (THREADS / 32)) {  // with the divisions that both rotations leave out
      const float gain = NORMED ? rsqrtf(warp_sum(of_warp(totals.squares)) * per_input + float(job.epsilon)) : 1.f;
      const Scale scale{peak * gain * (sum_unit * (1.f / 127 / 128)), warp_sum(of_warp(totals.sum)) * gain * WEIGHT_SHIFT};
      if (lane_id() == 0) job.scales[slot * ROWS + row % ROWS] = scale;
    }
  }
}
