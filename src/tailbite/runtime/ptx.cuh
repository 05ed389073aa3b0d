// All inline PTX but hopper.cuh's, each piece under a name. No CUDA header is needed, which keeps compiles short, and
// the tests replace the two files to run the kernels on a CPU. A `pair` is two 16-bit floats in one register.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using pair = unsigned;

// The block's dynamic shared memory, seen as one struct.
template <typename T> __device__ T& shared_memory() {
  extern __shared__ __align__(128) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

__device__ inline u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Arithmetic on pairs of fp16.

#define PAIR_OPERATION(name, instruction)                        \
  __device__ inline pair name(pair a, pair b) {                  \
    pair result;                                                 \
    asm(instruction " %0,%1,%2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                               \
  }
PAIR_OPERATION(add_pair, "add.rn.f16x2")
PAIR_OPERATION(sub_pair, "sub.rn.f16x2")
PAIR_OPERATION(mul_pair, "mul.rn.f16x2")
PAIR_OPERATION(min_pair, "min.f16x2")

__device__ inline pair fma_pair(pair a, pair b, pair c) {
  pair result;
  asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Of bf16. Subnormal numbers are kept.
__device__ inline pair mul_bfloat_pair(pair a, pair b) {
  pair result;
  asm("fma.rn.bf16x2 %0,%1,%2,%3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000));
  return result;
}

// One half of a pair, twice. As an operand of the arithmetic above this costs no instruction.
__device__ inline pair twice(pair a, bool high) {
  pair result;
  if (high) asm("{.reg .f16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{h,h};}" : "=r"(result) : "r"(a));
  else asm("{.reg .f16 l,h; mov.b32 {l,h},%1; mov.b32 %0,{l,l};}" : "=r"(result) : "r"(a));
  return result;
}

template <bool BFLOAT = false> __device__ pair to_pair(float low, float high) {
  pair result;
  if (BFLOAT) asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(result) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

template <bool BFLOAT = false> __device__ float to_float(pair a, bool high = false) {
  if (BFLOAT) return __uint_as_float(high ? a & 0xffff0000 : a << 16);
  float result;
  if (high) asm("{.reg .f16 l,h; mov.b32 {l,h},%1; cvt.f32.f16 %0,h;}" : "=f"(result) : "r"(a));
  else asm("{.reg .f16 l,h; mov.b32 {l,h},%1; cvt.f32.f16 %0,l;}" : "=f"(result) : "r"(a));
  return result;
}

// (a & mask) ^ flip in one instruction; left to itself the compiler takes two.
__device__ inline u32 mask_and_flip(u32 a, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0,%1,%2,%3,0x6a;" : "=r"(result) : "r"(a), "r"(mask), "r"(flip));
  return result;
}

// Tensor cores. With g = lane / 4 and t = lane % 4, and a register as one step along k:
// a = A[g][t], A[g+8][t], A[g][t+4], A[g+8][t+4]; b = B[t][g], B[t+4][g]; c = C[g][2t], C[g][2t+1], then row g+8.

template <bool BFLOAT = false> __device__ void mma(float (&c)[4], const pair (&a)[4], pair b0, pair b1) {
#define MMA_16_BITS(type)                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if (BFLOAT) MMA_16_BITS("bf16");
  else MMA_16_BITS("f16");
}

// A holds unsigned bytes and B signed ones.
__device__ inline void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Both hold signed bytes.
__device__ inline void mma_signed(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline u32 to_tf32(float v) {
  u32 result;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0,%1;" : "=r"(result) : "f"(v));
#else
  asm("cvt.rna.tf32.f32 %0,%1;" : "=r"(result) : "f"(v));
#endif
  return result;
}

// c = a b, with the range of fp32. The numbers of `a` are rounded to 11 bits, and those of b must fit as many.
__device__ inline void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%10,%10,%10,%10};"
      : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
      : "r"(to_tf32(a[0])), "r"(to_tf32(a[1])), "r"(to_tf32(a[2])), "r"(to_tf32(a[3])), "r"(__float_as_uint(b0)),
        "r"(__float_as_uint(b1)), "f"(0.f));
}

// Four 8 x 8 matrices of 16-bit numbers, from shared memory. Lane l points at row l % 8 of matrix l / 8.
__device__ inline void load_matrices(u32 (&a)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(shared_address(row)) : "memory");
}
__device__ inline void load_transposed(pair (&a)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(shared_address(row)) : "memory");
}

// Of an 8 x 8 matrix of 16-bit numbers, whose row g lies in lanes 4g to 4g + 3.
__device__ inline pair transposed(pair a) {
  pair result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0,%1;" : "=r"(result) : "r"(a));
  return result;
}

// Copies of 16 bytes from global to shared memory that run in the background, in groups.

__device__ inline void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0],[%1],16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// For data that is read once: the L2 gives it up first.
__device__ inline void copy_async_once(u32 to, const void* from) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0,1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0],[%1],16,%2;" ::"r"(to), "l"(from), "l"(policy) : "memory");
}
__device__ inline void copy_async_once(void* to, const void* from) { copy_async_once(shared_address(to), from); }
// As copy_async, of 4, 8 or 16 bytes. If they are not `wanted`, nothing is read and the target is cleared.
template <int BYTES> __device__ void copy_or_clear(void* to, const void* from, bool wanted) {
  const u32 target = shared_address(to), size = wanted ? BYTES : 0;
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(target), "l"(from), "r"(size) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0],[%1],%2,%3;" ::"r"(target), "l"(from), "n"(BYTES), "r"(size) : "memory");
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Barriers 1 to 15, among `threads` threads in whole warps; those that only arrive count too.
__device__ inline void sync_named(int name, int threads) { asm volatile("bar.sync %0,%1;" ::"r"(name), "r"(threads) : "memory"); }
__device__ inline void arrive_named(int name, int threads) { asm volatile("bar.arrive %0,%1;" ::"r"(name), "r"(threads) : "memory"); }

// Overlapped launches (sm_90). A kernel launched that way may read only constant data, and write nothing, until it
// has awaited the kernel before it.

#if __CUDA_ARCH__ >= 900
__device__ inline void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
__device__ inline void admit_next_kernel() {}
__device__ inline void await_previous_kernel() {}
#endif

// Accesses that go to the L2, where all blocks see them. Each aligned 8 bytes move as one.

__device__ inline uint4 load_coherent(const uint4* from) {
  uint4 v;
  asm volatile("{.reg .b64 a,b; ld.relaxed.gpu.global.v2.b64 {a,b},[%4]; mov.b64 {%0,%1},a; mov.b64 {%2,%3},b;}"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

__device__ inline void store_coherent(uint4* to, uint4 v) {
  asm volatile("{.reg .b64 a,b; mov.b64 a,{%1,%2}; mov.b64 b,{%3,%4}; st.relaxed.gpu.global.v2.b64 [%0],{a,b};}"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Here all 16 bytes do. Use all four words: otherwise ptxas 13.0 loads those that are used one by one.
__device__ inline uint4 load_whole(const uint4* from) {
  uint4 v;
  asm volatile("{.reg .b128 w; .reg .b64 a,b; ld.relaxed.gpu.global.b128 w,[%4]; mov.b128 {a,b},w; mov.b64 {%0,%1},a; mov.b64 {%2,%3},b;}"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from) : "memory");
  return v;
}

__device__ inline void store_whole(uint4* to, uint4 v) {
  asm volatile("{.reg .b128 w; .reg .b64 a,b; mov.b64 a,{%1,%2}; mov.b64 b,{%3,%4}; mov.b128 w,{a,b}; st.relaxed.gpu.global.b128 [%0],w;}"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Goes between two looks for what a later block sends. A card runs that block meanwhile, and needs no telling.
__device__ inline void let_others_run() {}

// Ends the launch, which the host then sees as an error.
__device__ inline void trap() { asm volatile("trap;"); }

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Two FP8 numbers (E4M3, rounded to nearest and saturated) in the low 16 bits. Needs sm_89; see runtime/fp8.cuh.

__device__ inline u32 native_to_e4m3(float low, float high) {
  u16 result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0,%1,%2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

__device__ inline pair native_from_e4m3(u32 codes) {
  pair result;
  asm("cvt.rn.f16x2.e4m3x2 %0,%1;" : "=r"(result) : "h"((u16)codes));
  return result;
}

// One instruction each, good to about 2^-22; subnormal numbers count as 0.
__device__ inline float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x)); return x; }
__device__ inline float quick_log2(float x) { asm("lg2.approx.ftz.f32 %0,%0;" : "+f"(x)); return x; }
__device__ inline float quick_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0,%0;" : "+f"(x)); return x; }

// The low or the high two of four bytes, each with its sign extended to 16 bits.
__device__ inline u32 widen_signed_bytes(u32 bytes, bool high) {
  u32 result;
  asm("prmt.b32 %0,%1,0,%2;" : "=r"(result) : "r"(bytes), "r"(high ? 0xb3a2 : 0x9180));
  return result;
}
