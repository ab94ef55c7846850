// The AVX-512 intrinsics that the kernels use, for any processor. They are SIMDe's, but for those
// that it lacks or rounds differently, which follow the operations in Intel's guide.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#include <cmath>
#include <cstdint>

namespace emulated {

using Halves = uint16_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(64)));

// SIMDe rounds the product before it adds.
[[gnu::noinline]] inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

[[gnu::noinline]] inline __m512 widen_halves(__m256i bits) {
  __m512 values;
  for (int i = 0; i < 16; ++i) {
    const int half = Halves(bits)[i], exponent = half >> 10 & 31, fraction = half & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? fraction * 0x1p-24f
                                       : (1024 + fraction) * 0x1p-25f * float(1 << exponent);
    values[i] = half >> 15 ? -size : size;
  }
  return values;
}

[[gnu::noinline]] inline __m256i round_to_halves(__m512 values, int /* to nearest */) {
  Halves halves;
  for (int i = 0; i < 16; ++i) {
    const float size = std::fabs(values[i]);
    int half = std::isnan(size) ? 0x7e00 : 0x7c00;
    if (size < 65536) {
      const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
      half = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)));
    }
    halves[i] = uint16_t(half | (std::signbit(values[i]) ? 0x8000 : 0));
  }
  return __m256i(halves);
}

[[gnu::noinline]] inline __m512i widen_bytes(__m128i bytes) {
  using Bytes = int8_t __attribute__((vector_size(16)));
  return __m512i(__builtin_convertvector(Bytes(bytes), Words));
}

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// The odd pair is added first, each sum is rounded, and subnormal numbers count as zero.
[[gnu::noinline]] inline __m512 dot_bf16(__m512 sum, __m512bh a, __m512bh b) {
  const auto add = [&](Words x, Words y) {
    for (int i = 0; i < 16; ++i)
      sum[i] = flushed(std::fma(flushed(__m512(x)[i]), flushed(__m512(y)[i]), flushed(sum[i])));
  };
  const Words x = __builtin_bit_cast(Words, a), y = __builtin_bit_cast(Words, b);
  add(x & 0xffff0000, y & 0xffff0000);
  add(x << 16, y << 16);
  return sum;
}

// A tile would inline these hundreds of times, which takes minutes to compile.
template <auto Intrinsic, class... Arguments>
[[gnu::noinline]] __m512i outlined(Arguments... arguments) {
  return Intrinsic(arguments...);
}

}  // namespace emulated

#undef _mm512_fmadd_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_dpbf16_ps
#undef _mm512_dpbusd_epi32
#undef _mm512_maddubs_epi16
#undef _mm512_madd_epi16
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_cvtph_ps emulated::widen_halves
#define _mm512_cvtps_ph emulated::round_to_halves
#define _mm512_cvtepi8_epi32 emulated::widen_bytes
#define _mm512_dpbf16_ps emulated::dot_bf16
#define _mm512_dpbusd_epi32 emulated::outlined<simde_mm512_dpbusd_epi32>
#define _mm512_maddubs_epi16 emulated::outlined<simde_mm512_maddubs_epi16>
#define _mm512_madd_epi16 emulated::outlined<simde_mm512_madd_epi16>
