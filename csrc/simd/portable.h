// Plain compiler vectors, for any processor. Every header here defines these same names.
#pragma once

#include "simd/registers.h"

namespace stretto::STRETTO_ISA {

constexpr int kWidth = 4;  // 32-bit lanes in a register
constexpr int kRegisters = 16;
using Floats = Vector<float, kWidth>;
using Ints = Vector<int32_t, kWidth>;
using Words = Vector<uint32_t, kWidth>;

// Rounds twice: a processor that gets these kernels may have no fused multiply-add.
STRETTO_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
STRETTO_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

STRETTO_INLINE Floats load_halves(const uint16_t* from) {
  const Words half = __builtin_convertvector(read<Vector<uint16_t, kWidth>>(from), Words);
  const Words shifted = (half & 0x7fff) << 13;
  const Words normal = shifted + (112u << 23);
  const Words tiny = bit_cast<Words>(bit_cast<Floats>(normal + (1u << 23)) - 0x1p-14f);
  const Words finite = shifted < (1u << 23) ? tiny : normal;
  return bit_cast<Floats>((shifted >= (31u << 23) ? shifted | 0x7f800000 : finite) | (half & 0x8000)
                                                                                         << 16);
}

// To nearest, ties to even.
STRETTO_INLINE void store_halves(uint16_t* to, Floats values) {
  const Words bits = bit_cast<Words>(values), size = bits & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words tiny = bit_cast<Words>(bit_cast<Floats>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const Words huge = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = size >= (143u << 23) ? huge : size < (113u << 23) ? tiny : normal;
  write(to, __builtin_convertvector(half | (bits >> 16 & 0x8000), Vector<uint16_t, kWidth>));
}

STRETTO_INLINE Floats load_bytes(const int8_t* from) {
  return __builtin_convertvector(__builtin_convertvector(read<Vector<int8_t, kWidth>>(from), Ints),
                                 Floats);
}

STRETTO_INLINE void store_bytes(int8_t* to, Ints values) {
  write(to, __builtin_convertvector(values, Vector<int8_t, kWidth>));
}

// Replaces each byte, which is below 16, by that entry of the table.
STRETTO_INLINE Ints look_up(const uint8_t* table, Ints indices) {
  auto bytes = bit_cast<Vector<uint8_t, 4 * kWidth>>(indices);
#pragma GCC unroll 1
  for (int i = 0; i < 4 * kWidth; ++i) bytes[i] = table[bytes[i]];
  return bit_cast<Ints>(bytes);
}

// Sums, in each lane, four unsigned codes of `Bits` bits times four signed inputs. A sum starts as
// the `seed` of the correction for the codes' offset, and at most eight `add`s come before
// `finish`.
template <int Bits>
struct ByteDot {
  STRETTO_INLINE static int32_t seed(int32_t correction) { return correction; }
  STRETTO_INLINE static Ints add(Ints sum, Ints codes, Ints inputs) {
    using Shorts = Vector<int16_t, 2 * kWidth>;
    using Unsigned = Vector<uint16_t, 2 * kWidth>;
    const Unsigned w = bit_cast<Unsigned>(codes);
    const Shorts even = bit_cast<Shorts>(bit_cast<Unsigned>(inputs) << 8) >> 8;
    const Shorts odd = bit_cast<Shorts>(inputs) >> 8;
    const Words pairs =
        bit_cast<Words>(bit_cast<Shorts>(w & 0xff) * even + bit_cast<Shorts>(w >> 8) * odd);
    return pin(sum + (bit_cast<Ints>(pairs << 16) >> 16) + (bit_cast<Ints>(pairs) >> 16));
  }
  STRETTO_INLINE static Ints finish(Ints sum) { return sum; }
};

}  // namespace stretto::STRETTO_ISA
