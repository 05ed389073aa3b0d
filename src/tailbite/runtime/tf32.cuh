// A product on the tensor cores with the range of fp32. The tests replace this file.
#pragma once
#include "runtime/ptx.cuh"

__device__ inline u32 to_tf32(float v) {
  u32 result;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0,%1;" : "=r"(result) : "f"(v));
#else
  asm("cvt.rna.tf32.f32 %0,%1;" : "=r"(result) : "f"(v));
#endif
  return result;
}

// c = a b, laid out as ptx.cuh's mma has them. The numbers of `a` are rounded to 11 bits, and those of b must fit as many.
__device__ inline void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%10,%10,%10,%10};"
      : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3])
      : "r"(to_tf32(a[0])), "r"(to_tf32(a[1])), "r"(to_tf32(a[2])), "r"(to_tf32(a[3])), "r"(__float_as_uint(b0)),
        "r"(__float_as_uint(b1)), "f"(0.f));
}
