// The twin of the package's runtime/hopper.cuh, after the PTX manual. Only the 128-byte swizzle is modelled.
// Whatever runs in the background ends as late as it may, so that a missing wait shows. Proxy fences are not checked.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <map>

#include "runtime/ptx.cuh"

inline void require(bool holds, const char* rule) {
  if (!holds) std::fprintf(stderr, "thread %u of block %u broke a rule: %s\n", threadIdx.x, blockIdx.x, rule), std::abort();
}

template <typename T> T& tile_memory() { return shared_memory<T>(); }
inline uint4* swizzled_piece(u32 address) { return reinterpret_cast<uint4*>(&block.shared[address ^ (address >> 7 & 7) << 4]); }

struct Flight { Copies copies; int bytes = 0, arrivals = 0; };
static std::map<const void*, Flight> flights;  // by the barrier that they end at

struct alignas(8) Mbarrier {
  int bytes : 31;
  u32 phase : 1;
  short count, pending;

  void init(int arrivals) { bytes = phase = 0, count = pending = arrivals, flights.erase(this); }
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int more) { update(1, more); }
  void arrive_after_copies() {
    Flight& flight = flights[this];
    for (commit_copies(); !thread->copies.empty(); thread->copies.pop_front())
      flight.copies.insert(flight.copies.end(), thread->copies.front().begin(), thread->copies.front().end());
    flight.arrivals++, progress++;
  }
  void wait(u32 parity) {
    while (phase == parity) {
      auto flight = flights.extract(this);
      if (!flight) { yield(); continue; }
      for (auto [to, value] : flight.mapped().copies) *to = value;
      update(flight.mapped().arrivals, -flight.mapped().bytes);
    }
  }
  void update(int arrivals, int more) {
    pending -= arrivals, bytes += more, progress++;
    require(pending >= 0, "a phase takes no more arrivals than its count");
    if (!pending && !bytes) pending = count, phase ^= 1;
  }
};

inline void send(uint4* to, uint4 value, Flight& flight) {
  flight.copies.push_back({to, value}), flight.bytes += 16, progress++;
  *to = uint4{~0u, ~0u, ~0u, ~0u};
}

inline void fence_async_proxy() {}
template <int COUNT> void grow_registers() { static_assert(COUNT % 8 == 0); }
template <int COUNT> void shrink_registers() { static_assert(COUNT % 8 == 0); }

// As cuda_emulator.py packs it. Strides are in bytes.
struct alignas(64) TensorMap { const u8* data; i64 sizes[5], strides[5]; int box[5], swizzled; };

inline void prefetch_map(const TensorMap&) {}

inline void copy_box(void* to, const TensorMap& map, Mbarrier& barrier, int c0, int c1 = 0, int c2 = 0, int c3 = 0, int c4 = 0) {
  const int corner[5] = {c0, c1, c2, c3, c4}, item = map.strides[0];
  require(shared_address(to) % 128 == 0 && i64(c0) * item % 16 == 0, "a box starts at 128 bytes there and 16 here");
  require(!map.swizzled || map.box[0] * item == 128, "a swizzled box is 128 bytes wide");
  Flight& flight = flights[&barrier];
  for (int i = 0; i < map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4]; i += 16 / item) {
    i64 offset = 0, room = 16;
    for (int axis = 0, rest = i; axis < 5; rest /= map.box[axis++]) {
      const i64 at = i64(corner[axis]) + rest % map.box[axis];
      offset += at * map.strides[axis];
      if (at < 0 || at >= map.sizes[axis]) room = 0;
      else if (axis == 0) room = min(room, (map.sizes[0] - at) * item);
    }
    uint4 value{};
    if (room) std::memcpy(&value, map.data + offset, room);
    const u32 address = shared_address(to) + i * item;
    send(map.swizzled ? swizzled_piece(address) : reinterpret_cast<uint4*>(&block.shared[address]), value, flight);
  }
}

inline void copy_bulk(void* to, const void* from, int bytes, Mbarrier& barrier) {
  require(bytes % 16 == 0, "a bulk copy moves a multiple of 16 bytes");
  for (int i = 0; i < bytes / 16; i++) send(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from)[i], flights[&barrier]);
}

inline void store_matrices(void* row, const u32 (&a)[4]) {
  uint4* const* rows = exchange(static_cast<uint4*>(row));
  for (int i = 0; i < 4; i++) (&rows[8 * i + threadIdx.x % 32 / 4]->x)[threadIdx.x % 4] = a[i];
}

enum Operand { FP16, BF16, E4M3 };

// A product's operand in shared memory: the rows of m or n from `first`, as they were when it began.
struct SharedMatrix {
  u64 descriptor;
  int first, count;
  bool transposed;
  std::vector<uint4> pieces;

  std::vector<uint4> read() const {
    const u32 start = (descriptor & 0x3fff) << 4, across = (descriptor >> 16 & 0x3fff) << 4, down = (descriptor >> 32 & 0x3fff) << 4;
    require(descriptor >> 46 == 1 << 16 && start % 1024 < 128, "a matrix has the 128-byte swizzle and starts in an atom's first row");
    std::vector<uint4> found(2 * count);
    for (int i = 0; i < 2 * count; i++) {
      const int mn = first + (transposed ? i / 16 * 8 : i / 2), k = i % 16;
      found[i] = *swizzled_piece(start + (transposed ? mn / 64 * across + mn % 64 * 2 + k / 8 * down + k % 8 * 128
                                                     : mn / 8 * down + mn % 8 * 128 + i % 2 * 16));
    }
    return found;
  }
};

struct OpenProduct { float* d; int n; Operand type; bool add; u32 registers[4]; SharedMatrix a, b; };
struct Products { std::vector<OpenProduct> open; std::deque<std::vector<OpenProduct>> groups; };
static Products products[1024];

inline u64 advanced(u64 descriptor, u32 bytes) { return descriptor + bytes / 16; }
inline void begin_products() {}
inline void commit_products() { products[threadIdx.x].groups.push_back(std::exchange(products[threadIdx.x].open, {})); }
template <typename T> void pin(T&) {}

inline void start_product(OpenProduct product) {
  require(product.type != E4M3 || !product.b.transposed, "only 16-bit matrices are transposed");
  if (threadIdx.x % 32 == 0) {  // it computes for its warp
    if (product.a.count) product.a.pieces = product.a.read();
    product.b.pieces = product.b.read();
  }
  products[threadIdx.x].open.push_back(std::move(product));
}

template <Operand TYPE, bool TRANSPOSED = false, int SUMS>
void warpgroup_mma(float (&d)[SUMS], u64 a, u64 b, bool add = true) {
  start_product({d, 2 * SUMS, TYPE, add, {}, {a, int(threadIdx.x / 32 % 4 * 16), 16, false}, {b, 0, 2 * SUMS, TRANSPOSED}});
}

template <Operand TYPE, bool TRANSPOSED = false, int SUMS>
void warpgroup_mma(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool add = true) {
  start_product({d, 2 * SUMS, TYPE, add, {a[0], a[1], a[2], a[3]}, {}, {b, 0, 2 * SUMS, TRANSPOSED}});
}

inline float element(const void* numbers, int i, Operand type) {
  if (type != E4M3) return type == BF16 ? to_float<true>(static_cast<const u16*>(numbers)[i]) : to_float(static_cast<const u16*>(numbers)[i]);
  const u32 code = static_cast<const u8*>(numbers)[i];
  return code % 128 == 127 ? NAN : to_float(code / 128 << 15 | code % 128 << 7) * 256;
}

inline void decode(const SharedMatrix& matrix, Operand type, float (&numbers)[32][256]) {
  require(!std::memcmp(matrix.read().data(), matrix.pieces.data(), 32 * matrix.count), "a matrix stays as it is until its product ends");
  const int depth = type == E4M3 ? 32 : 16;
  for (int mn = 0; mn < matrix.count; mn++)
    for (int k = 0; k < depth; k++)
      numbers[k][mn] = element(matrix.pieces.data(), matrix.transposed ? mn / 8 * 128 + k * 8 + mn % 8 : mn * depth + k, type);
}

// The index-th product of the oldest group, for the 32 lanes of a warp.
inline void finish_product(Products* lanes, int index) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  static float a[32][256], b[32][256];
  const OpenProduct* of[32];
  for (int lane = 0; lane < 32; lane++) of[lane] = &lanes[lane].groups.front()[index];
  const OpenProduct& p = *of[0];
  const int depth = p.type == E4M3 ? 32 : 16, each = depth / 8;
  decode(p.b, p.type, b);
  if (p.a.count) decode(p.a, p.type, a);
  else
    for (int m = 0; m < 16; m++)
      for (int k = 0; k < depth; k++) a[k][m] = element(&of[m % 8 * 4 + k / each % 4]->registers[m / 8 + k / each / 4 * 2], k % each, p.type);
  for (int m = 0; m < 16; m++)
    for (int n = 0; n < p.n; n += 8) {
      Eight sum{};
      for (int k = 0; k < depth; k++) sum += a[k][m] * *reinterpret_cast<const Eight*>(&b[k][n]);
      for (int i = 0; i < 8; i++) {
        float& d = of[m % 8 * 4 + i / 2]->d[n / 2 + m / 8 * 2 + i % 2];
        d = p.add ? d + sum[i] : sum[i];
      }
    }
}

template <int PENDING> void await_products() {
  __syncwarp();
  if (Products* lanes = &products[threadIdx.x]; threadIdx.x % 32 == 0)
    while (lanes->groups.size() > PENDING) {
      for (size_t i = 0; i < lanes->groups.front().size(); i++) finish_product(lanes, i);
      for (int lane = 0; lane < 32; lane++) lanes[lane].groups.pop_front();
    }
  __syncwarp();
}

// It ends as it begins, so a missing wait does not show.
template <int SUMS> void warpgroup_signed(u32 (&d)[SUMS], const u32 (&a)[4], u64 b, bool add) {
  const uint4* all = exchange(uint4{a[0], a[1], a[2], a[3]});
  const std::vector<uint4> pieces = SharedMatrix{b, 0, 2 * SUMS, false}.read();
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < SUMS; i++) {
    const u32* row = &pieces[2 * (i / 4 * 8 + 2 * t + i % 2)].x;
    if (!add) d[i] = 0;
    for (int k = 0; k < 8; k++) d[i] += signed_dot((&all[g * 4 + k % 4].x)[i / 2 % 2 + k / 4 * 2], row[k]);
  }
}

inline bool elected() { return threadIdx.x % 32 == 0; }
