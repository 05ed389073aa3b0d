// A whole mixture for few rows, in one launch: the norm, the router, each expert's products, their sum and the residual.
//
// Grid (SHARERS, CHOICES, rows), all on the card at once. Rows know nothing of each other. The blocks of a row exchange
// numbers three times, where other launches would have ended: the router's logits, each expert's middle, and its
// outputs. In a block, workers multiply (strips.cuh), and clerks do what lies between the products.
// Constants: those of the headers; TOP_K; LISTS_SHARED, whether a shared expert is the last choice; CLERKS;
// SHARED_BYTES.
#include "rowwise/activation.cuh"
#include "trellis/experts/router.cuh"
#include "trellis/experts/whole/strips.cuh"

constexpr int WORKER_THREADS = 32 * WORKERS, TEAM = CLERKS / 2, THREADS = WORKER_THREADS + 32 * CLERKS;
constexpr int ROW_BLOCKS = CHOICES * SHARERS, OWN_LETTERS = over(LETTERS, ROW_BLOCKS);

// One team of clerks exchanges the early panels of the middle while the workers make the late ones, and the other
// exchanges those while the workers begin the down product. So the workers seldom wait.
constexpr int EARLY_STRIPS = Up::OWN * 2 / 3, EARLY_ROUNDS = larger(over(EARLY_STRIPS * Up::RUNS, WORKERS), 1);
constexpr int EARLY_PANELS = smaller(EARLY_STRIPS * SHARERS / (8 * FIRSTS), INNER_RUNS);
constexpr int LATE_ROUND = smaller(EARLY_PANELS * Down::OWN / WORKERS, Down::ROUNDS - 1);

enum Named { WORKERS_ONLY = 1, CLERKS_ONLY, MULTIPLIED, ACTIVATED = MULTIPLIED + 2 };  // the last two for each team
constexpr int WITH_TEAM = WORKER_THREADS + 32 * TEAM;

struct Mixture {
  Router router;
  Stack stacks[1 + LISTS_SHARED][FIRSTS + 1];  // the routed experts', then the shared one's
  const u16* x;     // [rows, hidden]
  const u16* norm;  // [hidden]: the weight of an RMSNorm before the experts, or null
  double epsilon, norm_offset;
  i64 inner;
  const u16* shared;    // [rows, hidden]: the outputs of a shared expert that is not listed, or null
  const u16* residual;  // [rows, hidden], or null
  u16* y;
  Mail* mail;  // [rows]
};

struct Memory {
  Strips strips;
  float4 outputs[CHOICES][32];
  float logits[2 * OWN_LETTERS][WORKERS], squares[WORKERS];
  Scores scores;
  Choice choices[33];  // the shared expert's weight follows those of the others
  int own;             // the block's expert
};
static_assert(OWN_LETTERS * COPIES <= 32, "one warp posts them");
static_assert(sizeof(Memory) == SHARED_BYTES, "launch.py must agree");

// The blocks of a row, counted so that each choice has some of the first.
__device__ inline int row_rank() { return blockIdx.x * CHOICES + blockIdx.y; }

// A choice's place in the stacks.
struct Expert {
  const Stack* stacks;
  int number;

  __device__ Expert(const Mixture& m, int choice, int id)
      : stacks(m.stacks[LISTS_SHARED && choice == TOP_K]), number(LISTS_SHARED && choice == TOP_K ? 0 : id) {}
  // Where a lane's four factors of a run lie.
  __device__ int at(int runs, int run) const { return (number * runs + run) * 128 + 4 * lane_id(); }
};

__device__ inline float total(const float (&parts)[WORKERS]) {
  float v[4];
  UNROLL for (int i = 0; i < WORKERS; i++) v[i % 4] = i < 4 ? parts[i] : v[i % 4] + parts[i];
  return (v[0] + v[1]) + (v[2] + v[3]);
}

__device__ inline float inverse_rms(const Mixture& m, const Memory& memory, float epsilon) {
  return rsqrtf(__fdividef(total(memory.squares), float(int(m.router.hidden))) + epsilon);
}

// The workers.

constexpr int X_ROUNDS = over(HIDDEN_RUNS, WORKERS);

// Leaves each warp's part of the block's logits and of the row's squares in shared memory. `normed` gets the thread's
// inputs times the weight of their norm; the division by the RMS can wait.
__device__ void read_row(const Mixture& m, Memory& memory, float (&normed)[X_ROUNDS][4], int warp) {
  const Router& r = m.router;
  const int hidden = r.hidden, first = 2 * OWN_LETTERS * row_rank();
  auto place = [&](int round) { return (round * WORKER_THREADS + int(threadIdx.x)) * 4; };
  Weights weights[X_ROUNDS][2 * OWN_LETTERS] = {};
  uint2 router_norm[X_ROUNDS] = {}, norm[X_ROUNDS] = {}, x[X_ROUNDS] = {};
  UNROLL for (int i = 0; i < X_ROUNDS; i++) {
    if (place(i) >= hidden) continue;
    UNROLL for (int j = 0; j < 2 * OWN_LETTERS; j++)
      if (first + j < LOGITS) weights[i][j] = r.row(first + j)[place(i) / 4];
    if (r.norm) router_norm[i] = *(const uint2*)(r.norm + place(i));
    if (m.norm) norm[i] = *(const uint2*)(m.norm + place(i));
  }
  const float router_offset = r.norm ? float(r.norm_offset) : 1.f, offset = m.norm ? float(m.norm_offset) : 1.f;
  await_previous_kernel();
  UNROLL for (int i = 0; i < X_ROUNDS; i++)
    if (place(i) < hidden) x[i] = __ldcg((const uint2*)(m.x + blockIdx.z * hidden + place(i)));
  float logits[2 * OWN_LETTERS] = {}, squares = 0;
  UNROLL for (int i = 0; i < 4 * X_ROUNDS; i++) {
    const float value = to_float<BF16>(x[i / 4], i % 4);
    const float scaled = value * (to_float<BF16>(router_norm[i / 4], i % 4) + router_offset);
    UNROLL for (int j = 0; j < 2 * OWN_LETTERS; j++) logits[j] += scaled * weights[i / 4][j][i % 4];
    normed[i / 4][i % 4] = value * (to_float<BF16>(norm[i / 4], i % 4) + offset), squares += value * value;
  }
  UNROLL for (int j = 0; j < 2 * OWN_LETTERS; j++) logits[j] = warp_sum(logits[j]);
  memory.squares[warp] = warp_sum(squares);
  UNROLL for (int j = 0; j < 2 * OWN_LETTERS; j++) memory.logits[j][warp] = logits[j];
}

// Starts the weights on their way, and rotates the inputs for the matrices that the block has strips of.
__device__ void prepare(const Expert& expert, const float (&normed)[X_ROUNDS][4], Worker& worker) {
  constexpr int USED = Up::ONE_MATRIX ? 1 : FIRSTS;
  auto matrix = [&](int j) { return Up::ONE_MATRIX ? Up::matrix(0) : j; };
  auto run = [&](int i) { return i * WORKERS + int(worker.warp); };
  uint2 suh[X_ROUNDS][USED];
  UNROLL for (int n = 0; n < X_ROUNDS * USED; n++)
    if (HIDDEN_RUNS % WORKERS == 0 || run(n / USED) < HIDDEN_RUNS)
      suh[n / USED][n % USED] = *(const uint2*)(expert.stacks[matrix(n % USED)].suh + expert.at(HIDDEN_RUNS, run(n / USED)));
  worker.aim(expert.stacks[0].trellis + expert.number * Up::MATRIX_BYTES, expert.stacks[FIRSTS].trellis + expert.number * Down::MATRIX_BYTES);
  sync_named(WORKERS_ONLY, WORKER_THREADS);  // so that none of these loads waits behind another warp's weights
  UNROLL for (int round = 0; round < STAGES; round++) worker.fetch(round);
  UNROLL for (int n = 0; n < X_ROUNDS * USED; n++) {
    if (HIDDEN_RUNS % WORKERS && run(n / USED) >= HIDDEN_RUNS) break;
    float v[4];
    UNROLL for (int i = 0; i < 4; i++) v[i] = normed[n / USED][i] * to_float(suh[n / USED][n % USED], i);
    worker.strips.up_inputs(matrix(n % USED), run(n / USED)).store(v);
  }
  if (HIDDEN_RUNS % WORKERS) sync_named(WORKERS_ONLY, WORKER_THREADS);
  else __syncwarp();  // a warp reads only the runs that it has rotated
}

__device__ void work(const Mixture& m, Memory& memory, Mail& mail, int warp) {
  Strips& strips = memory.strips;
  Worker worker(strips, warp);
  float normed[X_ROUNDS][4];
  read_row(m, memory, normed, warp);
  __syncthreads();
  __syncthreads();  // the first clerk has chosen
  prepare(Expert(m, blockIdx.y, memory.own), normed, worker);
  auto nothing = [](u32) {};
  worker.multiply<Up>(strips.up_sums, nothing, [](u32 round) {
    if (round == EARLY_ROUNDS - 1) arrive_named(MULTIPLIED, WITH_TEAM);
  });
  arrive_named(MULTIPLIED + 1, WITH_TEAM);
  sync_named(ACTIVATED, WITH_TEAM);
  worker.multiply<Down>(strips.down_sums, [](u32 round) {
    if (round == LATE_ROUND) sync_named(ACTIVATED + 1, WITH_TEAM);
  }, nothing);
  sync_named(WORKERS_ONLY, WORKER_THREADS);
  Strips::post<Down>(strips.down_sums, mail.outputs[blockIdx.y], 0, Down::OWN, threadIdx.x, WORKER_THREADS);
}

// The clerks.

// One warp posts the block's logits, gathers the row's, and finds the block's expert.
__device__ void find_expert(const Mixture& m, Memory& memory, Mail& mail, int listed) {
  constexpr int AT_ONCE = over(LETTERS, 32);
  const Router& r = m.router;
  const int lane = lane_id(), first = OWN_LETTERS * row_rank(), own = lane / COPIES;
  if (own < OWN_LETTERS && first + own < LETTERS)
    mail.logits[lane % COPIES][first + own].post(total(memory.logits[2 * own]), total(memory.logits[2 * own + 1]));
  __syncwarp();
  const float scale = r.norm ? inverse_rms(m, memory, r.epsilon) : 1.f;
  float logits[2 * AT_ONCE];
  receive<AT_ONCE>(logits, [&](int i) { return &mail.logits[blockIdx.x % COPIES][min(32 * i + lane, LETTERS - 1)]; });
  UNROLL for (int i = 0; i < 2 * AT_ONCE; i++)
    if (const int expert = (i / 2 * 32 + lane) * 2 + i % 2; expert < 2 * LETTERS)
      memory.scores.scores[expert] = score(r, expert, logits[i] * scale);
  __syncwarp();
  if (blockIdx.y < TOP_K) memory.own = HASHED ? __shfl_sync(ALL_LANES, listed, blockIdx.y) : Candidates(r, memory.scores).at(blockIdx.y);
}

// What a warp needs to turn a panel of gate's and up's sums into a run of down's inputs.
struct Middle {
  Finish finishes[FIRSTS];
  uint2 suh;

  Middle() = default;
  __device__ Middle(const Expert& expert, int run) : suh(*(const uint2*)(expert.stacks[FIRSTS].suh + expert.at(INNER_RUNS, run))) {
    UNROLL for (int j = 0; j < FIRSTS; j++) finishes[j] = Finish(expert.stacks[j], expert.at(INNER_RUNS, run));
  }
};

__device__ void activate(const Mixture& m, Memory& memory, Mail& mail, int clerk) {
  const Expert expert(m, blockIdx.y, memory.own);
  const int team = clerk / TEAM, end = team ? INNER_RUNS : EARLY_PANELS, first = team * EARLY_PANELS + clerk % TEAM;
  const float scale = m.norm ? inverse_rms(m, memory, m.epsilon) : 1.f;
  Panel* const panels = mail.middles[blockIdx.y];
  Middle next(expert, min(first, INNER_RUNS - 1));
  sync_named(MULTIPLIED + team, WITH_TEAM);
  Strips::post<Up>(memory.strips.up_sums, panels, team * EARLY_STRIPS, team ? Up::OWN : EARLY_STRIPS, threadIdx.x % (32 * TEAM), 32 * TEAM);
#pragma unroll 1
  for (int run = first; run < end; run += TEAM) {
    const Middle middle = next;
    if (larger(EARLY_PANELS, INNER_RUNS - EARLY_PANELS) > TEAM && run + TEAM < end) next = Middle(expert, run + TEAM);
    float sums[4 * FIRSTS], halves[FIRSTS][4], v[4];
    receive<2 * FIRSTS>(sums, [&](int i) { return &panels[FIRSTS * run + i / 2].halves[i % 2][lane_id()]; });
    UNROLL for (int i = 0; i < 4 * FIRSTS; i++) halves[i / 4][i % 4] = sums[i];
    UNROLL for (int j = 0; j < FIRSTS; j++) middle.finishes[j].apply(halves[j], scale);
    UNROLL for (int i = 0; i < 4; i++) {
      const float value = activated(halves[0][i], [&] { return halves[FIRSTS - 1][i]; }) * to_float(middle.suh, i);
      v[i] = 128 * run + 4 * lane_id() < int(m.inner) ? value : 0.f;
    }
    memory.strips.down_inputs(run).store(v);
  }
  arrive_named(ACTIVATED + team, WITH_TEAM);
}

// One warp of a choice's last block.
__device__ void wipe_middles(Mail& mail) {
  constexpr int AT_ONCE = over(SHARERS, 32);
  float nothing[2 * AT_ONCE];
  auto receipt = [&](int i) { return &mail.receipts[blockIdx.y][min(32 * i + lane_id(), SHARERS - 1)]; };
  receive<AT_ONCE>(nothing, receipt);
  UNROLL for (int i = 0; i < AT_ONCE; i++) receipt(i)->wipe();
#pragma unroll 1
  for (Panel& panel : mail.middles[blockIdx.y]) panel.wipe();
}

// The clerks finish a panel of each choice's outputs, and the first adds them up in order.
__device__ void collect(const Mixture& m, Memory& memory, Mail& mail, int panel, int clerk) {
  constexpr int EACH_CLERK = over(CHOICES, CLERKS);
  const int lane = lane_id(), hidden = m.router.hidden, column = 128 * panel + 4 * lane, at = blockIdx.z * hidden + column;
  const bool writes = clerk == 0 && column < hidden;
  const uint2 residual = writes && m.residual ? __ldcg((const uint2*)(m.residual + at)) : uint2{0, 0};
  const uint2 shared = writes && m.shared ? __ldcg((const uint2*)(m.shared + at)) : uint2{0, 0};
  sync_named(CLERKS_ONLY, 32 * CLERKS);
  if (const int first = clerk * EACH_CLERK; first < CHOICES) {
    auto choice = [&](int i) { return min(first + i, CHOICES - 1); };
    Finish finishes[EACH_CLERK];
    UNROLL for (int i = 0; i < EACH_CLERK; i++) {
      const Expert expert(m, choice(i), memory.choices[choice(i)].id);
      finishes[i] = Finish(expert.stacks[FIRSTS], expert.at(HIDDEN_RUNS, panel));
    }
    float sums[4 * EACH_CLERK];
    receive<2 * EACH_CLERK>(sums, [&](int i) { return &mail.outputs[choice(i / 2)][panel].halves[i % 2][lane]; });
    UNROLL for (int i = 0; i < EACH_CLERK; i++) {
      const float weight = memory.choices[choice(i)].weight;
      float v[4] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      mail.outputs[choice(i)][panel].wipe();
      finishes[i].apply(v);
      memory.outputs[choice(i)][lane] = {weight * v[0], weight * v[1], weight * v[2], weight * v[3]};
    }
  }
  sync_named(CLERKS_ONLY, 32 * CLERKS);
  if (writes) {
    const float gate = memory.choices[TOP_K].weight;
    float v[4] = {};
    UNROLL for (int choice = 0; choice < CHOICES; choice++) add(v, memory.outputs[choice][lane]);
    UNROLL for (int i = 0; i < 4; i++) v[i] += gate * to_float<BF16>(shared, i) + to_float<BF16>(residual, i);
    *(uint2*)(m.y + at) = to_pairs<BF16>(v);
  }
  // Each block has had a hand in these outputs, so it has read the logits.
  if (panel == 0 && clerk == 1)
    UNROLL for (int at = 0; at < COPIES * LETTERS; at += 32)
      if (at + lane < COPIES * LETTERS) mail.logits[(at + lane) / LETTERS][(at + lane) % LETTERS].wipe();
  __syncwarp();
}

__device__ void serve(const Mixture& m, Memory& memory, Mail& mail, int clerk) {
  const Router& r = m.router;
  const int lane = lane_id(), thread = 32 * clerk + lane;
  const Stack* stacks = Expert(m, blockIdx.y, 0).stacks;
#pragma unroll 1
  for (int at = thread; at < ROUNDS * WORKERS; at += 32 * CLERKS) memory.strips.write_order(at, stacks[FIRSTS - 1].trellis - stacks[0].trellis);
#pragma unroll 1
  for (int at = thread; RULE != 0 && at < r.count; at += 32 * CLERKS) memory.scores.numbers[at] = r.numbers[at];
  // Whichever experts are chosen, the factors of their inputs are then in the L2.
  const int pieces = int(r.count) * HIDDEN_RUNS * 4 * FIRSTS, rank = blockIdx.z * ROW_BLOCKS + row_rank();
#pragma unroll 1
  for (int at = rank * 32 * CLERKS + thread; at < pieces; at += gridDim.z * ROW_BLOCKS * 32 * CLERKS)
    prefetch(m.stacks[0][at % FIRSTS].suh + at / FIRSTS * 32);
  await_previous_kernel();
  const int listed = HASHED && lane < TOP_K ? r.table[i64(__ldcg(r.tokens + blockIdx.z)) * TOP_K + lane] : 0;
  __syncthreads();
  if (clerk == 0) find_expert(m, memory, mail, listed);
  __syncthreads();
  const bool collects = row_rank() < HIDDEN_RUNS;
  if (collects && clerk == CLERKS - 1) {
    const Choice own = choose(r, memory.scores, listed);
    if (lane < TOP_K) memory.choices[lane] = own;
    memory.choices[TOP_K] = {0, r.gate ? sigmoid(memory.scores.scores[r.count]) : 1.f};
  }
  activate(m, memory, mail, clerk);
  sync_named(CLERKS_ONLY, 32 * CLERKS);
  if (thread == 0) mail.receipts[blockIdx.y][blockIdx.x].post(0, 0);
  __syncwarp();
  if (blockIdx.x == SHARERS - 1 && clerk == 0) wipe_middles(mail);
#pragma unroll 1
  for (int panel = row_rank(); panel < HIDDEN_RUNS; panel += ROW_BLOCKS) collect(m, memory, mail, panel, clerk);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) whole(const __grid_constant__ Mixture m) {
  Memory& memory = shared_memory<Memory>();
  const int warp = __reduce_max_sync(ALL_LANES, threadIdx.x / 32);  // which the compiler then knows to be uniform
  admit_next_kernel();
  if (warp < WORKERS) work(m, memory, m.mail[blockIdx.z], warp);
  else serve(m, memory, m.mail[blockIdx.z], warp - WORKERS);
}
