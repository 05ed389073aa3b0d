// The twin of the package's runtime/few_bytes.cuh. That of bytes.cuh takes any number of columns.
#pragma once
#include "runtime/bytes.cuh"
