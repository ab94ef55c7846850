// The products that AMX does in place of register tiles: all of bfloat16, and many rows of codes.
#pragma once

#include "kernels/code_formats.h"
#include "kernels/prefetcher.h"
#ifdef STRETTO_AMX
#include "simd/amx.h"
#endif

namespace stretto::STRETTO_ISA {

// From `kLeastRows` on, its `multiply` does the work of `multiply_chunk`.
template <class F>
struct Amx {
  static constexpr int kLeastRows = 0;    // which is never
  static constexpr bool kChunked = true;  // else it takes all the blocks at once, and sets the sums
};

#ifdef STRETTO_AMX

// Rows cut into strips of one height, since the registers are slow to shape. The last strip ends
// with the last row, so it may repeat some of the strip before it.
struct Strips {
  int rows, count = divide_up(rows, amx::kMostRows), height = divide_up(rows, count);

  STRETTO_INLINE int top(int strip) const { return lesser(strip * height, rows - height); }
};

// No vector instruction rounds as it does, so it takes even a single row.
template <>
struct Amx<BF16Format> {
  using Input = BF16Format::Input;
  static constexpr int kLeastRows = 1;
  static constexpr bool kChunked = false;

  [[gnu::flatten, gnu::noinline]] static void multiply(const BF16Group* groups, int count,
                                                       const Input* inputs, size_t stride, int rows,
                                                       PairSums* sums, void*) {
    const Strips strips{rows};
    auto ahead = Prefetcher::after<BF16Format>(groups, count, divide_up(strips.count, 2));
    amx::shape(strips.height, sizeof(Input));
    for_each_tile<2>(strips.count, [&](int first, auto size) {
      constexpr int S = decltype(size)::value;
      const int tops[] = {strips.top(first), strips.top(first + 1)};
      unroll<2 * S>([](auto i) { amx::clear<amx::kSums + i>(); });
      for (int g = 0; g < count; ++g) {
        ahead.advance();
        unroll<2 * S>([&](auto i) {
          constexpr int s = i / 2, p = i % 2;
          if (s == 0) amx::load<amx::kWeights + p>(groups[g].pairs[p], amx::kRowBytes);
          if (p == 0) amx::load<amx::kInputs + s>(row_of(inputs + g, tops[s], stride), stride);
          amx::add_bf16<amx::kSums + i, amx::kInputs + s, amx::kWeights + p>();
        });
      }
      unroll<2 * S>(
          [&](auto i) { amx::store<amx::kSums + i>(sums[tops[i / 2]] + i % 2, sizeof *sums); });
    });
  }
};

// AMX sums each block, and vectors scale it as `WideFormat` does, so the two agree to the bit.
// Scaling is half of the time, which leaves nothing to win where a block has two runs.
template <Format Name>
  requires(CodeFormat<Name>::kRuns == 1)
struct Amx<CodeFormat<Name>> {
  using F = CodeFormat<Name>;
  using Input = typename F::Input;
  using Wide = typename F::Wide;
  using WideGroup = typename Wide::Group;
  static constexpr int kLeastRows = 64;  // fewer do not pay for widening, on a busy core
  static constexpr bool kChunked = true;

  [[gnu::flatten, gnu::noinline]] static void multiply(const typename F::Group* groups, int count,
                                                       const Input* inputs, size_t stride, int rows,
                                                       PairSums* sums, void* wide_memory) {
    const Strips strips{rows};
    auto ahead = Prefetcher::after<F>(groups, count, 1 + 2 * strips.count);
    auto* wide = static_cast<WideGroup*>(wide_memory);
    for (int g = 0; g < count; ++g)
      F::template widen<true>(groups[g], wide + g * F::kBlocks, [&] { ahead.advance(); });
    amx::shape(strips.height, kBlockInputs);
    for (int strip = 0; strip < strips.count; ++strip) {
      const int top = strips.top(strip), first = strip * strips.height;
      for_each_tile<kMostBlocks>(count * F::kBlocks, [&](int b, auto size) {
        BlockSums blocks[size];
        sum(wide + b, row_of(inputs + b, top, stride), stride, blocks, ahead);
        scale(wide + b, row_of(inputs + b, first, stride), stride, blocks, first - top,
              strips.height, sums + first, ahead);
      });
    }
  }

 private:
  static constexpr int kMostBlocks = 4;  // at once, so that their factors stay in registers
  using BlockSums = I32[2][amx::kMostRows];

  // Blocks take turns in two sets of registers, so that one is stored while the next is summed.
  template <int B>
  STRETTO_INLINE static void sum(const WideGroup* wide, const Input* inputs, size_t stride,
                                 BlockSums (&blocks)[B], Prefetcher& ahead) {
    unroll<B + 1>([&](auto i) {
      constexpr int b = i, set = b % 2;
      if constexpr (b < B) {
        ahead.advance();
        amx::load<amx::kInputs + set>(inputs[b].values, stride);
        unroll<2>([&](auto p) {
          amx::load<amx::kWeights + p>(wide[b].levels[p], amx::kRowBytes);
          amx::clear<amx::kSums + 2 * set + p>();
          amx::add_int8<amx::kSums + 2 * set + p, amx::kInputs + set, amx::kWeights + p>();
        });
      }
      if constexpr (b > 0)
        unroll<2>([&](auto p) {
          amx::store<amx::kSums + 2 * (1 - set) + p>(blocks[b - 1][p], amx::kRowBytes);
        });
    });
  }

  // `inputs` and `sums` start at the strip's row `begin`.
  template <int B>
  STRETTO_INLINE static void scale(const WideGroup* wide, const Input* inputs, size_t stride,
                                   const BlockSums (&blocks)[B], int begin, int end, PairSums* sums,
                                   Prefetcher& ahead) {
    typename F::Factors factors[B][2];
    repeat<2 * B>([&](int i) {
      repeat<1 + F::kCoding.minimum>(
          [&](int k) { factors[i / 2][i % 2][k] = wide[i / 2].factors[i % 2][k]; });
    });
    for (int r = begin, due = 0; r < end; ++r, ++sums, inputs = row_of(inputs, 1, stride)) {
      for (due += B; due >= end - begin; due -= end - begin) ahead.advance();
      PairSums held = {(*sums)[0], (*sums)[1]};
      repeat<2 * B>([&](int i) {
        const int b = i / 2, p = i % 2;
        held[p] = Wide::add_run(held[p], blocks[b][p][r], factors[b][p], inputs[b], 0);
      });
      repeat<2>([&](int p) { (*sums)[p] = held[p]; });
    }
  }
};

#endif

}  // namespace stretto::STRETTO_ISA
