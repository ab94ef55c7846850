// The weight formats. Each says how a block is packed, read back, and multiplied by a tile of rows.
#pragma once

#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

using BlockValues = F32[kBlockInputs];
using PairSums = F32[2];

// Float weights meet float inputs. `Self::weights(block, input)` gives one input's 16 weights.
template <class Self>
struct FloatFormat {
  struct Input {
    float values[kBlockInputs];
  };
  static constexpr int kSpareRegisters = 2;

  STRETTO_INLINE static void convert(const F32& low, const F32& high, Input& input) {
    store(input.values, low);
    store(input.values + kLanes, high);
  }

  template <int R, int P, class Block>
  STRETTO_INLINE static void accumulate(const Block* blocks, const Input* inputs, size_t stride,
                                        F32* sums) {
    F32 tile[R][P];
    unroll<R * P>([&](int i) { tile[i / P][i % P] = sums[i / P * 2 + i % P]; });
#pragma GCC unroll 1
    for (int quad = 0; quad < kBlockInputs; quad += 4) {
      unroll<4>([&](int k) {
        F32 weights[P];
        unroll<P>([&](int p) { weights[p] = Self::weights(blocks[p], quad, k); });
        unroll<R>([&](int r) {
          const F32 x = splat(inputs[r * stride].values[quad + k]);
          unroll<P>([&](int p) { tile[r][p] = fma(weights[p], x, tile[r][p]); });
        });
      });
    }
    unroll<R * P>([&](int i) { sums[i / P * 2 + i % P] = tile[i / P][i % P]; });
  }

  template <class Block>
  STRETTO_INLINE static void unpack(const Block& block, BlockValues& values) {
    for (int k = 0; k < kBlockInputs; ++k) values[k] = Self::weights(block, k & ~3, k & 3);
  }
};

template <class B>
struct PlainFormat : FloatFormat<PlainFormat<B>> {
  using Block = B;
  STRETTO_INLINE static F32 weights(const Block& block, int quad, int k) {
    return load(block.values[quad + k]);
  }
  STRETTO_INLINE static void pack(const BlockValues& values, Block& block) {
    for (int k = 0; k < kBlockInputs; ++k) store(block.values[k], values[k]);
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
  using Block = BF16Block;
  STRETTO_INLINE static F32 weights(const Block& block, int quad, int k) {
    const I32 pair = load(block.pairs[quad / 2] + k / 2 * kLanes);
    return as_floats(k % 2 ? pair & splat(~0xffff) : pair << 16);
  }
  STRETTO_INLINE static void pack(const BlockValues& values, Block& block) {
    for (int k = 0; k < kBlockInputs; k += 2)
      store(block.pairs[k / 2], to_bf16(values[k]) | to_bf16(values[k + 1]) << 16);
  }

#ifdef STRETTO_BF16  // inputs are rounded to bfloat16 too, and two are multiplied at once
  struct Input {
    uint16_t values[kBlockInputs];
  };

  STRETTO_INLINE static void convert(const F32& low, const F32& high, Input& input) {
    using Halves = Vector<uint16_t, kLanes>;
    write(input.values, __builtin_convertvector(to_bf16(low).part[0], Halves));
    write(input.values + kLanes, __builtin_convertvector(to_bf16(high).part[0], Halves));
  }

  template <int R, int P>
  STRETTO_INLINE static void accumulate(const Block* blocks, const Input* inputs, size_t stride,
                                        F32* sums) {
    Floats tile[R][P];
    unroll<R * P>([&](int i) { tile[i / P][i % P] = sums[i / P * 2 + i % P].part[0]; });
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockInputs / 2; ++pair) {
      unroll<R * P>([&](int i) {
        const Ints x = read<int32_t>(inputs[i / P * stride].values + 2 * pair) - Ints{};
        Floats& sum = tile[i / P][i % P];
        sum = dot_bf16(sum, read<Ints>(blocks[i % P].pairs[pair]), x);
      });
    }
    unroll<R * P>([&](int i) { sums[i / P * 2 + i % P].part[0] = tile[i / P][i % P]; });
  }
#endif
};

constexpr int kQuads = kBlockInputs / 4;

// A block with a byte for each code: what narrow codes are widened to once for many rows.
struct WideBlock {
  float scales[kLanes];
  int32_t words[kQuads][kLanes];
};

// Quad `q`'s codes, one to a byte. Narrow formats keep the low nibbles of two quads in a word, and
// then the top two bits of four quads in a word.
template <int Bits>
STRETTO_INLINE I32 codes_of(const CodeBlock<Bits>& block, int q) {
  if constexpr (Bits == 8) return load(block.words[q]);
  const I32 low = load(block.words[q / 2]) >> q % 2 * 4 & splat(0x0f0f0f0f);
  if constexpr (Bits == 6) {
    const I32 top = load(block.words[4 + q / 4]);
    const int shift = q % 4 * 2 - 4;
    return low | ((shift < 0 ? top << -shift : top >> shift) & splat(0x30303030));
  }
  return low;
}
STRETTO_INLINE I32 codes_of(const WideBlock& block, int q) { return load(block.words[q]); }

template <int Bits>
STRETTO_INLINE void set_codes(I32 (&words)[Bits], int q, const I32& codes) {
  if constexpr (Bits == 8) {
    words[q] = codes;
  } else {
    words[q / 2] = words[q / 2] | (codes & splat(0x0f0f0f0f)) << q % 2 * 4;
    if constexpr (Bits == 6)
      words[4 + q / 4] = words[4 + q / 4] | (codes >> 4 & splat(0x03030303)) << q % 4 * 2;
  }
}

// Codes meet int8 inputs that have a scale for each block of each row. A block is summed in
// integers, which is exact in any order, and the blocks are then added in order.
template <int Bits>
struct CodeFormat {
  using Block = CodeBlock<Bits>;
  using Dot = ByteDot<Bits>;
  struct Input {
    int8_t values[kBlockInputs];
    float scale;
    int32_t seed;
  };
  static constexpr int kOffset = 1 << (Bits - 1);
  static constexpr int kSpareRegisters = 4;

  STRETTO_INLINE static void convert(const F32& low, const F32& high, Input& input) {
    const float scale = max_of(max(reach(low), reach(high))) / 127;
    const F32 inverse = splat(scale >= 0x1p-120f ? 1 / scale : 0.0f);
    const I32 first = round_to_ints(low * inverse), second = round_to_ints(high * inverse);
    store(input.values, first);
    store(input.values + kLanes, second);
    input.scale = scale;
    // The masks change nothing but what a NaN left, which must not overflow.
    const I32 byte = splat(0xff), middle = splat(0x80);
    const int total = sum_of(((first + middle) & byte) + ((second + middle) & byte)) - 32 * 0x80;
    input.seed = Dot::seed(-kOffset * total);
  }

  template <int R, int P, class AnyBlock>
  STRETTO_INLINE static void accumulate(const AnyBlock* blocks, const Input* inputs, size_t stride,
                                        F32* sums) {
    I32 tile[R][P];
    unroll<R * P>([&](int i) { tile[i / P][i % P] = splat(inputs[i / P * stride].seed); });
    unroll<kQuads>([&](int q) {
      I32 codes[P];
      unroll<P>([&](int p) { codes[p] = codes_of(blocks[p], q); });
      unroll<R>([&](int r) {
        const I32 x = splat(read<int32_t>(inputs[r * stride].values + 4 * q));
        unroll<P>([&](int p) { tile[r][p] = each(kAdd, tile[r][p], codes[p], x); });
      });
    });
    unroll<P>([&](int p) {
      const F32 scales = load(blocks[p].scales);
      unroll<R>([&](int r) {
        const F32 scale = scales * splat(inputs[r * stride].scale);
        sums[r * 2 + p] = fma(to_floats(each(kFinish, tile[r][p])), scale, sums[r * 2 + p]);
      });
    });
  }

  STRETTO_INLINE static void widen(const Block& block, WideBlock& wide)
    requires(Bits < 8)
  {
    store(wide.scales, load(block.scales));
    unroll<kQuads>([&](int q) { store(wide.words[q], codes_of(block, q)); });
  }

  STRETTO_INLINE static void unpack(const Block& block, BlockValues& values) {
    for (int k = 0; k < kBlockInputs; ++k) {
      const I32 code = codes_of(block, k / 4) >> k % 4 * 8 & splat(0xff);
      values[k] = to_floats(code - splat(kOffset)) * load(block.scales);
    }
  }

  STRETTO_INLINE static void pack(const BlockValues& values, Block& block) {
    store(block.scales, best_scale(values));
    const F32 inverse = ratio(splat(1.0f), load(block.scales));
    I32 words[Bits] = {};
    for (int q = 0; q < kQuads; ++q) {
      I32 codes{};
      for (int k = 0; k < 4; ++k)
        codes = codes | round_to_ints(level(values[4 * q + k], inverse) + splat(float(kOffset)))
                            << 8 * k;
      set_codes(words, q, codes);
    }
    for (int word = 0; word < Bits; ++word) store(block.words[word], words[word]);
  }

 private:
  static constexpr auto kAdd = [](Ints sum, Ints codes, Ints x) { return Dot::add(sum, codes, x); };
  static constexpr auto kFinish = [](Ints sum) { return Dot::finish(sum); };

  // What must fit in 127. For eight-bit codes that includes the sum of each two neighbours: then
  // two products fit in 16 bits, which is what x86 multiplies fastest when it has no VNNI.
  STRETTO_INLINE static F32 reach(const F32& x) {
    if constexpr (Bits < 8) return abs(x);
    const auto odd = [](Floats v) { return Floats(Vector<uint64_t, kWidth / 2>(v) >> 32); };
    return max(abs(x), abs(x + each(odd, x)));
  }

  STRETTO_INLINE static F32 ratio(const F32& a, const F32& b) {
    return select(abs(b) < splat(0x1p-100f), F32{}, a / b);
  }

  STRETTO_INLINE static F32 level(const F32& value, const F32& inverse) {
    return round(clamp(value * inverse, -kOffset, kOffset - 1));
  }

  // Tries the block's largest weight at a few distances from the most negative level, fits a scale
  // to each grid by least squares, and keeps the one that leaves the least error.
  STRETTO_INLINE static F32 best_scale(const BlockValues& values) {
    F32 extreme{}, best{}, best_gain{};
    for (const F32& value : values) extreme = select(abs(extreme) < abs(value), value, extreme);
    constexpr float kStep = 1.0f / (1 << (8 - Bits) / 2);  // finer grids need wider steps to differ
    for (int trial = 1; trial <= 9; ++trial) {
      const F32 inverse = ratio(splat(float(trial) * kStep - (kOffset + 1)), extreme);
      F32 overlap{}, squares{};
      for (const F32& value : values) {
        const F32 code = level(value, inverse);
        overlap = fma(value, code, overlap);
        squares = fma(code, code, squares);
      }
      const F32 scale = ratio(overlap, squares), gain = scale * overlap;
      best = select(best_gain < gain, scale, best);
      best_gain = max(best_gain, gain);
    }
    return best;
  }
};

}  // namespace stretto::STRETTO_ISA
