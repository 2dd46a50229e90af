// What the kernels need in order to be compiled once for each instruction set.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(GCC unroll 4)
#if defined(__clang__)
#define BEGIN_TARGET(isa) PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(isa) PRAGMA(GCC push_options) PRAGMA(GCC target(isa))
#define END_TARGET PRAGMA(GCC pop_options)
// GCC 12 warns about the placeholders in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#define BEGIN_AVX2 BEGIN_TARGET("avx2,f16c")
#define BEGIN_AVX512 BEGIN_TARGET("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")

namespace roundel {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

}  // namespace roundel
