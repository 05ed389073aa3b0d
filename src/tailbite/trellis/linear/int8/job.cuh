// What the kernels of an int8 product share: their arguments, the order of inputs, and the division of work.
//
// A *patch* of the output is ROWS rows of one panel of 128 columns, and takes a *step* for each 128 inputs. The blocks
// take whole patches in turn. Those that would leave much of the card idle at the end are cut into equal runs of steps
// instead, one for each block, whose sums `finish` adds up in a fixed order.
//
// A step in which one input is an outlier in most rows is *wide*: its inputs and weights keep 16 bits.
//
// Constants: IN_BF16; MATRICES that share the input; ROWS; SAMPLES, the rows that vote on outliers.
#pragma once
#include "runtime/pipeline.cuh"

struct Matrix {
  const u8* trellis;            // [k / 16, n / 16, TILE_BYTES]
  const u16 *suh, *svh, *bias;  // [k], [n], and [n] or null
  i64 n, out_features, first_output;
  i64 panels_end;  // its panels follow those of the matrix before it, and end here
};

// A step of a group's rotated inputs, as signed bytes: input 32t + 8u + 4j + i is byte 64j + 16u + 4t + i of its row.
// Or half h of a wide step, in fp16: input 32t + 16h + 8u + 2j + i is number 16j + 8u + 2t + i.
using Inputs = Tile<ROWS, 128>;

// A row's sum s stands for `s * unit + shift`.
struct alignas(8) Scale { float unit, shift; };

// Widths and strides are multiples of 8, and addresses of 16.
struct Job {
  Matrix matrices[MATRICES];
  const u16* x;         // [rows, in_features], then as many `up` values if GATED
  const u16* norm;      // [in_features]: an RMSNorm's weight
  const u16* residual;  // like y, or null
  u16* y;               // [rows, y_stride]: the matrices' outputs, side by side
  Inputs* inputs;       // [MATRICES, groups, steps, 3]: the bytes, which are 0 in a wide step, and then its two halves
  Scale* scales;        // [MATRICES, groups, ROWS]
  uint4* votes;         // [MATRICES, SAMPLES, 2 * steps]: a bit for each of 64 inputs that is an outlier, and stamps
  u32* wide;            // [MATRICES, 8]: a bit for each step
  uint4* pieces;        // the Sums of runs
  i64 x_stride, y_stride, rows, in_features, steps, groups;
  i64 patches, whole, run;  // all patches, the first ones that are not cut, and a block's steps of the others
  double epsilon, norm_offset;
};

// A weight is a byte sum s of mul1, rounded to q = floor((s - 509) / 4). On average, its value is then this line in q.
constexpr float WEIGHT_UNIT = 4 * 887.f / 131072.f, WEIGHT_SHIFT = (1024 + 510.5f) * 887.f / 131072.f - 1329.f / 128.f;

// Sums are multiplied by this before they become fp16. Those of bytes then stay within 256.
__device__ inline float narrowing(const Job& job) { return __fdividef(1.f / 8192, float(int(job.steps))); }

struct Patch {
  int matrix = 0, panel, group;

  __device__ Patch(const Job& job, u32 number) {
    const u32 all = number / u32(job.groups);
    panel = all, group = number % u32(job.groups);
    UNROLL for (int i = 0; i < MATRICES - 1; i++)
      if (all >= u32(job.matrices[i].panels_end)) matrix = i + 1, panel = all - u32(job.matrices[i].panels_end);
  }

  __device__ int slot(const Job& job) const { return matrix * int(job.groups) + group; }
  __device__ const Inputs* inputs(const Job& job, int step) const { return job.inputs + 3 * (slot(job) * int(job.steps) + step); }
};

// A block's way through its work: steps `first` to `last` - 1 of patch `number`, for as long as there are any.
struct Walk {
  int number, first, last;

  __device__ explicit Walk(const Job& job) { enter(job, blockIdx.x); }
  __device__ bool any() const { return first < last; }
  __device__ bool whole(const Job& job) const { return number < int(job.whole); }
  __device__ void next(const Job& job) { whole(job) ? enter(job, number + gridDim.x) : cut(job, number + 1, 0); }

 private:
  __device__ void enter(const Job& job, int patch) {
    const u32 start = blockIdx.x * u32(job.run), steps = job.steps;
    if (patch < int(job.whole)) number = patch, first = 0, last = steps;
    else cut(job, int(job.whole) + start / steps, start % steps);
  }
  __device__ void cut(const Job& job, int patch, int step) {
    const int left = (blockIdx.x + 1) * int(job.run) - (patch - int(job.whole)) * int(job.steps);
    number = patch, first = step, last = patch < int(job.patches) ? min(left, int(job.steps)) : 0;
  }
};

// The steps that a block has of a patch, but for the first `skipped`: either the wide ones or the others.
struct Steps {
  const u32* words;
  u32 flip;
  int at, count = 0;

  __device__ Steps(const Job& job, const Patch& patch, const Walk& walk, bool wide, int skipped = 0)
      : words(job.wide + 8 * patch.matrix), flip(wide ? 0 : ~0u), at(walk.first + skipped) {
#pragma unroll 1
    for (int step = at; step < walk.last; step = (step | 31) + 1) count += __popc(from(step) << max(32 - (walk.last - step), 0));
  }
  __device__ u32 from(int step) const { return (words[step / 32] ^ flip) >> step % 32; }
  __device__ int next() {
    while (!from(at)) at = (at | 31) + 1;
    at += __ffs(from(at));
    return at - 1;
  }
};
