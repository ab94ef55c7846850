// An adapter's two thin products, with its weights stored as `E`: float, float16 or int8.
#pragma once

#include "kernels.h"
#include "kernels/tiles.h"

namespace stretto::STRETTO_ISA {

template <class E>
void narrow(const float* values, size_t count, void* out) {
  for (size_t i = 0; i < count; i += kLanes) {
    if constexpr (sizeof(E) == 1)
      store(static_cast<E*>(out) + i, round_to_ints(load(values + i)));
    else
      store(static_cast<E*>(out) + i, load(values + i));
  }
}

// Calls `finish(row, panel, sums)` with each row of `a` times each panel of `[depth][16]`.
template <int R, class E, class Finish>
STRETTO_INLINE void multiply_panels(const float* a, size_t stride, const void* panels, int count,
                                    int depth, Finish finish) {
  constexpr uintptr_t kAheadBytes = 4096;
  const size_t elements = size_t(depth) * kLanes;
  for_each_columns<R>(count, [&](int panel, auto C) {
    F32 tile[R][C] = {};
    const E *columns[C], *ahead[C];
    unroll<C>([&](int c) {
      columns[c] =
          static_cast<const E*>(panels) + (panel + c) * (elements + sizeof(F32) / sizeof(E));
      ahead[c] = reinterpret_cast<const E*>(reinterpret_cast<uintptr_t>(columns[c]) + kAheadBytes);
    });
    accumulate(tile, a, stride, columns, kLanes, ahead, kLanes, depth);
    unroll<R * C>([&](int i) {
      const F32 scales = load(reinterpret_cast<const float*>(columns[i % C] + elements));
      finish(i / C, panel + i % C, tile[i / C][i % C] * scales);
    });
  });
}

template <class E>
[[gnu::flatten]] void apply_low_rank(const LowRank& part, Rows x, int rows, float* const* deltas) {
  for_each_tile<tile_rows(kTileSpare)>(rows, [&](int top, auto R) {
    float thin[R][kMostRank];
    multiply_panels<R, E>(x[top], x.stride, part.a, divide_up(part.rank, kLanes), x.width,
                          [&](int r, int panel, const F32& sums) {
                            store(thin[r] + panel * kLanes, sums * splat(part.scale));
                          });
    multiply_panels<R, E>(thin[0], kMostRank, part.b, divide_up(part.outputs, kLanes), part.rank,
                          [&](int r, int panel, const F32& sums) {
                            const int at = panel * kLanes;
                            store(deltas[top + r] + part.column + at, sums, part.outputs - at);
                          });
  });
}

}  // namespace stretto::STRETTO_ISA
