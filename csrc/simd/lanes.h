// Sixteen lanes, in as many registers as that takes. Kernels are written against these alone, so
// every instruction set does its sums in the same order.
#pragma once

#include STRETTO_SIMD_HEADER
#include "layout.h"

namespace stretto::STRETTO_ISA {

constexpr int kParts = kLanes / kWidth;
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

template <class Register>
struct Lanes {
  Register part[kParts];
};
using F32 = Lanes<Floats>;
using I32 = Lanes<Ints>;

// Applies a function of registers to each part. These two are spelt out, since kernels use them
// thousands of times, and each layer of calls that the compiler must inline costs it seconds.
template <class Function, class... Arguments>
STRETTO_INLINE auto each(Function f, const Arguments&... x) -> Lanes<decltype(f(x.part[0]...))> {
  if constexpr (kParts == 1)
    return {{f(x.part[0]...)}};
  else if constexpr (kParts == 2)
    return {{f(x.part[0]...), f(x.part[1]...)}};
  else
    return {{f(x.part[0]...), f(x.part[1]...), f(x.part[2]...), f(x.part[3]...)}};
}

template <class Register, class Function>
STRETTO_INLINE Lanes<Register> from_parts(Function at_lane) {
  if constexpr (kParts == 1)
    return {{at_lane(0)}};
  else if constexpr (kParts == 2)
    return {{at_lane(0), at_lane(8)}};
  else
    return {{at_lane(0), at_lane(4), at_lane(8), at_lane(12)}};
}

#define STRETTO_OPERATOR(op)                                              \
  template <class R>                                                      \
  STRETTO_INLINE auto operator op(const Lanes<R>& a, const Lanes<R>& b) { \
    return each([](R x, R y) { return x op y; }, a, b);                   \
  }
STRETTO_OPERATOR(+)
STRETTO_OPERATOR(-)
STRETTO_OPERATOR(*)
STRETTO_OPERATOR(/)
STRETTO_OPERATOR(&)
STRETTO_OPERATOR(|)
STRETTO_OPERATOR(<)
STRETTO_OPERATOR(>=)
STRETTO_OPERATOR(==)
#undef STRETTO_OPERATOR

STRETTO_INLINE I32 operator<<(const I32& a, int bits) {
  return each([=](Ints x) { return Ints(Words(x) << bits); }, a);
}
STRETTO_INLINE I32 operator>>(const I32& a, int bits) {  // shifts zeros in
  return each([=](Ints x) { return Ints(Words(x) >> bits); }, a);
}

STRETTO_INLINE F32 splat(float value) {
  return from_parts<Floats>([=](int) { return value - Floats{}; });
}
STRETTO_INLINE I32 splat(int32_t value) {
  return from_parts<Ints>([=](int) { return value - Ints{}; });
}

STRETTO_INLINE F32 load(const float* from) {
  return from_parts<Floats>([=](int lane) { return read<Floats>(from + lane); });
}
STRETTO_INLINE F32 load(const uint16_t* halves) {
  return from_parts<Floats>([=](int lane) { return load_halves(halves + lane); });
}
STRETTO_INLINE F32 load_bf16(const uint16_t* from) {
  return from_parts<Floats>([=](int lane) {
    return Floats(__builtin_convertvector(read<Vector<uint16_t, kWidth>>(from + lane), Words)
                  << 16);
  });
}
STRETTO_INLINE F32 load(const int8_t* from) {
  return from_parts<Floats>([=](int lane) { return load_bytes(from + lane); });
}
STRETTO_INLINE I32 load(const int32_t* from) {
  return from_parts<Ints>([=](int lane) { return read<Ints>(from + lane); });
}

STRETTO_INLINE void store(float* to, const F32& values) {
  unroll<kParts>([&](int i) { write(to + i * kWidth, values.part[i]); });
}
STRETTO_INLINE void store(uint16_t* halves, const F32& values) {
  unroll<kParts>([&](int i) { store_halves(halves + i * kWidth, values.part[i]); });
}
STRETTO_INLINE void store(int32_t* to, const I32& values) {
  unroll<kParts>([&](int i) { write(to + i * kWidth, values.part[i]); });
}
STRETTO_INLINE void store(int8_t* to, const I32& values) {
  unroll<kParts>([&](int i) { store_bytes(to + i * kWidth, values.part[i]); });
}

// Out of line, or every kernel would hold many unrolled copies of this rare loop.
[[gnu::noinline, gnu::cold]] inline void copy_floats(float* to, const float* from, int count) {
  for (int i = 0; i < count; ++i) to[i] = from[i];
}

// These two touch only the first `count` elements. A count outside 0..16 is clamped.
STRETTO_INLINE F32 load(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float padded[kLanes];
  store(padded, splat(fill));
  copy_floats(padded, from, count);
  return load(padded);
}
STRETTO_INLINE void store(float* to, const F32& values, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, values);
  float padded[kLanes];
  store(padded, values);
  copy_floats(to, padded, count);
}

STRETTO_INLINE F32 as_floats(const I32& bits) {
  return each([](Ints x) { return Floats(x); }, bits);
}
STRETTO_INLINE I32 as_bits(const F32& values) {
  return each([](Floats x) { return Ints(x); }, values);
}
STRETTO_INLINE F32 to_floats(const I32& values) {
  return each([](Ints x) { return __builtin_convertvector(x, Floats); }, values);
}

STRETTO_INLINE F32 select(const I32& mask, const F32& yes, const F32& no) {
  return each([](Ints m, Floats a, Floats b) { return Floats((m & Ints(a)) | (~m & Ints(b))); },
              mask, yes, no);
}
STRETTO_INLINE F32 fma(const F32& a, const F32& b, const F32& c) {
  return each([](Floats x, Floats y, Floats z) { return fma(x, y, z); }, a, b, c);
}
// Keeps a tile's float sum in its own register, where gcc would shuffle them about and spill one.
STRETTO_INLINE F32 pin(const F32& sum) {
  return each([](Floats x) { return pin(x); }, sum);
}
// A NaN in `b` is kept. One in `a` may be lost.
STRETTO_INLINE F32 max(const F32& a, const F32& b) {
  return each([](Floats x, Floats y) { return max(x, y); }, a, b);
}
STRETTO_INLINE F32 clamp(const F32& x, float low, float high) {
  const F32 raised = max(splat(low), x);
  return select(splat(high) < raised, splat(high), raised);
}
STRETTO_INLINE F32 abs(const F32& x) { return as_floats(as_bits(x) & splat(0x7fffffff)); }

// Adding this leaves the nearest integer, ties to even, in the low bits of a small enough float.
constexpr float kRounder = 0x1.8p23f;
STRETTO_INLINE F32 round(const F32& x) { return x + splat(kRounder) - splat(kRounder); }
STRETTO_INLINE I32 round_to_ints(const F32& x) {
  return each([](Floats v) { return Ints(Words(v + kRounder) - bit_cast<uint32_t>(kRounder)); }, x);
}

// Two to the power x, for x up to 127, within 3e-7 of the value. Below -100 it is exactly zero,
// which also keeps slow subnormal numbers out of whatever it multiplies.
STRETTO_INLINE F32 exp2(const F32& x) {
  const F32 shifted = x + splat(kRounder + 127);
  const F32 fraction = x - (shifted - splat(kRounder + 127));
  F32 power = splat(0.00132647271f);
  for (float term : {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f})
    power = fma(power, fraction, splat(term));
  return select(x < splat(-100.0f), F32{}, power * as_floats(as_bits(shifted) << 23));
}

STRETTO_INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[kLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Exchanges each lane i with lane i ^ Distance.
template <int Distance, class Register>
STRETTO_INLINE Register swap_lanes(Register lanes) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(lanes, lanes, (I ^ Distance)...);
  }(std::make_integer_sequence<int, kWidth>{});
}
template <int Distance>
STRETTO_INLINE F32 swap_lanes(const F32& x) {
  return from_parts<Floats>(
      [&](int lane) { return swap_lanes<Distance % kWidth>(x.part[(lane ^ Distance) / kWidth]); });
}

// Joins lane i with lane i + 8, then i + 4, and so on, all within one register.
template <int Distance, class Register, class Join>
STRETTO_INLINE auto fold(Register lanes, Join join) {
  if constexpr (Distance == 0) {
    return lanes[0];
  } else {
    return fold<Distance / 2>(join(lanes, swap_lanes<Distance>(lanes)), join);
  }
}
template <class Register, class Join>
STRETTO_INLINE auto fold_all(const Lanes<Register>& x, Join join) {
  const auto& p = x.part;
  if constexpr (kParts == 1)
    return fold<kWidth / 2>(p[0], join);
  else if constexpr (kParts == 2)
    return fold<kWidth / 2>(join(p[0], p[1]), join);
  else
    return fold<kWidth / 2>(join(join(p[0], p[2]), join(p[1], p[3])), join);
}

STRETTO_INLINE float sum_of(const F32& x) {
  return fold_all(x, [](auto a, auto b) { return a + b; });
}
STRETTO_INLINE int32_t sum_of(const I32& x) {
  return fold_all(x, [](auto a, auto b) { return a + b; });
}
STRETTO_INLINE float max_of(const F32& x) {
  return fold_all(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Lane i of the result joins all the lanes of `vectors[i]`, in a third of the steps that sixteen
// folds take. The order differs by instruction set, so `join` must not care about it.
template <class Register, class Join>
STRETTO_INLINE Lanes<Register> fold_each(const Lanes<Register> (&vectors)[kLanes], Join join) {
  const auto join_neighbours = [&]<int... I>(Register a, Register b,
                                             std::integer_sequence<int, I...>) {
    return join(__builtin_shufflevector(a, b, (2 * I)...),
                __builtin_shufflevector(a, b, (2 * I + 1)...));
  };
  Register joined[kLanes];
  repeat<kLanes>([&](int i) {
    joined[i] = vectors[i].part[0];
    repeat<kParts - 1>([&](int p) { joined[i] = join(joined[i], vectors[i].part[p + 1]); });
  });
  unroll<__builtin_ctz(kWidth)>([&](auto step) {
    repeat<(kLanes / 2 >> step)>([&](int i) {
      joined[i] = join_neighbours(joined[2 * i], joined[2 * i + 1],
                                  std::make_integer_sequence<int, kWidth>{});
    });
  });
  return from_parts<Register>([&](int lane) { return joined[lane / kWidth]; });
}

// Exchanges lane i of `square[j]` with lane j of `square[i]`, a block of registers at a time.
STRETTO_INLINE void transpose(F32 (&square)[kLanes]) {
  // Exchanges one bit of the lane's number with the same bit of the register's.
  const auto exchange = []<int... I>(Floats& a, Floats& b, auto bit,
                                     std::integer_sequence<int, I...>) {
    constexpr int kBit = 1 << decltype(bit)::value;
    const Floats low = __builtin_shufflevector(a, b, (I & kBit ? kWidth + I - kBit : I)...);
    b = __builtin_shufflevector(a, b, (I & kBit ? kWidth + I : I + kBit)...);
    a = low;
  };
  F32 turned[kLanes];
  repeat<kParts * kParts>([&](int at) {
    const int down = at / kParts, across = at % kParts;
    Floats block[kWidth];
    repeat<kWidth>([&](int i) { block[i] = square[down * kWidth + i].part[across]; });
    unroll<__builtin_ctz(kWidth)>([&](auto bit) {
      repeat<kWidth>([&](int i) {
        if (!(i >> bit & 1))
          exchange(block[i], block[i | 1 << bit], bit, std::make_integer_sequence<int, kWidth>{});
      });
    });
    repeat<kWidth>([&](int i) { turned[across * kWidth + i].part[down] = block[i]; });
  });
  repeat<kLanes>([&](int i) { square[i] = turned[i]; });
}

// Whether a tile of sums fits in registers, beside one row of its weights and `spare` others.
constexpr bool fits(int rows, int columns, int spare) {
  return (rows + 1) * columns * kParts + spare <= kRegisters;
}

// Beyond six rows a tile gains nothing: the weights' loads are hidden already.
constexpr int tile_rows(int spare) {
  int rows = 6;
  while (!fits(rows, 1, spare)) --rows;
  return rows;
}

// Cuts `rows` into even tiles of at most `Most`, and calls `body(first row, constant size)`.
template <int Most, class Body>
STRETTO_INLINE void for_each_tile(int rows, Body body) {
  const int tiles = divide_up(rows, Most), least = rows / tiles, larger = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int size = least + (tile < larger);
    unroll<Most>([&](auto i) {
      if (size == i + 1) body(row, std::integral_constant<int, i + 1>{});
    });
    row += size;
  }
}

}  // namespace stretto::STRETTO_ISA
