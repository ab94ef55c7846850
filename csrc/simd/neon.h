// NEON, with the dot product extension.
#pragma once

#include <arm_neon.h>

#include "simd/registers.h"

namespace stretto::STRETTO_ISA {

constexpr int kWidth = 4;
constexpr int kRegisters = 32;
using Floats = Vector<float, kWidth>;
using Ints = Vector<int32_t, kWidth>;
using Words = Vector<uint32_t, kWidth>;

STRETTO_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
STRETTO_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }

STRETTO_INLINE Floats load_halves(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

STRETTO_INLINE void store_halves(uint16_t* to, Floats values) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

STRETTO_INLINE Floats load_bytes(const int8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(read<int32_t>(from)));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

STRETTO_INLINE void store_bytes(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  write(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

STRETTO_INLINE Ints look_up(const uint8_t* table, Ints indices) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(indices)));
}

// The instruction multiplies signed bytes. Narrow codes are such already; eight-bit ones become so
// by losing their offset, and then need no correction.
template <int Bits>
struct ByteDot {
  STRETTO_INLINE static int32_t seed(int32_t correction) { return Bits == 8 ? 0 : correction; }
  STRETTO_INLINE static Ints add(Ints sum, Ints codes, Ints inputs) {
    if constexpr (Bits == 8) codes ^= int32_t(0x80808080);
    return vdotq_s32(sum, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(inputs));
  }
  STRETTO_INLINE static Ints finish(Ints sum) { return sum; }
};

}  // namespace stretto::STRETTO_ISA
