// The formats of float weights, which meet float inputs. `kernels/linear.h` says what a format is.
#pragma once

#include "kernels.h"
#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

using BlockValues = F32[kBlockInputs];
using BlockInputs = F32[2];
using PairSums = F32[2];
constexpr int kMostConvertedBlocks = kLanes;  // at once, so that their scales fill a vector

// Of rows that are `stride` bytes apart.
template <class Input>
STRETTO_INLINE const Input* row_of(const Input* inputs, size_t row, size_t stride) {
  return reinterpret_cast<const Input*>(reinterpret_cast<const char*>(inputs) + row * stride);
}

struct FloatInput {
  float values[kBlockInputs];
};

// `Self::weights(group, panel, quad, k)` gives the 16 weights of input `quad + k`.
template <class Self>
struct FloatFormat {
  using Input = FloatInput;
  static constexpr int kBlocks = 1, kSpareRegisters = 2, kMostUnwidenedRows = kMostProductRows;

  STRETTO_INLINE static void convert(const BlockInputs* x, int blocks, Input* inputs) {
    for (int i = 0; i < 2 * blocks; ++i)
      store(inputs[i / 2].values + i % 2 * kLanes, x[i / 2][i % 2]);
  }

  STRETTO_INLINE static F32 converted(const Input& input, int half) {
    return load(input.values + half * kLanes);
  }

  template <int R, int P, class Group, class Pace>
  STRETTO_INLINE static void accumulate(const Group& group, int panel, const Input* inputs,
                                        size_t stride, F32* sums, Pace pace) {
    pace();
    F32 tile[R][P];
    repeat<R * P>([&](int i) { tile[i / P][i % P] = sums[i / P * 2 + i % P]; });
#pragma GCC unroll 8
    for (int quad = 0; quad < kBlockInputs; quad += 4) {
      repeat<4>([&](int k) {
        F32 weights[P];
        repeat<P>([&](int p) { weights[p] = Self::weights(group, panel + p, quad, k); });
        repeat<R>([&](int r) {
          const F32 x = splat(row_of(inputs, r, stride)->values[quad + k]);
          repeat<P>([&](int p) { tile[r][p] = pin(fma(weights[p], x, tile[r][p])); });
        });
      });
    }
    repeat<R * P>([&](int i) { sums[i / P * 2 + i % P] = tile[i / P][i % P]; });
  }

  template <class Group>
  STRETTO_INLINE static void unpack(const Group& group, int panel, BlockValues* values) {
    for (int k = 0; k < kBlockInputs; ++k)
      values[0][k] = Self::weights(group, panel, k & ~3, k & 3);
  }
};

template <class Element>
struct PlainFormat : FloatFormat<PlainFormat<Element>> {
  using Group = FloatGroup<Element>;
  STRETTO_INLINE static F32 weights(const Group& group, int panel, int quad, int k) {
    return load(group.values[panel][quad + k]);
  }
  STRETTO_INLINE static void pack(const BlockValues& values, Group& group, int panel) {
    for (int k = 0; k < kBlockInputs; ++k) store(group.values[panel][k], values[k]);
  }
};

// Converting competes with multiplying for the processor's ports, so many rows do it only once.
struct F16Format : PlainFormat<uint16_t> {
  using Wide = PlainFormat<float>;
  static constexpr int kMostUnwidenedRows = 48;

  template <class Pace>
  STRETTO_INLINE static void widen(const Group& group, Wide::Group* wide, Pace pace) {
    pace();
    for (int panel = 0; panel < 2; ++panel)
      for (int k = 0; k < kBlockInputs; ++k)
        store(wide->values[panel][k], load(group.values[panel][k]));
  }
};

// To nearest, ties to even, in the low half of each lane.
STRETTO_INLINE I32 to_bf16(const F32& values) {
  const auto round = [](Floats x) {
    return Ints((Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16);
  };
  return each(round, values);
}

struct BF16Format : FloatFormat<BF16Format> {
  using Group = BF16Group;
  STRETTO_INLINE static F32 weights(const Group& group, int panel, int quad, int k) {
    const I32 pair = load(group.pairs[panel][quad / 2 + k / 2]);
    return as_floats(k % 2 ? pair & splat(~0xffff) : pair << 16);
  }
  STRETTO_INLINE static void pack(const BlockValues& values, Group& group, int panel) {
    for (int k = 0; k < kBlockInputs; k += 2)
      store(group.pairs[panel][k / 2], to_bf16(values[k]) | to_bf16(values[k + 1]) << 16);
  }

#ifdef STRETTO_BF16  // inputs are rounded to bfloat16 too, and two are multiplied at once
  struct Input {
    uint16_t values[kBlockInputs];
  };

  STRETTO_INLINE static void convert(const BlockInputs* x, int blocks, Input* inputs) {
    using Halves = Vector<uint16_t, kLanes>;
    for (int i = 0; i < 2 * blocks; ++i)
      write(inputs[i / 2].values + i % 2 * kLanes,
            __builtin_convertvector(to_bf16(x[i / 2][i % 2]).part[0], Halves));
  }

  STRETTO_INLINE static F32 converted(const Input& input, int half) {
    return load_bf16(input.values + half * kLanes);
  }

  template <int R, int P, class Pace>
  STRETTO_INLINE static void accumulate(const Group& group, int panel, const Input* inputs,
                                        size_t stride, F32* sums, Pace pace) {
    pace();
    Floats tile[R][P];
    repeat<R * P>([&](int i) { tile[i / P][i % P] = sums[i / P * 2 + i % P].part[0]; });
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockInputs / 2; ++pair) {
      repeat<R * P>([&](int i) {
        const Ints x = read<int32_t>(row_of(inputs, i / P, stride)->values + 2 * pair) - Ints{};
        Floats& sum = tile[i / P][i % P];
        sum = dot_bf16(sum, read<Ints>(group.pairs[panel + i % P][pair]), x);
      });
    }
    repeat<R * P>([&](int i) { sums[i / P * 2 + i % P].part[0] = tile[i / P][i % P]; });
  }
#endif
};

}  // namespace stretto::STRETTO_ISA
