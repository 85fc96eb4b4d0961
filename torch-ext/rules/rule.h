// The rules of attention that every backend shares. They use no torch and no vendor header, and
// compile for the host and for a GPU alike.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define RULE __attribute__((host)) __attribute__((device)) constexpr
#else
#define RULE constexpr
#endif
