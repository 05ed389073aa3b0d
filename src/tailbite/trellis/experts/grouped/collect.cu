// Rotates the sums of the down product, and adds up each row's experts in the order of its choices.
// Constants: FEATURES of y; BF16; BIASED; AT_ONCE, the choices whose loads are on their way together.
#include "trellis/experts/grouped/layout.cuh"

constexpr int RUNS = (FEATURES + 127) / 128;

struct Collection {
  const u8* sums;           // [2 * RUNS, places, LINE_BYTES]
  const float* scales;      // [places]
  const uint2 *svh, *bias;  // [experts, 32 * RUNS]
  const int *place_of, *expert_at;
  const float* weights;   // [pairs]
  const uint2* shared;    // like y: a shared expert's outputs, or null
  const float* gates;     // [rows]: their weights, or null for 1
  const uint2* residual;  // like y, or null
  uint2* y;               // [rows, FEATURES / 4]
  i64 places, top_k;
};

// Grid (rows, RUNS / 4). A warp takes a run of 128 outputs.
extern "C" __global__ void __launch_bounds__(128, 8) collect(const __grid_constant__ Collection c) {
  const Rotation<SUMS, PLAIN> rotate;
  const u32 four = blockIdx.y * 128 + threadIdx.x, run = four / 32, top_k = c.top_k;
  const i64 at_y = i64(blockIdx.x) * (FEATURES / 4) + four;
  const bool wanted = four < FEATURES / 4;
  await_previous_kernel(), admit_next_kernel();
  if (run >= RUNS) return;
  const uint2 residual = c.residual && wanted ? __ldcg(c.residual + at_y) : uint2{0, 0};
  const uint2 shared = c.shared && wanted ? __ldcg(c.shared + at_y) : uint2{0, 0};
  const float gate = c.gates ? __ldcg(c.gates + blockIdx.x) : 1.f;
  float v[4] = {};
#pragma unroll 1
  for (u32 first = 0; first < top_k; first += AT_ONCE) {
    // A lane looks one choice up. One that names no expert gets sums and a weight of zero.
    const u32 choice = first + lane_id() % AT_ONCE, index = blockIdx.x * top_k + choice;
    const int place = choice < top_k ? __ldcg(c.place_of + index) : -1, line = in_strip(place, 0);
    const u32 factors = place < 0 ? 0 : __ldcg(c.expert_at + place / 8) * (32 * RUNS);
    const float weight = place < 0 ? 0.f : __ldcg(c.weights + index), scale = place < 0 ? 0.f : __ldcg(c.scales + place);
    uint2 sums[AT_ONCE] = {};
    UNROLL for (int j = 0; j < AT_ONCE; j++) {
      const int at = __shfl_sync(ALL_LANES, line, j);
      if (at >= 0) sums[j] = __ldcg((const uint2*)(c.sums + ((of_sums(c.places, run) ^ at % 128u) + (at & -128))));
    }
    UNROLL for (int j = 0; j < AT_ONCE; j++) {
      const u32 at = __shfl_sync(ALL_LANES, factors, j) + four;
      const float share = BIASED ? __shfl_sync(ALL_LANES, weight, j) : 0.f, factor = __shfl_sync(ALL_LANES, weight * scale, j);
      const uint2 svh = __ldg(c.svh + at), bias = BIASED ? __ldg(c.bias + at) : uint2{0, 0};
      float rotated[4];
      rotate(rotated, sums[j]);
      UNROLL for (int i = 0; i < 4; i++) {
        v[i] += rotated[i] * to_float(svh, i) * factor;
        if (BIASED) v[i] += share * to_float(bias, i);
      }
    }
  }
  UNROLL for (int i = 0; i < 4; i++) v[i] += gate * to_float<BF16>(shared, i) + to_float<BF16>(residual, i);
  if (wanted) c.y[at_y] = to_pairs<BF16>(v);
}
