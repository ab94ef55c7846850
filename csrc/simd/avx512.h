// AVX-512, plain or with STRETTO_VNNI and STRETTO_BF16.
#pragma once

#ifndef STRETTO_EMULATED  // the tests bring their own intrinsics, to run these on any processor
#pragma GCC diagnostic push
#ifndef __clang__  // gcc 12 warns about its own header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "simd/registers.h"

namespace stretto::STRETTO_ISA {

constexpr int kWidth = 16;
constexpr int kRegisters = 32;
using Floats = Vector<float, kWidth>;
using Ints = Vector<int32_t, kWidth>;
using Words = Vector<uint32_t, kWidth>;

STRETTO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
STRETTO_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

STRETTO_INLINE Floats load_halves(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

STRETTO_INLINE void store_halves(uint16_t* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Left to itself, gcc widens the bytes one at a time.
STRETTO_INLINE Floats load_bytes(const int8_t* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(bytes)), Floats);
}

STRETTO_INLINE void store_bytes(int8_t* to, Ints values) {
  write(to, _mm512_cvtsepi32_epi8(__m512i(values)));
}

STRETTO_INLINE Ints look_up(const uint8_t* table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
}

#ifdef STRETTO_VNNI
STRETTO_INLINE Ints add_byte_quads(Ints sum, Ints codes, Ints inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
}
#else
STRETTO_INLINE Ints multiply_byte_pairs(Ints codes, Ints inputs) {
  return Ints(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}

STRETTO_INLINE Ints add_halves(Ints pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}
#endif

#ifdef STRETTO_BF16
// Adds, in each lane, two bfloat16 weights times two bfloat16 inputs.
STRETTO_INLINE Floats dot_bf16(Floats sum, Ints weights, Ints inputs) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(weights), bit_cast<__m512bh>(inputs));
}
#endif

}  // namespace stretto::STRETTO_ISA

#include "simd/x86_dot.h"
