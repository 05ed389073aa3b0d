// The four residual streams; reference.py defines them. 8 divides the hidden size.
//
// The gates' weights take 1.5 MB at a hidden size of 4096, which one processor would read too slowly. So `project`
// shares the channels among blocks, and `collapse` adds up what they found.
// Constants: BF16; SLICE, the channels and threads of a block of `project`; MOST_TILE, its rows; READERS.
#include "rowwise/eight.cuh"

constexpr int STREAMS = 4, MIX = STREAMS + STREAMS * STREAMS, GATES = STREAMS + MIX;
constexpr int SQUARES = 31;  // the place of the sum of squares among a row's 32 sums

struct Streams {
  u16* values;        // [rows, STREAMS, hidden]
  const u16* result;  // [rows, hidden], to be merged; or null
  const float* mix;   // [rows, MIX]
  i64 rows, hidden;

  __device__ u16* at(i64 row, int stream, int channel) const { return values + (row * STREAMS + stream) * hidden + channel; }
};

struct Reading {
  Streams streams;
  const float *weight, *base, *scale;
  i64 gates, rounds;
  const float* norm;  // or null
  float* sums;        // [rows, slices, 32]
  i64 tile;
  u16* x;
  float* mix;
  double rms_epsilon, epsilon, norm_epsilon;
};

struct Mix {
  float shares[MIX];

  __device__ void load(const Streams& s, i64 row) {
    UNROLL for (int i = 0; i < MIX; i += 4) {
      const float4 v = __ldcg((const float4*)(s.mix + row * MIX + i));
      shares[i] = v.x, shares[i + 1] = v.y, shares[i + 2] = v.z, shares[i + 3] = v.w;
    }
  }

  // One channel of stream j. `old(i)` is that channel of stream i.
  template <typename Old> __device__ float merged(int j, float result, Old old) const {
    float sum = shares[j] * result;
    UNROLL for (int i = 0; i < STREAMS; i++) sum = fmaf(shares[STREAMS * (i + 1) + j], old(i), sum);
    return sum;
  }
};

// Grid (rows, runs of 8 * SLICE channels).
extern "C" __global__ void __launch_bounds__(SLICE) merge(const Streams s) {
  const int channel = (blockIdx.y * SLICE + threadIdx.x) * 8;
  admit_next_kernel();
  await_previous_kernel();
  if (channel >= s.hidden) return;
  Mix mix;
  Eight old[STREAMS], result;
  mix.load(s, blockIdx.x), result.load(s.result + blockIdx.x * s.hidden + channel);
  UNROLL for (int i = 0; i < STREAMS; i++) old[i].load(s.at(blockIdx.x, i, channel));
  UNROLL for (int j = 0; j < STREAMS; j++)
    store_eight(s.at(blockIdx.x, j, channel), [&](int c) { return mix.merged(j, result[c], [&](int i) { return old[i][c]; }); });
}

// Lane n gets the warp's sum of values[n], with a shuffle for each value and not five.
__device__ inline float scattered_sum(float (&values)[32]) {
  UNROLL for (int half = 16; half; half /= 2) {
    const bool upper = lane_id() & half;
    UNROLL for (int n = 0; n < 16; n++)
      if (n < half) {
        const float low = values[n], high = values[n + half];
        values[n] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, half);
      }
  }
  return values[0];
}

// Grid (tiles of rows, slices). A thread merges one channel, and keeps that channel's weights for all rows of its tile.
extern "C" __global__ void __launch_bounds__(SLICE) project(const Reading p) {
  auto& found = shared_memory<float[MOST_TILE][SLICE]>();
  const Streams& s = p.streams;
  const int channel = blockIdx.y * SLICE + threadIdx.x;
  const i64 first = blockIdx.x * p.tile;
  const int rows = min(p.tile, s.rows - first);
  const bool is_real = channel < s.hidden;
  admit_next_kernel();
  float weights[GATES][STREAMS];
  UNROLL for (int n = 0; n < GATES; n++)
    UNROLL for (int i = 0; i < STREAMS; i++)
      weights[n][i] = is_real && n < p.gates ? p.weight[(n * STREAMS + i) * s.hidden + channel] : 0.f;
  await_previous_kernel();

  u16 ahead[STREAMS + 1] = {};  // the next row's streams and result, which arrive while this one is worked on
  Mix mix;
  const auto fetch = [&](i64 row) {
    if (!is_real) return;
    UNROLL for (int i = 0; i < STREAMS; i++) ahead[i] = __ldcg(s.at(row, i, channel));
    if (s.result) ahead[STREAMS] = __ldcg(s.result + row * s.hidden + channel), mix.load(s, row);
  };
  fetch(first);
  for (int row = 0; row < rows; row++) {
    float values[STREAMS], sums[32] = {};
    UNROLL for (int j = 0; j < STREAMS; j++) {
      pair value = ahead[j];
      if (s.result && is_real) {
        const auto old = [&](int i) { return to_float<BF16>(pair(ahead[i])); };
        *s.at(first + row, j, channel) = value = to_pair<BF16>(mix.merged(j, old(STREAMS), old), 0.f);
      }
      values[j] = to_float<BF16>(value);
    }
    if (row + 1 < rows) fetch(first + row + 1);
    UNROLL for (int i = 0; i < STREAMS; i++) {
      UNROLL for (int n = 0; n < GATES; n++) sums[n] = fmaf(weights[n][i], values[i], sums[n]);
      sums[SQUARES] = fmaf(values[i], values[i], sums[SQUARES]);
    }
    found[row][threadIdx.x] = scattered_sum(sums);
  }
  __syncthreads();
  for (int row = threadIdx.x / 32; row < rows; row += SLICE / 32) {
    float sum = 0;
    UNROLL for (int i = 0; i < SLICE; i += 32) sum += found[row][i + lane_id()];
    p.sums[((first + row) * gridDim.y + blockIdx.y) * 32 + lane_id()] = sum;
  }
}

// Lane 2 * STREAMS + 4 i + j has the logit of stream i's share in stream j. Lanes 0 to 15 get those shares.
__device__ inline float sinkhorn(float logit, int rounds, float epsilon) {
  const auto sum = [](float v, int step) {  // over a row with a step of 1, and over a column with 4
    v += __shfl_xor_sync(ALL_LANES, v, step);
    return v + __shfl_xor_sync(ALL_LANES, v, 2 * step);
  };
  float v = __shfl_sync(ALL_LANES, logit, 2 * STREAMS + lane_id() % 16);
  float peak = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, 1));
  peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
  v = __expf(v - peak);
  v = __fdividef(v, sum(v, 1)) + epsilon;
  v = __fdividef(v, sum(v, 4) + epsilon);
  for (int round = 1; round < rounds; round++) {
    v = __fdividef(v, sum(v, 1) + epsilon);
    v = __fdividef(v, sum(v, 4) + epsilon);
  }
  return v;
}

// Grid (rows, 1 or 2). A row's first block weighs the streams and norms them; one warp of its second makes the mix.
extern "C" __global__ void __launch_bounds__(READERS) collapse(const Reading p) {
  auto& squares = shared_memory<float[READERS / 32]>();
  const Streams& s = p.streams;
  const int lane = lane_id(), hidden = s.hidden, slices = (hidden + SLICE - 1) / SLICE;
  const i64 row = blockIdx.x;
  admit_next_kernel();
  const float base = lane < p.gates ? p.base[lane] : 0.f, scale = lane < p.gates ? p.scale[min(lane / STREAMS, 2)] : 0.f;
  await_previous_kernel();
  if (blockIdx.y && threadIdx.x >= 32) return;
  float logit = 0;
  _Pragma("unroll 16") for (int slice = 0; slice < slices; slice++) logit += __ldcg(p.sums + (row * slices + slice) * 32 + lane);
  const float mean_square = __shfl_sync(ALL_LANES, logit, SQUARES) / float(STREAMS * hidden);
  logit = fmaf(logit * rsqrtf(mean_square + float(p.rms_epsilon)), scale, base);
  if (blockIdx.y) {
    const float share = sinkhorn(logit, p.rounds, p.epsilon);
    if (lane / STREAMS == 1) p.mix[row * MIX + lane - STREAMS] = 2 * sigmoid(logit);
    if (lane < STREAMS * STREAMS) p.mix[row * MIX + STREAMS + lane] = share;
    return;
  }

  float shares[STREAMS], sum = 0;
  UNROLL for (int i = 0; i < STREAMS; i++) shares[i] = __shfl_sync(ALL_LANES, sigmoid(logit), i) + float(p.epsilon);
  const auto weighed = [&](int channel) {
    Eight values[STREAMS], x;
    UNROLL for (int i = 0; i < STREAMS; i++) values[i].load(s.at(row, i, channel));
    float sums[8] = {};
    UNROLL for (int i = 0; i < 8 * STREAMS; i++) sums[i % 8] = fmaf(shares[i / 8], values[i / 8][i % 8], sums[i % 8]);
    UNROLL for (int i = 0; i < 4; i++) x.words[i] = to_pair<BF16>(sums[2 * i], sums[2 * i + 1]);
    return x;
  };
  // A thread keeps its first run of channels; any others are weighed twice.
  const int own = threadIdx.x * 8;
  Eight x;
  for (int channel = (hidden - 1) / (READERS * 8) * (READERS * 8) + own; channel >= 0; channel -= READERS * 8) {
    x = channel < hidden ? weighed(channel) : Eight();
    UNROLL for (int c = 0; c < 8; c++) sum = fmaf(x[c], x[c], sum);
  }
  squares[warp_id()] = warp_sum(sum);
  __syncthreads();
  sum = warp_sum(lane < READERS / 32 ? squares[lane] : 0.f);
  const float factor = rsqrtf(sum / float(hidden) + float(p.norm_epsilon));
  for (int channel = own; channel < hidden; channel += READERS * 8) {
    if (channel != own) x = weighed(channel);
    store_eight(p.x + row * hidden + channel, [&](int c) { return p.norm ? x[c] * factor * p.norm[channel + c] : x[c]; });
  }
}
