// Runs a CUDA grid on one CPU thread: a block at a time, in order, each of its threads a coroutine that yields at barriers.
// A block that looks in vain for what others send, and calls let_others_run, is set aside until more has been sent.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <list>
#include <memory>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
struct dim3 { u32 x, y, z; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

static void yield();
static i64 progress, posts;

struct Barrier {
  int size = 0, arrived = 0, phase = 0;
  int arrive() {
    const int mine = phase;
    progress++;
    if (++arrived == size) arrived = 0, phase++;
    return mine;
  }
  void wait(int mine) { while (phase == mine) yield(); }
  void sync() { wait(arrive()); }
};

enum Status { DONE, STUCK, WRONG_SIZE, TRAPPED, LOOKING };  // WRONG_SIZE: the arguments do not match the kernel's struct
struct Block { dim3 index; Barrier barrier; std::unique_ptr<u8[]> shared; Barrier named[16]; Status status; int looks; bool looking; };
struct Warp { Barrier barrier{32}; alignas(16) u8 slots[2][32 * 32]; };
using Copies = std::vector<std::pair<uint4*, uint4>>;
using SmallCopies = std::vector<std::tuple<size_t, u32*, u32>>;  // words, each with the number of its group

struct Thread {
  dim3 index;
  Warp* warp;
  ucontext_t context;
  bool done = false;
  i64 posts_seen = -1;
  int exchanges = 0;
  Copies open_copies;
  std::deque<Copies> copies;
  SmallCopies small_copies;
  size_t landed_groups = 0;
};

static Thread* thread;
static Block block;
static dim3 gridDim;
static ucontext_t scheduler;
#define threadIdx (thread->index)
#define blockIdx (block.index)

static void yield() { swapcontext(&thread->context, &scheduler); }
static void halt(Status status) { block.status = status, yield(); }

// Every lane's `value`.
template <typename T> const T* exchange(T value) {
  T* all = reinterpret_cast<T*>(thread->warp->slots[thread->exchanges++ % 2]);
  all[threadIdx.x % 32] = value;
  thread->warp->barrier.sync();
  return all;
}

static void (*entry)();
extern "C" { bool backwards; }  // a test sets it to start the blocks in the order that no card has used

// A block that has started. While it runs, its state is in `block`.
struct Resident {
  static constexpr int STACK = 32 << 10;
  static inline std::vector<std::unique_ptr<u8[]>> spare_stacks;
  std::unique_ptr<u8[]> stacks;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Block state;

  Resident(dim3 index, int size, int shared_bytes)
      : threads(size), warps(size / 32), state{index, {size}, std::unique_ptr<u8[]>(new u8[shared_bytes])} {
    if (spare_stacks.empty()) spare_stacks.emplace_back(new u8[1024 * STACK]);
    stacks = std::move(spare_stacks.back()), spare_stacks.pop_back();
    std::memset(state.shared.get(), 0xff, shared_bytes);
    for (int i = 0; i < size; i++) {
      Thread& t = threads[i];
      t.index = {u32(i), 0, 0}, t.warp = &warps[i / 32];
      getcontext(&t.context);
      t.context.uc_stack.ss_sp = &stacks[i * STACK], t.context.uc_stack.ss_size = STACK, t.context.uc_link = &scheduler;
      makecontext(&t.context, [] { entry(), thread->done = true, progress++; }, 0);
    }
  }
  ~Resident() { spare_stacks.push_back(std::move(stacks)); }

  Status resume() {
    std::swap(block, state);
    const Status status = advance();
    std::swap(block, state);
    return status;
  }

  // Each warp runs as far as it can before the next one starts, which brings out a missing barrier between them.
  Status advance() {
    for (i64 before = -1; before != progress;) {
      before = progress, block.looking = false;
      for (size_t warp = 0; warp < warps.size(); warp++)
        for (i64 seen = -1; seen != progress;) {
          seen = progress;
          for (thread = &threads[warp * 32]; thread != &threads[warp * 32] + 32; thread++) {
            if (!thread->done) swapcontext(&scheduler, &thread->context);
            if (block.status) return block.status;
          }
        }
    }
    return std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.done; }) ? DONE : block.looking ? LOOKING : STUCK;
  }
};

template <typename Arguments> int run(void (*kernel)(Arguments), const void* fields, const int* shape) {
  const auto [x, y, z, size, shared_bytes, field_bytes] = *reinterpret_cast<const int(*)[6]>(shape);
  if (field_bytes != sizeof(Arguments)) return WRONG_SIZE;
  static Arguments arguments;
  static void (*function)(Arguments);
  std::memcpy(&arguments, fields, sizeof arguments), function = kernel, entry = [] { function(arguments); };
  gridDim = {u32(x), u32(y), u32(z)};
  std::list<Resident> residents;
  for (u32 n = 0; n < x * y * z; n++) {
    const u32 i = backwards ? x * y * z - 1 - n : n;
    residents.emplace_front(dim3{i % x, i / x % y, i / x / y}, size, shared_bytes);
    for (i64 before = -1; before != posts;) {
      before = posts;
      for (auto each = residents.begin(); each != residents.end();) {
        const Status status = each->resume();
        if (status != DONE && status != LOOKING) return status;
        each = status == DONE ? residents.erase(each) : std::next(each);
      }
    }
  }
  return residents.empty() ? DONE : STUCK;
}
