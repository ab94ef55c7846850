// Rounds a block of float weights to a float16 scale and codes of `Bits` bits around zero.
#pragma once

#include "kernels/float_formats.h"

namespace stretto::STRETTO_ISA {

template <int Bits>
class Quantiser {
 public:
  using Codes = Packed<Bits, kBlockInputs>;

  STRETTO_INLINE static void quantise(const BlockValues& values, uint16_t* scales, Codes& codes) {
    store(scales, best_scale(values));
    const F32 inverse = ratio(splat(1.0f), load(scales));
    I32 words[Bits] = {};
    for (int q = 0; q < kBlockInputs / 4; ++q) {
      I32 quad{};
      for (int k = 0; k < 4; ++k)
        quad = quad | round_to_ints(level(values[4 * q + k], inverse) + splat(float(kOffset)))
                          << 8 * k;
      unroll<4>([&](int i) {
        if (!(Bits >> i & 1)) return;
        const auto [word, shift, low_bit, mask] = Codes::plane(1 << i, q);
        words[word] = words[word] | (quad >> low_bit & splat(int32_t(mask))) << shift;
      });
    }
    for (int word = 0; word < Bits; ++word) store(codes.words[word], words[word]);
  }

 private:
  static constexpr int kOffset = 1 << (Bits - 1);

  STRETTO_INLINE static F32 ratio(const F32& a, const F32& b) {
    return select(abs(b) < splat(0x1p-100f), F32{}, a / b);
  }

  STRETTO_INLINE static F32 level(const F32& value, const F32& inverse) {
    return round(clamp(value * inverse, -kOffset, kOffset - 1));
  }

  // Tries the block's largest weight at a few distances from the most negative level, fits a scale
  // to each grid by least squares, and keeps the one that leaves the least error.
  STRETTO_INLINE static F32 best_scale(const BlockValues& values) {
    F32 extreme{}, best{}, best_gain{};
    for (const F32& value : values) extreme = select(abs(extreme) < abs(value), value, extreme);
    constexpr float kStep = 1.0f / (1 << (8 - Bits) / 2);  // finer grids need wider steps to differ
    for (int trial = 1; trial <= 9; ++trial) {
      const F32 inverse = ratio(splat(float(trial) * kStep - (kOffset + 1)), extreme);
      F32 overlap{}, squares{};
      for (const F32& value : values) {
        const F32 code = level(value, inverse);
        overlap = fma(value, code, overlap);
        squares = fma(code, code, squares);
      }
      const F32 scale = ratio(overlap, squares), gain = scale * overlap;
      best = select(best_gain < gain, scale, best);
      best_gain = max(best_gain, gain);
    }
    return best;
  }
};

}  // namespace stretto::STRETTO_ISA
