// How one head of a block holds its keys and values as `E`: float, float16 in a uint16_t, or int8.
#pragma once

#include "kernels.h"
#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

template <class E>
constexpr bool kScaled = sizeof(E) == 1;

STRETTO_INLINE char* head_of(const PagedLayer& layer, int block, int head) {
  return layer.data + block * layer.block_bytes + head * layer.head_bytes;
}

template <class E>
STRETTO_INLINE E* keys_of(char* head) {
  return reinterpret_cast<E*>(head);
}

template <class E>
STRETTO_INLINE E* values_of(char* head, const PagedLayer& layer) {
  return keys_of<E>(head) + layer.dim * kLanes;
}

STRETTO_INLINE float* key_scales_of(char* head, const PagedLayer& layer) {
  return reinterpret_cast<float*>(head + layer.head_bytes) - 2 * kLanes;
}

STRETTO_INLINE float* value_scales_of(char* head, const PagedLayer& layer) {
  return key_scales_of(head, layer) + kLanes;
}

// Multiplies each run of a head by a Hadamard matrix, in place, which spreads an outlying channel
// over the run. Done to both a query and a key, it multiplies their product by the run.
STRETTO_INLINE void mix_channels(float* x, int dim) {
  const int run = mixed_run(dim);
  if (run == 1) return;
  for (int d = 0; d < dim; d += kLanes) {
    F32 lanes = load(x + d);
    unroll<4>([&](auto stage) {
      const I32 lower = (lane_numbers() & splat(1 << stage)) == I32{};
      lanes = fma(lanes, select(lower, splat(1.0f), splat(-1.0f)), swap_lanes<1 << stage>(lanes));
    });
    store(x + d, lanes);
  }
  for (int apart = kLanes; apart < run; apart *= 2) {
    for (int d = 0; d < dim; d += kLanes) {
      if (d & apart) continue;
      const F32 a = load(x + d), b = load(x + d + apart);
      store(x + d, a + b);
      store(x + d + apart, a - b);
    }
  }
}

// Writes whole vectors of codes, and returns their scale. That is NaN unless all of `x` is finite.
STRETTO_INLINE float to_codes(const float* x, int dim, int8_t* codes) {
  F32 peaks{}, poison{};
  for (int d = 0; d < dim; d += kLanes) {
    const F32 values = load(x + d, dim - d);
    peaks = max(abs(values), peaks);
    poison = poison + (values - values);
  }
  const float scale = max_of(max(peaks, splat(0x1p-100f))) / 127 + sum_of(poison);
  for (int d = 0; d < dim; d += kLanes)
    store(codes + d, round_to_ints(load(x + d, dim - d) / splat(scale)));
  return scale;
}

template <class E>
[[gnu::flatten]] void store_position(const PagedLayer& shape, int block, int slot, int head,
                                     const float* k, const float* v) {
  const PagedLayer layer = shape;  // a copy, which no store of bytes can alias
  const int dim = layer.dim;
  char* const to = head_of(layer, block, head);
  E key[kMostHeadDim], *value = values_of<E>(to, layer) + slot * layer.padded_dim;
  // A key touches every line of the block's keys, and stores would miss them one after another.
  for (size_t at = 0; at < dim * kLanes * sizeof(E); at += kCacheLine) __builtin_prefetch(to + at);
  if constexpr (kScaled<E>) {
    float mixed[kMostHeadDim];
    for (int d = 0; d < dim; d += kLanes) store(mixed + d, load(k + d, dim - d));
    mix_channels(mixed, dim);
    key_scales_of(to, layer)[slot] = to_codes(mixed, dim, key) / float(mixed_run(dim));
    value_scales_of(to, layer)[slot] = to_codes(v, dim, value);
  } else {
    constexpr float kMost = sizeof(E) == 2 ? 65504 : kInfinity;
    for (int d = 0; d < dim; d += kLanes) {
      store(key + d, clamp(load(k + d, dim - d), -kMost, kMost));
      store(value + d, clamp(load(v + d, dim - d), -kMost, kMost));
    }
  }
#pragma GCC unroll 8
  for (int d = 0; d < dim; ++d) keys_of<E>(to)[d * kLanes + slot] = key[d];
}

}  // namespace stretto::STRETTO_ISA
