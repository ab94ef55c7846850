// Kernels that turn one row into another.
#pragma once

#include "kernels.h"
#include "kernels/activations.h"

namespace stretto::STRETTO_ISA {

STRETTO_INLINE float inverse_rms(const float* x, const Norm& norm) {
  constexpr int kChains = 4;  // one would wait for each of its own additions
  F32 chains[kChains] = {};
  const auto add_square = [](F32& chain, const F32& values) { chain = fma(values, values, chain); };
  int i = 0;
  for (; i + kChains * kLanes <= norm.width; i += kChains * kLanes)
    repeat<kChains>([&](int c) { add_square(chains[c], load(x + i + c * kLanes)); });
  for (; i < norm.width; i += kLanes) add_square(chains[0], load(x + i, norm.width - i));
  const float squares = sum_of((chains[0] + chains[1]) + (chains[2] + chains[3]));
  return 1 / __builtin_sqrtf(squares / float(norm.width) + norm.eps);
}

STRETTO_INLINE F32 normalised(const float* x, int i, float scale, const Norm& norm) {
  return load(x + i, norm.width - i) * splat(scale) * load(norm.weight + i, norm.width - i);
}

inline void norm(const float* x, int width, const Norm& norm, float* out) {
  for (int run = 0; run < width; run += norm.width) {
    const float scale = inverse_rms(x + run, norm);
    for (int i = 0; i < norm.width; i += kLanes)
      store(out + run + i, normalised(x + run, i, scale, norm), norm.width - i);
  }
}

inline void rope(const float* x, int width, const float* cos_sin, int dim, float* out) {
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const F32 cos = load(cos_sin + i, count), sin = load(cos_sin + half + i, count);
    for (int at = i; at < width; at += dim) {
      const F32 a = load(x + at, count), b = load(x + at + half, count);
      store(out + at, a * cos - b * sin, count);
      store(out + at + half, b * cos + a * sin, count);
    }
  }
}

inline void add(const float* a, const float* b, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, load(a + i, width - i) + load(b + i, width - i), width - i);
}

inline void scale(const float* base, const float* x, float factor, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const F32 scaled = load(x + i, width - i) * splat(factor);
    store(out + i, base ? load(base + i, width - i) + scaled : scaled, width - i);
  }
}

inline void gate(const float* x, const float* gate, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, load(x + i, width - i) * silu(load(gate + i, width - i)), width - i);
}

}  // namespace stretto::STRETTO_ISA
