// Both products of a mixture's experts for a batch of decodes, in one launch. A block stays on its processor, and reads
// the weights of all its jobs (jobs.cuh) as one stream.
//
// 16 multipliers take the weights, as terms.cuh says. Beside them a team of feeders makes the inputs of the next series,
// and an ender for each row turns the sums of the job before into outputs. Those of gate and up may go to any block.
// Constants: those of the headers; BUFFERS, the series whose inputs fit in shared memory; SHARED_BYTES.
#include "runtime/pipeline.cuh"
#include "trellis/experts/dealt/feeding.cuh"

// A multiplier takes half of a job's columns in every LAYERS-th step. The steps are counted on through all the jobs.
constexpr int MULTIPLIERS = TEAM * ROWS, LAYERS = MULTIPLIERS / 2, TILES = 4;
constexpr int UP_BYTES = TILES * 16 * Up::HALVES, DOWN_BYTES = TILES * 16 * Down::HALVES, MOST_BYTES = larger(UP_BYTES, DOWN_BYTES);
constexpr int STRIDE = staged_bytes(MOST_BYTES);
static_assert(THREADS == 32 * (MULTIPLIERS + TEAM + ROWS));

enum Named { FEEDERS = 1, FIRST_TEAMS };  // barriers; one of the last for each row

struct Memory {
  u8 stages[MULTIPLIERS][2][4][STRIDE];
  Sum partials[2][LAYERS][ROWS][136];  // jobs take turns. The 8 spare ones keep the rows in different banks
  Row inputs[BUFFERS][ROWS];
  Ring<BUFFERS> fed;
  Ring<2> summed;
  Schedule schedule;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "launch.py must agree");

// The feeders.

__device__ inline void hand_over(Row& row, int pair, int warp, Mbarrier& fed) {
  __syncwarp();
  if (lane_id() == 0 && warp == 0) row.pair = pair;
  if (lane_id() == 0) fed.arrive();
}

template <typename P> __device__ void feed(const Mixture& m, Memory& memory, Job job, u32 series, int warp) {
  Feeder<P> feeder(m, job, warp);
  Mbarrier& fed = memory.fed.claim(series);
#pragma unroll 1
  for (int row = 0, pair = 0; row < ROWS; row++) {
    Row& own = memory.inputs[series % BUFFERS][row];
    if (pair >= 0) pair = memory.schedule.pair_at(m, job.group, row);
    if (pair >= 0) feeder.load(m, pair), feeder.store(m, own, FEEDERS);
    hand_over(own, pair, warp, fed);
  }
}

__device__ void feed_all(const Mixture& m, Memory& memory, int warp) {
  u32 series = 0;
#pragma unroll 1
  for (const Job* job = memory.schedule.jobs; job->left; job += job->left, series++)
    if (job->matrix == DOWN) feed<Down>(m, memory, *job, series, warp);
    else if (series) feed<Up>(m, memory, *job, series, warp);
}

// The multipliers.

// A warp's weights, copied two steps ahead into shared memory of its own.
struct Stream {
  const u8* const stages;
  const Source* later;  // the jobs after the one that is being fetched
  Source source = {};   // that one, with the lane's place added
  int step;             // the next to fetch, counted from the source's end
  const u32 half, across;  // the warp's half of a row, and the lane's place in that
  u32 target;              // the lane's place in the stage that is next
  const u32 both_targets;  // the sum of its places in the two
  const int to_row;        // from `target` to the row that the lane reads, as an offset in `stages`

  __device__ Stream(Memory& memory, int warp)
      : stages(memory.stages[0][0][0]), later(memory.schedule.sources), step(warp / 2), half(warp % 2),
        across(opaque(lane_id() % 8 * 16)), target(opaque(shared_address(memory.stages[warp][0][lane_id() / 8]) + across)),
        both_targets(2 * target + 4 * STRIDE), to_row(opaque(warp * sizeof memory.stages[0] + lane_id() % 4 * STRIDE - target)) {}

  __device__ const u32* next() const {
    await_copies<1>();
    __syncwarp();
    return (const u32*)(stages + int(target + to_row));
  }

  // Gives up the step just read for a later one.
  __device__ void refill() {
    __syncwarp();
    while (step >= 0) {
      source = *later++;
      source.end += lane_id() / 8 * (source.step_bytes / 4) + half * bytes() + across, step -= source.steps;
      if (smaller(Up::STEPS, Down::STEPS) >= LAYERS) break;
    }
    const u8* from = source.end + i64(step) * int(source.step_bytes);
    UNROLL for (int at = 0; at < MOST_BYTES; at += 128)
      if (source.step_bytes && (at + 128 <= smaller(UP_BYTES, DOWN_BYTES) || at + across < bytes())) copy_async_once(target + at, from + at);
    commit_copies();
    step += LAYERS, target = both_targets - target;
  }

  // Of the warp's part of a row of tiles.
  __device__ u32 bytes() const { return source.step_bytes == Up::STEP_BYTES && source.steps == Up::STEPS ? UP_BYTES : DOWN_BYTES; }
};

struct Multiplier {
  Memory& memory;
  Stream stream;
  const u32 own_sums;
  int step;  // the warp's first of the next job
  u32 done = 0, series = 0;

  __device__ Multiplier(Memory& memory, int warp)
      : memory(memory), stream(memory, warp),
        own_sums(opaque((warp / 2 * ROWS + lane_id() % 4) * 136 + warp % 2 * 64 + lane_id() / 4)), step(warp / 2) {}

  // The feeders would take longer over the block's first inputs, and there is nothing else to do yet. Only one step of
  // weights is fetched meanwhile, since other loads and shuffles would wait behind more.
  __device__ void start(const Mixture& m, int warp) {
    const Job job = memory.schedule.jobs[0];
    if (job.matrix == DOWN) return stream.refill(), stream.refill();
    Feeder<Up> feeder(m, job, warp % TEAM);
    Row& row = memory.inputs[0][warp / TEAM];
    const int pair = memory.schedule.pair_at(m, job.group, warp / TEAM);
    if (pair >= 0) feeder.load(m, pair);
    stream.refill();
    if (pair >= 0) feeder.store(m, row, FIRST_TEAMS + warp / TEAM);
    hand_over(row, pair, warp % TEAM, memory.fed.filled[0]);
    memory.fed.await(0);
    stream.refill();
  }

  template <typename P> __device__ void run_job(u32 activations) {
    Sum sums[TILES][4] = {};
    if (P::STEPS >= LAYERS || step < P::STEPS) {
#pragma unroll 1
      do multiply_step<P::HALVES>(sums, memory.inputs[0][0].runs[0] + activations + step * 128, stream);
      while ((step += LAYERS) < P::STEPS);
    }
    step -= P::STEPS;
    Mbarrier& summed = memory.summed.claim(done);
    Sum* to = memory.partials[done++ % 2][0][0] + own_sums;
    // Under mul1 a whole sum would overflow. Its last eight bits are far below the rounding of the inputs.
    UNROLL for (int i = 0; i < 2 * TILES; i++)
      to[8 * i] = sums[i / 2][i % 2 * 2] + (MUL1 ? int(sums[i / 2][i % 2 * 2 + 1]) >> 8 : 0);
    __syncwarp();
    if (lane_id() == 0) summed.arrive();
  }

  template <typename P> __device__ void run() {
#pragma unroll 1
    for (Job job; job = memory.schedule.jobs[done], job.left && (job.matrix == DOWN) == P::IS_DOWN; series++) {
      memory.fed.await(series);
      const u32 activations = opaque(series % BUFFERS * sizeof memory.inputs[0] + activations_place<ROWS>(sizeof(Row)));
#pragma unroll 1
      for (const u32 end = done + job.left; done < end;) run_job<P>(activations);
      memory.fed.release(series);
    }
  }
};

// The enders.

template <typename P> __device__ void end_series(const Mixture& m, Memory& memory, Job job, u32 done, u32 series, int row) {
  memory.fed.await(series);
  const Row& own = memory.inputs[series % BUFFERS][row];
  const int pair = own.pair;
  const float scale = own.peak() * (ROTATION_NORM / PEAK) * (NORMED && !P::IS_DOWN ? own.inverse_rms(m.epsilon) : 1.f);
  // Each layer's sum was rounded down, by half of its unit on average.
  const float offset = MUL1 ? MUL1_OFFSET * own.total() + MUL1_SLOPE * 127.5f * smaller(LAYERS, P::STEPS) : 0.f;
  __syncwarp();
  memory.fed.release(series);
#pragma unroll 1
  for (int panel = job.panel; panel < job.panel + job.left; panel++, done++) {
    if (pair < 0) {
      memory.summed.await(done), __syncwarp(), memory.summed.release(done);
      continue;
    }
    const int column = 128 * panel + 4 * lane_id();
    const Finish finish(m.stack(job.group.expert, job.matrix), m.place(job.group.expert) * 128 * P::PANELS + column);
    memory.summed.await(done);
    Sum sums[4] = {};
    UNROLL for (int layer = 0; layer < LAYERS; layer++) {
      Sum four[4];
      load_words<4>((u32*)four, memory.partials[done % 2][layer][row] + 4 * lane_id());
      UNROLL for (int i = 0; i < 4; i++) sums[i] += four[i];
    }
    __syncwarp();
    memory.summed.release(done);
    float v[4];
    UNROLL for (int i = 0; i < 4; i++) v[i] = MUL1 ? fmaf(sums[i], 256 * MUL1_SLOPE, offset) : sums[i];
    finish.apply(v, scale);
    const uint2 four = to_pairs<IN_BF16>(v);
    if (!P::IS_DOWN) m.middles[(pair * P::JOBS + job.matrix * P::PANELS + panel) * 32 + lane_id()].post(__uint_as_float(four.x), __uint_as_float(four.y));
    else if (column < HIDDEN) *(uint2*)(m.outputs + pair * HIDDEN + column) = four;
  }
}

__device__ void end_all(const Mixture& m, Memory& memory, int row) {
  const Job* const jobs = memory.schedule.jobs;
#pragma unroll 1
  for (u32 done = 0, series = 0; jobs[done].left; done += jobs[done].left, series++)
    if (jobs[done].matrix == DOWN) end_series<Down>(m, memory, jobs[done], done, series, row);
    else end_series<Up>(m, memory, jobs[done], done, series, row);
}

// Grid (BLOCKS), all on the card at once.
extern "C" __global__ void __launch_bounds__(THREADS, 1) dealt(const __grid_constant__ Mixture m) {
  Memory& memory = shared_memory<Memory>();
  const int warp = __reduce_max_sync(ALL_LANES, threadIdx.x / 32);  // which the compiler then knows to be uniform
  admit_next_kernel();
  if (threadIdx.x == 0) memory.fed.init(TEAM * ROWS, MULTIPLIERS + ROWS), memory.summed.init(MULTIPLIERS, ROWS);
  memory.schedule.make(m);
  if (warp < MULTIPLIERS) {
    Multiplier multiplier(memory, warp);
    multiplier.start(m, warp);
    multiplier.run<Up>();
    multiplier.run<Down>();
  } else if (warp < MULTIPLIERS + TEAM) {
    feed_all(m, memory, warp - MULTIPLIERS);
  } else {
    end_all(m, memory, warp - MULTIPLIERS - TEAM);
  }
}
