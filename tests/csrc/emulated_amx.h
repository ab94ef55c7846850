// The AMX instructions that the kernels use, for any processor, by the operations in Intel's guide.
#pragma once

#include <cstdlib>
#include <cstring>

#include "emulated_avx512.h"

namespace emulated::amx {

struct State {
  uint8_t palette, unused[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
  int8_t registers[8][16][64];
};
inline thread_local State state;

void load_shapes(const auto& from) {
  state = {};
  std::memcpy(&state, &from, sizeof from);
}
void store_shapes(auto& to) { std::memcpy(static_cast<void*>(&to), &state, sizeof to); }
inline void release() { state = {}; }

template <int To>
void clear() {
  std::memset(state.registers[To], 0, sizeof state.registers[To]);
}

template <int To>
[[gnu::noinline]] void load(const void* from, size_t stride) {
  for (int row = 0; row < state.rows[To]; ++row)
    std::memcpy(state.registers[To][row], static_cast<const char*>(from) + row * stride,
                state.row_bytes[To]);
}

template <int From>
[[gnu::noinline]] void store(void* to, size_t stride) {
  for (int row = 0; row < state.rows[From]; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, state.registers[From][row],
                state.row_bytes[From]);
}

// Replaces each sum by `add(sum, its inputs, its first weights, the bytes of inputs)`.
template <class Sum, class Add>
[[gnu::noinline]] void multiply(int sums, int inputs, int weights, Add add) {
  const int bytes = state.row_bytes[inputs];
  if (!state.palette || state.rows[sums] != state.rows[inputs] ||
      bytes != 4 * state.rows[weights] || state.row_bytes[sums] != state.row_bytes[weights])
    std::abort();  // as a processor would
  const auto* all_weights = reinterpret_cast<const int8_t*>(state.registers[weights]);
  for (int row = 0; row < state.rows[sums]; ++row) {
    for (int at = 0; at < state.row_bytes[sums]; at += 4) {
      Sum sum;
      std::memcpy(&sum, state.registers[sums][row] + at, 4);
      sum = add(sum, state.registers[inputs][row], all_weights + at, bytes);
      std::memcpy(state.registers[sums][row] + at, &sum, 4);
    }
  }
}

inline int32_t dot_int8(int32_t sum, const int8_t* x, const int8_t* w, int bytes) {
  for (int i = 0; i < bytes; ++i) sum += x[i] * w[i / 4 * 64 + i % 4];
  return sum;
}

// The even and the odd products are summed apart.
inline float dot_bf16(float sum, const int8_t* x, const int8_t* w, int bytes) {
  const auto widen = [](const int8_t* from) {
    uint16_t bits;
    std::memcpy(&bits, from, 2);
    return flushed(__builtin_bit_cast(float, uint32_t{bits} << 16));
  };
  float halves[2] = {};
  for (int i = 0; i < bytes; i += 2) {
    float& half = halves[i / 2 % 2];
    half = flushed(std::fma(widen(x + i), widen(w + i / 4 * 64 + i % 4), half));
  }
  return flushed(flushed(sum) + flushed(halves[0] + halves[1]));
}

template <int Sums, int Inputs, int Weights>
void add_int8() {
  multiply<int32_t>(Sums, Inputs, Weights, dot_int8);
}
template <int Sums, int Inputs, int Weights>
void add_bf16() {
  multiply<float>(Sums, Inputs, Weights, dot_bf16);
}

}  // namespace emulated::amx
