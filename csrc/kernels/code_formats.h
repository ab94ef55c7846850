// The formats of coded weights, which meet int8 inputs that have a scale for each block of each
// row. A run is summed in integers, which is exact in any order, and the runs are then added in
// order. `kernels/linear.h` says what a format is.
#pragma once

#include <type_traits>

#include "kernels/quantising.h"

namespace stretto::STRETTO_ISA {

constexpr int kQuads = kBlockInputs / 4;

// A quad of each lane, a byte for each.
template <int Quad, int Bits, int Count>
STRETTO_INLINE I32 quad_of(const Packed<Bits, Count>& packed) {
  if constexpr (Bits == 8) return load(packed.words[Quad]);
  I32 quad{};
  unroll<3>([&](auto i) {
    if constexpr (Bits >> i & 1) {
      constexpr auto plane = Packed<Bits, Count>::plane(1 << i, Quad);
      constexpr int down = plane.shift - plane.low_bit;
      const I32 word = load(packed.words[plane.word]);
      const I32 moved = down < 0 ? word << -down : word >> down;
      quad = quad | (moved & splat(int32_t(plane.mask << plane.low_bit)));
    }
  });
  return quad;
}

// A byte for each level and a float for each factor: what codes are widened to once for many rows.
// Its arithmetic is that of every coding whose levels fit in `Bits`, widened or not.
template <int Bits, int Runs, bool Minimum>
struct WideFormat {
  using Dot = ByteDot<Bits>;
  struct Input {
    int8_t values[kBlockInputs];
    float scale;
    // For each run: minus the sum of its inputs, or else the seed that undoes the levels' offset.
    std::conditional_t<Minimum, float, int32_t> corrections[Runs];
  };
  using Factors = F32[Runs * (1 + Minimum)];  // of one panel: the scales, then the minimums
  struct Group {
    Factors factors[2];
    int32_t levels[2][kQuads][kLanes];
  };
  static constexpr int kBlocks = 1, kSpareRegisters = 4;

  // Sums are unsigned, so that whatever a NaN leaves may wrap round.
  [[gnu::flatten, gnu::noinline]] static void convert(const BlockInputs* x, int blocks, int offset,
                                                      Input* inputs) {
    F32 reaches[kLanes];
    for (int b = 0; b < kLanes; ++b)
      reaches[b] = b < blocks ? max(reach(x[b][0]), reach(x[b][1])) : F32{};
    const F32 steps =
        fold_each(reaches, [](Floats a, Floats b) { return max(a, b); }) / splat(127.0f);
    float scales[kLanes], inverses[kLanes];
    store(scales, steps);
    store(inverses, select(steps >= splat(0x1p-120f), splat(1.0f) / steps, F32{}));

    constexpr auto kSum = [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); };
    I32 codes[Runs][kLanes];
    for (int b = 0; b < blocks; ++b) {
      I32 halves[2];
      repeat<2>([&](int half) {
        halves[half] = round_to_ints(x[b][half] * splat(inverses[b]));
        store(inputs[b].values + half * kLanes, halves[half]);
      });
      repeat<Runs>([&](int run) {
        codes[run][b] = Runs == 2 ? halves[run] : each(kSum, halves[0], halves[1]);
      });
      inputs[b].scale = scales[b];
    }
    for (int run = 0; run < Runs; ++run) {
      for (int b = blocks; b < kLanes; ++b) codes[run][b] = I32{};
      int32_t totals[kLanes];
      store(totals, fold_each(codes[run], kSum));
      for (int b = 0; b < blocks; ++b) {
        if constexpr (Minimum)
          inputs[b].corrections[run] = -float(totals[b]) * scales[b];
        else
          inputs[b].corrections[run] = Dot::seed(int32_t(-offset * uint32_t(totals[b])));
      }
    }
  }

  STRETTO_INLINE static F32 add_run(F32 sum, const I32& products, const Factors& factors,
                                    const Input& input, int run) {
    if constexpr (Minimum) sum = fma(factors[Runs + run], splat(input.corrections[run]), sum);
    return fma(to_floats(products), factors[run] * splat(input.scale), sum);
  }

  // Adds one block. `levels(p, constant quad)` and `factors[p]` belong to the tile's panel `p`.
  template <int R, int P, class Levels>
  STRETTO_INLINE static void add_block(Levels levels, const Factors* factors, const Input* inputs,
                                       size_t stride, F32* sums) {
    unroll<Runs>([&](auto run) {
      I32 tile[R][P] = {};
      if constexpr (!Minimum)
        repeat<R * P>([&](int i) {
          tile[i / P][i % P] = splat(row_of(inputs, i / P, stride)->corrections[run]);
        });
      unroll<kQuads / Runs>([&](auto i) {
        constexpr int kQuad = decltype(run)::value * (kQuads / Runs) + decltype(i)::value;
        I32 weights[P];
        repeat<P>([&](int p) { weights[p] = levels(p, std::integral_constant<int, kQuad>{}); });
        repeat<R>([&](int r) {
          const I32 x = splat(read<int32_t>(row_of(inputs, r, stride)->values + 4 * kQuad));
          repeat<P>([&](int p) { tile[r][p] = each(kAdd, tile[r][p], weights[p], x); });
        });
      });
      repeat<R * P>([&](int i) {
        const int r = i / P, p = i % P;
        sums[r * 2 + p] = add_run(sums[r * 2 + p], each(kFinish, tile[r][p]), factors[p],
                                  *row_of(inputs, r, stride), run);
      });
    });
  }

  template <int R, int P, class Pace>
  STRETTO_INLINE static void accumulate(const Group& group, int panel, const Input* inputs,
                                        size_t stride, F32* sums, Pace pace) {
    pace();
    add_block<R, P>([&](int p, int quad) { return load(group.levels[panel + p][quad]); },
                    group.factors + panel, inputs, stride, sums);
  }

 private:
  static constexpr auto kAdd = [](Ints sum, Ints codes, Ints x) { return Dot::add(sum, codes, x); };
  static constexpr auto kFinish = [](Ints sum) { return Dot::finish(sum); };

  // What must fit in 127. For eight-bit levels that includes the sum of each two neighbours: then
  // two products fit in 16 bits, which is what x86 multiplies fastest when it has no VNNI.
  STRETTO_INLINE static F32 reach(const F32& x) {
    if constexpr (Bits < 8) return abs(x);
    const auto odd = [](Floats v) { return Floats(Vector<uint64_t, kWidth / 2>(v) >> 32); };
    return max(abs(x), abs(x + each(odd, x)));
  }
};

// The dot products tell only these three widths apart.
static constexpr int level_bits(const Coding& coding) {
  if (coding.offset == 128) return 8;
  return coding.bits <= 4 && coding.levels == Levels::even ? 4 : 7;
}

template <Format Name>
struct CodeFormat {
  using Group = CodeGroup<Name>;
  static constexpr Coding kCoding = Group::kCoding;
  static constexpr int kBlocks = Group::kBlocks, kRuns = Group::kRuns;
  using Wide = WideFormat<level_bits(kCoding), kRuns, kCoding.minimum>;
  using Input = typename Wide::Input;
  using Factors = typename Wide::Factors;
  static constexpr int kSpareRegisters = Wide::kSpareRegisters;
  // One or two rows wait for memory, and have time to unpack as they go. Plain nibbles are cheap
  // enough for a whole tile to, and for three where a tile takes both panels.
  static constexpr int kMostUnwidenedRows = [] {
    constexpr int kRows = tile_rows(kSpareRegisters);
    if (kCoding.bits == 8) return kMostProductRows;
    if (kCoding.bits != 4 || kBlocks > 1) return 2;
    return fits(kRows, 2, kSpareRegisters) ? 3 * kRows : kRows;
  }();

  STRETTO_INLINE static void convert(const BlockInputs* x, int blocks, Input* inputs) {
    Wide::convert(x, blocks, kCoding.offset, inputs);
  }
  STRETTO_INLINE static F32 converted(const Input& input, int half) {
    return load(input.values + half * kLanes) * splat(input.scale);
  }

  template <int R, int P, class Pace>
  STRETTO_INLINE static void accumulate(const Group& group, int panel, const Input* inputs,
                                        size_t stride, F32* sums, Pace pace) {
    Factors factors[kBlocks][P];
    repeat<P>([&](int p) {
      read_factors(group, panel + p, [&](int b) -> Factors& { return factors[b][p]; });
    });
#pragma GCC unroll 1
    for (int b = 0; b < kBlocks; ++b) {
      pace();
      const auto levels = [&](int p, auto quad) {
        return levels_of<quad>(group.codes[b][panel + p]);
      };
      Wide::template add_block<R, P>(levels, factors[b], inputs + b, stride, sums);
    }
  }

  // Levels that are `Signed` have lost their offset, so their products need no correction.
  template <bool Signed = false, class Pace>
  STRETTO_INLINE static void widen(const Group& group, typename Wide::Group* wide, Pace pace) {
    repeat<2>([&](int p) {
      read_factors(group, p, [&](int b) -> Factors& { return wide[b].factors[p]; });
    });
#pragma GCC unroll 1
    for (int b = 0; b < kBlocks; ++b) {
      pace();
      repeat<2>([&](int p) {
        const auto codes = group.codes[b][p];  // a copy, which the stores cannot be taken to change
        unroll<kQuads>([&](auto q) {
          const I32 levels = levels_of<q>(codes);
          store(wide[b].levels[p][q], Signed ? less_offset(levels) : levels);
        });
      });
    }
  }

  STRETTO_INLINE static void unpack(const Group& group, int panel, BlockValues* values) {
    Factors factors[kBlocks];
    read_factors(group, panel, [&](int b) -> Factors& { return factors[b]; });
#pragma GCC unroll 1
    for (int b = 0; b < kBlocks; ++b) {
      I32 levels[kQuads];
      unroll<kQuads>([&](auto q) { levels[q] = levels_of<q>(group.codes[b][panel]); });
#pragma GCC unroll 1
      for (int k = 0; k < kBlockInputs; ++k) {
        const I32 level = levels[k / 4] >> k % 4 * 8 & splat(0xff);
        const int run = k / kCoding.run;
        values[b][k] = to_floats(level - splat(kCoding.offset)) * factors[b][run];
        if constexpr (kCoding.minimum) values[b][k] = values[b][k] - factors[b][kRuns + run];
      }
    }
  }

  STRETTO_INLINE static void pack(const BlockValues& values, Group& group, int panel)
    requires(Name <= Format::q4)
  {
    Quantiser<kCoding.bits>::quantise(values, group.scales[0][panel], group.codes[0][panel]);
  }

 private:
  template <int Quad>
  STRETTO_INLINE static I32 levels_of(const Packed<kCoding.bits, kBlockInputs>& codes) {
    const I32 quad = quad_of<Quad>(codes);
    if constexpr (kCoding.levels == Levels::even) return quad;
    constexpr const uint8_t* kTable = kCoding.levels == Levels::iq4 ? kIQ4Levels : kFP4Levels;
    return each([](Ints nibbles) { return look_up(kTable, nibbles); }, quad);
  }

  STRETTO_INLINE static I32 less_offset(const I32& levels) {
    using Bytes = Vector<uint8_t, 4 * kWidth>;
    return each([](Ints quads) { return Ints(Bytes(quads) - uint8_t{kCoding.offset}); }, levels);
  }

  // Writes each block's scales and minimums, as floats, to `factors_of(block)`.
  template <class Place>
  STRETTO_INLINE static void read_factors(const Group& group, int panel, Place factors_of) {
    F32 scales[1 + kCoding.minimum];
    repeat<1 + kCoding.minimum>([&](int i) {
      const uint16_t* bits = group.scales[i][panel];
      scales[i] = kCoding.bf16_scale ? load_bf16(bits) : load(bits);
    });
    if constexpr (kBlocks == 1) {
      repeat<Group::kFactors>([&](int i) { factors_of(0)[i] = scales[i]; });
    } else {
      unroll<kBlocks * Group::kFactors / 4>([&](auto q) {
        const I32 quad = quad_of<q>(group.factors[panel]);
        repeat<4>([&](int k) {
          const int block = (4 * q + k) / Group::kFactors, i = (4 * q + k) % Group::kFactors;
          const I32 factor = (quad >> 8 * k & splat(0xff)) - splat(kCoding.factor_offset);
          factors_of(block)[i] = scales[i / kRuns] * to_floats(factor);
        });
      });
    }
  }
};

}  // namespace stretto::STRETTO_ISA
