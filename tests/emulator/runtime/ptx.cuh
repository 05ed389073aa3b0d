// The twin of the package's runtime/ptx.cuh, and of the CUDA built-ins that the kernels use, in plain C++.
#pragma once
#include "../machine.h"

using u64 = unsigned long long;
using pair = u32;
using half = _Float16;

template <typename T> T& shared_memory() { return *reinterpret_cast<T*>(block.shared.get()); }

template <typename To, typename From> To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float __uint_as_float(u32 v) { return bits_as<float>(v); }
inline u32 __float_as_uint(float v) { return bits_as<u32>(v); }
inline int __float2int_rn(float v) { return v == v ? int(std::nearbyint(v)) : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float v) { return std::exp(v); }
inline float rsqrtf(float v) { return 1 / std::sqrt(v); }
inline int __popc(u32 v) { return __builtin_popcount(v); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((unsigned long long)high << 32 | low) >> shift % 32; }
template <typename T> T __ldg(const T* from) { return *from; }
template <typename T> T __ldcg(const T* from) { return *from; }
using std::max, std::min;

inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= (((unsigned long long)b << 32 | a) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline u32 __dp4a(u32 a, u32 b, u32 sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}

inline u32 __dp2a_lo(u32 a, u32 b, u32 sum) { return sum + (a & 0xffff) * (b & 255) + (a >> 16) * (b >> 8 & 255); }

inline void __syncthreads() { block.barrier.sync(); }
inline void __syncwarp() { thread->warp->barrier.sync(); }

template <typename T> T __shfl_xor_sync(u32, T v, int m) { return exchange(v)[threadIdx.x % 32 ^ m]; }
template <typename T> T __shfl_sync(u32, T v, int lane) { return exchange(v)[lane % 32]; }
template <typename T> T __reduce_min_sync(u32, T v) { const T* all = exchange(v); return *std::min_element(all, all + 32); }
inline u32 __reduce_or_sync(u32, u32 v) {
  const u32* all = exchange(v);
  for (int lane = 0; lane < 32; lane++) v |= all[lane];
  return v;
}
template <typename T> T __reduce_max_sync(u32, T v) { const T* all = exchange(v); return *std::max_element(all, all + 32); }
template <typename T> T __reduce_add_sync(u32, T v) { const T* all = exchange(v); return std::accumulate(all, all + 32, T()); }

template <bool BFLOAT = false> float to_float(pair a, bool high = false) {
  const u16 bits = high ? a >> 16 : a;
  return BFLOAT ? __uint_as_float(u32(bits) << 16) : float(bits_as<half>(bits));
}

template <bool BFLOAT = false> pair to_pair(float low, float high) {
  auto rounded = [](float v) -> u32 {
    const u32 bits = __float_as_uint(v);
    return !BFLOAT ? bits_as<u16>(half(v)) : v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

#define BOTH_HALVES(expression) \
  auto one = [&](bool h) { return expression; }; \
  return to_pair(one(false), one(true))
inline pair add_pair(pair a, pair b) { BOTH_HALVES(to_float(a, h) + to_float(b, h)); }
inline pair sub_pair(pair a, pair b) { BOTH_HALVES(to_float(a, h) - to_float(b, h)); }
inline pair mul_pair(pair a, pair b) { BOTH_HALVES(to_float(a, h) * to_float(b, h)); }
inline pair min_pair(pair a, pair b) { BOTH_HALVES(to_float(a, h) < to_float(b, h) ? to_float(a, h) : to_float(b, h)); }
inline pair fma_pair(pair a, pair b, pair c) { BOTH_HALVES(to_float(a, h) * to_float(b, h) + to_float(c, h)); }
inline pair twice(pair a, bool high) { return (high ? a >> 16 : a & 0xffff) * 0x10001; }
inline u32 mask_and_flip(u32 a, u32 mask, u32 flip) { return (a & mask) ^ flip; }

// `dot` multiplies one register of A by one of B.
template <typename Sum, typename Dot> void multiply(Sum (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, Dot dot) {
  struct Operands { u32 a[4], b[2]; };
  const Operands* all = exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) c[i] += dot(all[g * 4 + k % 4].a[i / 2 + k / 4 * 2], all[(2 * t + i % 2) * 4 + k % 4].b[k / 4]);
}

template <bool BFLOAT = false> void mma(float (&c)[4], const pair (&a)[4], pair b0, pair b1) {
  multiply(c, a, b0, b1, [](pair x, pair y) {
    return to_float<BFLOAT>(x) * to_float<BFLOAT>(y) + to_float<BFLOAT>(x, true) * to_float<BFLOAT>(y, true);
  });
}

inline void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  multiply(c, a, b0, b1, [](u32 x, u32 y) {
    int sum = 0;
    for (int i = 0; i < 32; i += 8) sum += int(x >> i & 255) * (signed char)(y >> i);
    return sum;
  });
}

inline int signed_dot(u32 x, u32 y) {
  int sum = 0;
  for (int i = 0; i < 32; i += 8) sum += (signed char)(x >> i) * (signed char)(y >> i);
  return sum;
}

inline void mma_signed(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) { multiply(c, a, b0, b1, signed_dot); }

inline void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  u32 rounded[4];
  for (int i = 0; i < 4; i++) {
    const u32 bits = __float_as_uint(a[i]);
    rounded[i] = a[i] != a[i] ? bits : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu, c[i] = 0;
  }
  multiply(c, rounded, __float_as_uint(b0), __float_as_uint(b1), [](u32 x, u32 y) { return __uint_as_float(x) * __uint_as_float(y); });
}

inline void load_matrices(u32 (&a)[4], const void* row) {
  const uint4* rows = exchange(*static_cast<const uint4*>(row));
  for (int i = 0; i < 4; i++) a[i] = (&rows[8 * i + threadIdx.x % 32 / 4].x)[threadIdx.x % 4];
}

inline void load_transposed(pair (&a)[4], const void* row) {
  struct alignas(16) Row { u16 entries[8]; };
  const Row* rows = exchange(*static_cast<const Row*>(row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) a[i] = rows[8 * i + 2 * t].entries[g] | u32(rows[8 * i + 2 * t + 1].entries[g]) << 16;
}

// A copy spoils its target at once and lands as late as it may, so a missing wait or barrier shows.
inline void copy_async(void* to, const void* from) {
  thread->open_copies.push_back({static_cast<uint4*>(to), *static_cast<const uint4*>(from)});
  *static_cast<uint4*>(to) = uint4{~0u, ~0u, ~0u, ~0u};
}
inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - block.shared.get(); }
inline void copy_async_once(u32 to, const void* from) { copy_async(&block.shared[to], from); }
inline void commit_copies() { thread->copies.push_back(std::exchange(thread->open_copies, {})); }
template <int PENDING> void await_copies() {
  for (; thread->copies.size() > PENDING; thread->copies.pop_front(), thread->landed_groups++)
    for (auto [to, value] : thread->copies.front()) *to = value;
  SmallCopies& words = thread->small_copies;
  for (; !words.empty() && std::get<0>(words[0]) < thread->landed_groups; words.erase(words.begin()))
    *std::get<1>(words[0]) = std::get<2>(words[0]);
}

inline void arrive_named(int name, int threads) { block.named[name].size = threads, block.named[name].arrive(); }
inline void sync_named(int name, int threads) { block.named[name].size = threads, block.named[name].sync(); }
inline void admit_next_kernel() {}
inline void await_previous_kernel() {}
extern "C" { bool together; }  // the launch has all its blocks on the card at once
inline uint4 load_coherent(const uint4* from) {
  if (++block.looks == 1 << 30) halt(STUCK);
  if (together && block.looks % 64 == 0) block.looking = true, yield();
  return *from;
}
inline void store_coherent(uint4* to, uint4 v) { *to = v, posts++, progress++; }
inline uint4 load_whole(const uint4* from) { return *from; }
inline void store_whole(uint4* to, uint4 v) { *to = v, posts++, progress++; }
inline void let_others_run() {
  while (thread->posts_seen == posts) block.looking = true, yield();  // or a warp that votes on its looks would never rest
  thread->posts_seen = posts;
}
inline void trap() { halt(TRAPPED); }
inline void prefetch(const void*) {}

inline float e4m3_value(u32 code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float size = code % 128 == 127 ? NAN : exponent ? std::ldexp(8 + mantissa, exponent - 10) : mantissa / 512.f;
  return code & 128 ? -size : size;
}
inline u32 nearest_e4m3(float v) {
  if (v != v) return 127;
  const float size = min(std::fabs(v), 448.f);
  const int exponent = max(std::ilogb(size), -6);
  return ((exponent + 6) * 8 + __float2int_rn(std::ldexp(size, 3 - exponent))) | std::signbit(v) << 7;
}
inline u32 native_to_e4m3(float low, float high) { return nearest_e4m3(low) | nearest_e4m3(high) << 8; }
inline pair native_from_e4m3(u32 codes) { return to_pair(e4m3_value(codes & 255), e4m3_value(codes >> 8 & 255)); }
inline float __fmul_rn(float a, float b) { return a * b; }
template <typename T> T atomicAdd(T* to, T v) { return std::exchange(*to, *to + v); }
#define __sinf sinf
#define __cosf cosf
inline bool __any_sync(u32 lanes, bool v) { return __reduce_max_sync(lanes, int(v)); }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float quick_log2(float x) { return std::log2(x); }
inline float quick_reciprocal(float x) { return 1 / x; }
inline u32 widen_signed_bytes(u32 bytes, bool high) { return u16((signed char)(bytes >> 16 * high)) | u32((signed char)(bytes >> (16 * high + 8))) << 16; }
inline pair mul_bfloat_pair(pair a, pair b) { return to_pair<true>(to_float<true>(a) * to_float<true>(b), to_float<true>(a, true) * to_float<true>(b, true)); }
inline u32 __ballot_sync(u32 lanes, bool v) { return __reduce_add_sync(lanes, u32(v) << threadIdx.x % 32); }
inline int __ffs(u32 v) { return __builtin_ffs(v); }
inline u32 atomicOr(u32* to, u32 v) { return std::exchange(*to, *to | v); }
template <typename T> T __ldca(const T* from) { return *from; }

template <int BYTES> void copy_or_clear(void* to, const void* from, bool wanted) {
  if ((i64(to) | i64(from)) % BYTES) __builtin_trap();
  for (int i = 0; i < BYTES / 4; i++) {
    const u32 word = wanted ? static_cast<const u32*>(from)[i] : 0;
    thread->small_copies.push_back({thread->landed_groups + thread->copies.size(), static_cast<u32*>(to) + i, word});
    static_cast<u32*>(to)[i] = ~0u;
  }
}

inline pair transposed(pair a) {
  const pair* all = exchange(a);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return __byte_perm(all[8 * t + g / 2], all[8 * t + 4 + g / 2], g % 2 ? 0x7632 : 0x5410);
}

inline void copy_async_once(void* to, const void* from) { copy_async(to, from); }
