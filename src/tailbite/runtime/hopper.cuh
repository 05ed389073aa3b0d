// The inline PTX that needs sm_90a, each piece under a name. Like ptx.cuh, the tests replace it to run on a CPU.
// pipeline.cuh builds tiles and rings of buffers on it.
#pragma once
#include "runtime/ptx.cuh"

// The block's dynamic shared memory, aligned for swizzled tiles.
template <typename T> __device__ T& tile_memory() {
  extern __shared__ __align__(1024) u8 tile_bytes[];
  return *reinterpret_cast<T*>(tile_bytes);
}

// A barrier in shared memory. A phase ends when `count` arrivals and all the bytes that they announced are in.
struct Mbarrier {
  u64 word;

  // Follow it by fence_async_proxy() and __syncthreads().
  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0],%1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" ::"r"(shared_address(this)) : "memory"); }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // One of the `count` arrivals, made once this thread's copy_async calls so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Waits for the end of the latest phase of this parity. On a new barrier, parity 1 passes at once.
  __device__ void wait(u32 parity) {
#if TRAP_STUCK_WAITS  // for work on a kernel: an error after some 2^30 cycles, in place of a hung card
    asm volatile("{.reg .pred p; .reg .u32 a,b; mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @p bra done;"
                 "mov.u32 a,%%clock; again: mov.u32 b,%%clock; sub.u32 b,b,a; setp.gt.u32 p,b,0x40000000; @p trap;"
                 "mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra again; done:}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#else
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra again;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
#endif
  }
};

// Goes between ordinary writes to shared memory (copy_async too) and the tensor cores or bulk copies that use it.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup moves to COUNT registers a thread. The kernel needs __launch_bounds__(threads, 1).
template <int COUNT> __device__ void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> __device__ void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Bulk copies from global to shared memory. One thread starts each, and its bytes count towards `barrier`.

// Made by tensor_map.py. It must lie in a __grid_constant__ argument.
struct alignas(64) TensorMap { u64 words[16]; };

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The map's box from these coordinates, innermost first. What lies outside the tensor arrives as zeros.
__device__ inline void copy_box(void* to, const TensorMap& map, Mbarrier& barrier, int c0, int c1 = 0, int c2 = 0, int c3 = 0, int c4 = 0) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1,{%3,%4,%5,%6,%7}],[%2];"
               ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&barrier)), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
               : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ inline void copy_bulk(void* to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

// The reverse of load_matrices.
__device__ inline void store_matrices(void* row, const u32 (&a)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0],{%1,%2,%3,%4};"
               ::"r"(shared_address(row)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]) : "memory");
}

// Products of a warpgroup, which run in the background: d [64, N] (+)= a [64, 32 bytes] . b [32 bytes, N].
//
// `d` has N / 2 numbers a thread. With row = 16 * (warp % 4) + lane / 4 and t = lane % 4, d[4j + i] is
// D[row + 8 * (i / 2)][8j + 2t + i % 2]. `a` is a descriptor, or four registers laid out as ptx.cuh's mma has them.
// `b` is a descriptor. In a tile that is not transposed, a row holds one m or n; only a 16-bit `b` may be transposed.
// The order of calls: begin_products, any number of warpgroup_mma, commit_products, await_products, then `pin` on d.

enum Operand { FP16, BF16, E4M3 };

// A descriptor moved on by a multiple of 16 bytes. Written in C++, this becomes a 64-bit sum.
__device__ inline u64 advanced(u64 descriptor, u32 bytes) {
  asm("{.reg .b32 l,h; mov.b64 {l,h},%0; add.u32 l,l,%1; mov.b64 %0,{l,h};}" : "+l"(descriptor) : "r"(bytes / 16));
  return descriptor;
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on these registers across the calls above.
__device__ inline void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ inline void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <typename T, int COUNT> __device__ void pin(T (&x)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin(x[i]);
}

#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define FIRST_30 TEN() "," TEN(1) "," TEN(2)
#define FIRST_60 FIRST_30 "," TEN(3) "," TEN(4) "," TEN(5)
#define FIRST_90 FIRST_60 "," TEN(6) "," TEN(7) "," TEN(8)
#define FIRST_32 FIRST_30 ",%30,%31"
#define FIRST_64 FIRST_60 ",%60,%61,%62,%63"
#define FIRST_96 FIRST_90 ",%90,%91,%92,%93,%94,%95"
#define FIRST_128 FIRST_90 "," TEN(9) "," TEN(10) "," TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

// The operands after the sums are numbered add, b, flip (for a transposed b), a0 to a3.
#define PRODUCT(N, types, sums, add, b, a, rest) \
  "{.reg .pred p; setp.ne.b32 p,%" #add ",0; wgmma.mma_async.sync.aligned.m64n" #N types " {" sums "}," a ",%" #b ",p" rest ";}"
#define PRODUCTS(N, sums, add, b, a, flips, ...)                                                                               \
  if constexpr (TYPE == FP16) asm volatile(PRODUCT(N, "k16.f32.f16.f16", sums, add, b, a, ",1,1" flips) : __VA_ARGS__);        \
  else if constexpr (TYPE == BF16) asm volatile(PRODUCT(N, "k16.f32.bf16.bf16", sums, add, b, a, ",1,1" flips) : __VA_ARGS__); \
  else asm volatile(PRODUCT(N, "k32.f32.e4m3.e4m3", sums, add, b, a, ",1,1") : __VA_ARGS__)
#define WARPGROUP_MMA(N, sums, n_add, n_b, flip, a0, a1, a2, a3, ...)                                                          \
  template <Operand TYPE, bool TRANSPOSED = false>                                                                             \
  __device__ void warpgroup_mma(float (&d)[N / 2], u64 a, u64 b, bool add = true) {                                            \
    PRODUCTS(N, sums, n_add, n_b, "%" #a0, ",0,%" #flip, __VA_ARGS__ : "r"(int(add)), "l"(b), "n"(int(TRANSPOSED)), "l"(a));   \
  }                                                                                                                            \
  template <Operand TYPE, bool TRANSPOSED = false>                                                                             \
  __device__ void warpgroup_mma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool add = true) {                                \
    PRODUCTS(N, sums, n_add, n_b, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", ",%" #flip,                                         \
             __VA_ARGS__ : "r"(int(add)), "l"(b), "n"(int(TRANSPOSED)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));           \
  }

WARPGROUP_MMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14, SUMS_8(0))
WARPGROUP_MMA(32, TEN() ",%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22, SUMS_16(0))
WARPGROUP_MMA(64, FIRST_32, 32, 33, 34, 35, 36, 37, 38, SUMS_32(0))
WARPGROUP_MMA(80, FIRST_30 "," TEN(3), 40, 41, 42, 43, 44, 45, 46, SUMS_32(0), SUMS_8(32))
WARPGROUP_MMA(96, FIRST_30 "," TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47", 48, 49, 50, 51, 52, 53, 54, SUMS_32(0), SUMS_16(32))
WARPGROUP_MMA(128, FIRST_64, 64, 65, 66, 67, 68, 69, 70, SUMS_64(0))
WARPGROUP_MMA(160, FIRST_60 "," TEN(6) "," TEN(7), 80, 81, 82, 83, 84, 85, 86, SUMS_64(0), SUMS_16(64))
WARPGROUP_MMA(192, FIRST_96, 96, 97, 98, 99, 100, 101, 102, SUMS_64(0), SUMS_32(64))
WARPGROUP_MMA(256, FIRST_128, 128, 129, 130, 131, 132, 133, 134, SUMS_64(0), SUMS_64(64))

// The same for signed bytes, with `a` in registers. The sums are the bits of ints.

#define BITS_8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define BITS_32(i) BITS_8(i), BITS_8(i + 8), BITS_8(i + 16), BITS_8(i + 24)
#define WARPGROUP_SIGNED(N, sums, n_add, n_b, a0, a1, a2, a3, ...)                                           \
  __device__ inline void warpgroup_signed(u32 (&d)[N / 2], const u32 (&a)[4], u64 b, bool add) {             \
    asm volatile(PRODUCT(N, "k32.s32.s8.s8", sums, n_add, n_b, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}", "")  \
                 : __VA_ARGS__ : "r"(int(add)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));         \
  }

WARPGROUP_SIGNED(64, FIRST_32, 32, 33, 34, 35, 36, 37, BITS_32(0))
WARPGROUP_SIGNED(128, FIRST_64, 64, 65, 66, 67, 68, 69, BITS_32(0), BITS_32(32))
WARPGROUP_SIGNED(192, FIRST_96, 96, 97, 98, 99, 100, 101, BITS_32(0), BITS_32(32), BITS_32(64))
WARPGROUP_SIGNED(256, FIRST_128, 128, 129, 130, 131, 132, 133, BITS_32(0), BITS_32(32), BITS_32(64), BITS_32(96))

// True in one lane of a whole warp. Unlike a test of the lane's number, it lets the compiler use uniform registers.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p,0xffffffff; selp.u32 %0,1,0,p;}" : "=r"(chosen));
  return chosen;
}
