// The inline PTX that multiplies signed bytes by signed bytes. Like ptx.cuh, the tests replace it to run on a CPU.
#pragma once
#include "runtime/hopper.cuh"

// As ptx.cuh's mma.
__device__ inline void mma_signed(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// As hopper.cuh's warpgroup_mma. The sums are the bits of ints.

#define BITS_8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define BITS_32(i) BITS_8(i), BITS_8(i + 8), BITS_8(i + 16), BITS_8(i + 24)
#define SIGNED_PRODUCT(N, sums, add, b, a) \
  "{.reg .pred p; setp.ne.b32 p,%" #add ",0; wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" sums "}," a ",%" #b ",p;}"
#define WARPGROUP_SIGNED(N, sums, n_add, n_b, a0, a1, a2, a3, ...)                                         \
  __device__ inline void warpgroup_signed(u32 (&d)[N / 2], const u32 (&a)[4], u64 b, bool add) {           \
    asm volatile(SIGNED_PRODUCT(N, sums, n_add, n_b, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}")              \
                 : __VA_ARGS__ : "r"(int(add)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));       \
  }                                                                                                        \
  __device__ inline void warpgroup_signed(u32 (&d)[N / 2], u64 a, u64 b, bool add) {                       \
    asm volatile(SIGNED_PRODUCT(N, sums, n_add, n_b, "%" #a0) : __VA_ARGS__ : "r"(int(add)), "l"(b), "l"(a)); \
  }

WARPGROUP_SIGNED(128, FIRST_60 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, BITS_32(0), BITS_32(32))
WARPGROUP_SIGNED(192, FIRST_90 ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, BITS_32(0), BITS_32(32), BITS_32(64))
WARPGROUP_SIGNED(256, FIRST_90 "," TEN(9) "," TEN(10) "," TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127",
                 128, 129, 130, 131, 132, 133, BITS_32(0), BITS_32(32), BITS_32(64), BITS_32(96))
