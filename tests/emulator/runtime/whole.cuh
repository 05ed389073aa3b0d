// The twin of the package's runtime/whole.cuh.
#pragma once
#include "runtime/ptx.cuh"

inline uint4 load_whole(const uint4* from) { return *from; }
inline void store_whole(uint4* to, uint4 v) { *to = v, posts++, progress++; }
inline void let_others_run() {
  while (thread->posts_seen == posts) block.looking = true, yield();  // or a warp that votes on its looks would never rest
  thread->posts_seen = posts;
}
