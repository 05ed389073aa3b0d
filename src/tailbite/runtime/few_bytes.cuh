// bytes.cuh's warpgroup_signed for 32 and 64 columns. The tests replace it to run on a CPU.
#pragma once
#include "runtime/bytes.cuh"

WARPGROUP_SIGNED(32, TEN() ",%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, BITS_8(0), BITS_8(8))
WARPGROUP_SIGNED(64, FIRST_30 ",%30,%31", 32, 33, 34, 35, 36, 37, BITS_32(0))
