// AVX2 with FMA and F16C, plain or with STRETTO_VNNI.
#pragma once

#include <immintrin.h>

#include "simd/registers.h"

namespace stretto::STRETTO_ISA {

constexpr int kWidth = 8;
constexpr int kRegisters = 16;
using Floats = Vector<float, kWidth>;
using Ints = Vector<int32_t, kWidth>;
using Words = Vector<uint32_t, kWidth>;

STRETTO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
STRETTO_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }

STRETTO_INLINE Floats load_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

STRETTO_INLINE void store_halves(uint16_t* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

STRETTO_INLINE Floats load_bytes(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}

STRETTO_INLINE void store_bytes(int8_t* to, Ints values) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)),
                                         _mm256_extracti128_si256(__m256i(values), 1));
  write(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

STRETTO_INLINE Ints look_up(const uint8_t* table, Ints indices) {
  const __m256i tables = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Ints(_mm256_shuffle_epi8(tables, __m256i(indices)));
}

#ifdef STRETTO_VNNI
STRETTO_INLINE Ints add_byte_quads(Ints sum, Ints codes, Ints inputs) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
}
#else
STRETTO_INLINE Ints multiply_byte_pairs(Ints codes, Ints inputs) {
  return Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}

STRETTO_INLINE Ints add_halves(Ints pairs) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}
#endif

}  // namespace stretto::STRETTO_ISA

#include "simd/x86_dot.h"
