// Compiler vectors of any width: what an instruction set's header builds on.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <utility>

#define STRETTO_INLINE [[gnu::always_inline]] inline

namespace stretto::STRETTO_ISA {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

template <class To, class From>
STRETTO_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
STRETTO_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
STRETTO_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class Body, int... I>
STRETTO_INLINE void call_each(Body& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// Calls `body` with each of 0..N-1 as a constant, so that arrays it indexes can live in registers.
template <int N, class Body>
STRETTO_INLINE void unroll(Body body) {
  call_each(body, std::make_integer_sequence<int, N>{});
}

// The same for a body that takes a plain `int`. It is unrolled late, which compiles much faster.
template <int N, class Body>
STRETTO_INLINE void repeat(Body body) {
#pragma GCC unroll 32
  for (int i = 0; i < N; ++i) body(i);
}

// Fixes a running sum at this point. Left alone, compilers regroup integer sums so that every
// product is computed first, and spill them all.
template <class Register>
STRETTO_INLINE Register pin(Register value) {
#if defined(__x86_64__) && !defined(STRETTO_EMULATED)
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace stretto::STRETTO_ISA
