// AMX: eight registers, each a matrix of up to 16 rows of 64 bytes, and their products.
#pragma once

#include "simd/registers.h"

namespace stretto::STRETTO_ISA::amx {

constexpr int kMostRows = 16, kRowBytes = 64;

struct alignas(64) Shapes {
  uint8_t palette = 1, unused[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef STRETTO_EMULATED
using namespace emulated::amx;
#else
// These are not the intrinsics, since gcc's take no template argument and hide what they read.
STRETTO_INLINE void load_shapes(const Shapes& from) { asm volatile("ldtilecfg %0" ::"m"(from)); }
STRETTO_INLINE void store_shapes(Shapes& to) { asm volatile("sttilecfg %0" : "=m"(to)); }
STRETTO_INLINE void release() { asm volatile("tilerelease"); }

template <int To>
STRETTO_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(To));
}
template <int To>
STRETTO_INLINE void load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
}
template <int From>
STRETTO_INLINE void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(From) : "memory");
}
// Sums += inputs x weights, where a row of the weights holds four bytes for each output.
template <int Sums, int Inputs, int Weights>
STRETTO_INLINE void add_int8() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}
template <int Sums, int Inputs, int Weights>
STRETTO_INLINE void add_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}
#endif

// The first of four registers for sums, of two for inputs, and of two for weights.
constexpr int kSums = 0, kInputs = 4, kWeights = 6;

// Shaping is slow, so it is done only when this thread's registers have another shape.
STRETTO_INLINE void shape(int rows, int input_bytes) {
  Shapes wanted, present;
  repeat<8>([&](int i) {
    wanted.rows[i] = uint8_t(i < kWeights ? rows : input_bytes / 4);
    wanted.row_bytes[i] = uint16_t(i < kInputs || i >= kWeights ? kRowBytes : input_bytes);
  });
  store_shapes(present);
  if (present.rows[kSums] != rows || present.row_bytes[kInputs] != input_bytes) load_shapes(wanted);
}

}  // namespace stretto::STRETTO_ISA::amx
