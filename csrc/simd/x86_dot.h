// `ByteDot` for x86, at either width. The including header gives the multiplies.
#pragma once

namespace stretto::STRETTO_ISA {

#ifdef STRETTO_VNNI
template <int Bits>
struct ByteDot {
  STRETTO_INLINE static int32_t seed(int32_t correction) { return correction; }
  STRETTO_INLINE static Ints add(Ints sum, Ints codes, Ints inputs) {
    return pin(add_byte_quads(sum, codes, inputs));
  }
  STRETTO_INLINE static Ints finish(Ints sum) { return sum; }
};
#else
using Shorts = Vector<uint16_t, 2 * kWidth>;

template <int Bits>
struct ByteDot {
  // With four-bit codes a whole block fits in 16-bit halves, which saves a multiply in each `add`.
  // The correction then goes into the low half alone, where it also fits.
  static constexpr bool kNarrow = Bits <= 4;

  STRETTO_INLINE static int32_t seed(int32_t correction) {
    return kNarrow ? correction & 0xffff : correction;
  }
  STRETTO_INLINE static Ints add(Ints sum, Ints codes, Ints inputs) {
    const Ints pairs = multiply_byte_pairs(codes, inputs);
    if constexpr (kNarrow)
      return pin(bit_cast<Ints>(bit_cast<Shorts>(sum) + bit_cast<Shorts>(pairs)));
    return pin(sum + add_halves(pairs));
  }
  STRETTO_INLINE static Ints finish(Ints sum) { return kNarrow ? add_halves(sum) : sum; }
};
#endif

}  // namespace stretto::STRETTO_ISA
