// Functions of each lane.
#pragma once

#include "kernels.h"
#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

// x * sigmoid(argument)
STRETTO_INLINE F32 times_sigmoid(const F32& x, const F32& argument) {
  return x / (splat(1.0f) + exp2(max(splat(-87.0f), argument) * splat(-kLog2E)));
}

STRETTO_INLINE F32 silu(const F32& x) { return times_sigmoid(x, x); }

STRETTO_INLINE F32 activate(Activation activation, const F32& x) {
  if (activation == Activation::none) return x;
  if (activation == Activation::relu) return max(F32{}, x);
  if (activation == Activation::silu) return silu(x);
  constexpr float kSlope = 1.59576912f;  // 2 * sqrt(2 / pi), as (1 + tanh(u)) / 2 = sigmoid(2u)
  return times_sigmoid(x, x * fma(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// log(1 + exp(x)) = max(x, 0) + 2 atanh(z), where z = u / (2 + u) and u = exp(-|x|). Since z is at
// most 1/3, eight terms of the series reach float precision.
STRETTO_INLINE F32 softplus(const F32& x) {
  const F32 u = exp2(abs(x) * splat(-kLog2E)), z = u / (splat(2.0f) + u);
  F32 series = splat(2.0f / 15);
  for (float odd : {13.0f, 11.0f, 9.0f, 7.0f, 5.0f, 3.0f, 1.0f})
    series = fma(series, z * z, splat(2 / odd));
  return fma(series, z, max(F32{}, x));
}

}  // namespace stretto::STRETTO_ISA
