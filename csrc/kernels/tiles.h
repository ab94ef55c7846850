// Register tiles for products of float rows with panels of float, float16 or int8.
#pragma once

#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

constexpr int kTileSpare = 2;  // registers

// tile[r][c] += a[r][i] * b[c][i], for each i in order. Each turn also fetches from all of `ahead`.
template <int R, int C, class E, int N, class T>
STRETTO_INLINE void accumulate(F32 (&tile)[R][C], const float* a, size_t a_stride,
                               const E* const (&b)[C], size_t b_stride, const T* const (&ahead)[N],
                               size_t ahead_stride, int depth) {
#pragma GCC unroll 2
  for (int i = 0; i < depth; ++i) {
    F32 columns[C];
    unroll<C>([&](int c) {
      columns[c] = load(b[c] + i * b_stride);
      if (c < N) __builtin_prefetch(ahead[c] + i * ahead_stride, 0, 2);
    });
    unroll<R>([&](int r) {
      const F32 x = splat(a[r * a_stride + i]);
      unroll<C>([&](int c) { tile[r][c] = fma(x, columns[c], tile[r][c]); });
    });
  }
}

// Calls `body(first column, constant width)` with the widest tiles that `R` rows leave room for.
template <int R, class Body>
STRETTO_INLINE void for_each_columns(int columns, Body body) {
  constexpr int C = fits(R, 4, kTileSpare) ? 4 : fits(R, 2, kTileSpare) ? 2 : 1;
  int column = 0;
  for (; column + C <= columns; column += C) body(column, std::integral_constant<int, C>{});
  if constexpr (C > 1)
    for (; column < columns; ++column) body(column, std::integral_constant<int, 1>{});
}

}  // namespace stretto::STRETTO_ISA
