// Accesses that go to the L2, where all blocks see them, and whose 16 bytes move as one. The tests replace this file.
#pragma once
#include "runtime/ptx.cuh"

// Use all four words. Otherwise ptxas 13.0 loads those that are used one by one, and they may come from different stores.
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
