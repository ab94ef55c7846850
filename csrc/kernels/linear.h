// The matrix product, for any format. Tiles differ with the number of rows; each output's sum runs
// over the inputs in the same order in all of them.
//
// A format has a `Group` of `kBlocks` blocks of weights, and an `Input` that `convert` makes from a
// block of a row. `accumulate` adds a group times `R` rows to the sums of `P` of its panels, and
// calls `pace` once for each block. For more than `kMostUnwidenedRows`, `widen` unpacks first.
#pragma once

#include "kernels/amx.h"
#include "kernels/rowwise.h"

namespace stretto::STRETTO_ISA {

// Many rows share a chunk of a pair's weights, which must stay in a 32 KB L1 beside their inputs.
constexpr int kChunkBytes = 22 << 10;

// Some blocks of a row from input `first` on, normalised if there is a weight, and padded.
[[gnu::flatten, gnu::noinline]] inline void read_blocks(const float* x, int first, int width,
                                                        const Moments moments, const Norm norm,
                                                        int blocks, BlockInputs* out) {
  for (int i = 0, at = first; i < 2 * blocks; ++i, at += kLanes)
    out[i / 2][i % 2] = norm.weight ? normalised(x, at, moments, norm) : load(x + at, width - at);
}

template <class F>
[[gnu::flatten]] void prepare(const float* x, int width, const Norm& norm, int terms, void* out) {
  const Moments moments = norm.weight ? moments_of(x, norm) : Moments{};
  const int total = divide_up(width, kBlockInputs);
  for (int first = 0; first < total; first += kMostConvertedBlocks) {
    const int blocks = lesser(kMostConvertedBlocks, total - first);
    BlockInputs values[kMostConvertedBlocks];
    read_blocks(x, first * kBlockInputs, width, moments, norm, blocks, values);
    auto* inputs = static_cast<typename F::Input*>(out) + first;
    F::convert(values, blocks, inputs);
    for (int term = 1; term < terms; ++term, inputs += total) {
      for (int b = 0; b < blocks; ++b)
        repeat<2>(
            [&](int half) { values[b][half] = values[b][half] - F::converted(inputs[b], half); });
      F::convert(values, blocks, inputs + total);
    }
  }
}

template <class F, int R, int P>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const typename F::Group* groups, int count,
                                                   int panel, const typename F::Input* inputs,
                                                   size_t stride, F32* sums,
                                                   Prefetcher& prefetcher) {
  F32 held[2 * R];  // in registers, as far as the format leaves room
  repeat<R * P>([&](int i) { held[i / P * 2 + i % P] = sums[i / P * 2 + i % P]; });
  Prefetcher ahead = prefetcher;
  for (int g = 0; g < count; ++g)
    F::template accumulate<R, P>(groups[g], P == 2 ? 0 : panel, inputs + g * F::kBlocks, stride,
                                 held, [&] { ahead.advance(); });
  prefetcher = ahead;
  repeat<R * P>([&](int i) { sums[i / P * 2 + i % P] = held[i / P * 2 + i % P]; });
}

// How many times `multiply_rows` goes through its groups.
template <class F, int MostRows>
STRETTO_INLINE int passes(int rows) {
  const int tiles = divide_up(rows, MostRows);
  return fits(divide_up(rows, tiles), 2, F::kSpareRegisters) ? tiles : 2 * tiles;
}

template <class F, int MostRows>
[[gnu::noinline]] void multiply_rows(const typename F::Group* groups, int count,
                                     const typename F::Input* inputs, size_t stride, int rows,
                                     PairSums* sums, Prefetcher& ahead) {
  for_each_tile<MostRows>(rows, [&](int row, auto size) {
    constexpr int P = fits(size, 2, F::kSpareRegisters) ? 2 : 1;
    for (int p = 0; p < 2; p += P)
      multiply_tile<F, size, P>(groups, count, p, row_of(inputs, row, stride), stride,
                                sums[row] + p, ahead);
  });
}

template <class F>
constexpr bool kWidens = F::kMostUnwidenedRows < kMostProductRows;

template <class F>
STRETTO_INLINE void multiply_chunk(const typename F::Group* groups, int count,
                                   const typename F::Input* inputs, size_t stride, int rows,
                                   PairSums* sums, void* wide_memory) {
  if constexpr (Amx<F>::kLeastRows > 0)
    if (rows >= Amx<F>::kLeastRows)
      return Amx<F>::multiply(groups, count, inputs, stride, rows, sums, wide_memory);
  constexpr int kRows = tile_rows(F::kSpareRegisters);
  if constexpr (kWidens<F>) {
    if (rows > F::kMostUnwidenedRows) {
      using Wide = typename F::Wide;
      auto* wide = static_cast<typename Wide::Group*>(wide_memory);
      auto ahead = Prefetcher::after<F>(groups, count, 1 + passes<Wide, kRows>(rows));
      for (int g = 0; g < count; ++g)
        F::widen(groups[g], wide + g * F::kBlocks, [&] { ahead.advance(); });
      return multiply_rows<Wide, kRows>(wide, count * F::kBlocks, inputs, stride, rows, sums,
                                        ahead);
    }
  }
  constexpr int kMostRows = lesser(F::kMostUnwidenedRows, kRows);
  auto ahead = Prefetcher::after<F>(groups, count, passes<F, kMostRows>(rows));
  multiply_rows<F, kMostRows>(groups, count, inputs, stride, rows, sums, ahead);
}

// The usual case, apart from the others, whose partial loads would keep its constants in memory.
[[gnu::flatten, gnu::noinline]] inline void finish_whole_pair(const Product& product, int column,
                                                              int first_row, int rows,
                                                              const PairSums* sums,
                                                              const PairSums& bias) {
  const Rows out = product.out, residual = product.residual;
  const Activation activation = product.activation;
  for (int r = 0; r < rows; ++r) {
    repeat<2>([&](int p) {
      const int row = first_row + r, at = column + p * kLanes;
      const F32 values = activate(activation, sums[r][p] + bias[p]);
      store(out[row] + at, residual.data ? load(residual[row] + at) + values : values);
    });
  }
}

[[gnu::flatten, gnu::noinline]] inline void finish_pair(const Product& product, int pair,
                                                        int first_row, int rows,
                                                        const PairSums* sums) {
  const int width = product.out.width,
            column = product.first_column + pair * (product.gated ? kLanes : kPairOutputs);
  const auto add_terms = [&](const float* terms, F32& first, F32& second) {
    first = first + load(terms + column, width - column);
    second = second + (product.gated ? load(terms + width + column, width - column)
                                     : load(terms + column + kLanes, width - column - kLanes));
  };
  F32 bias[2] = {};
  if (product.bias) add_terms(product.bias, bias[0], bias[1]);
  const auto emit = [&](int row, int at, F32 values) {
    if (product.residual.data) values = load(product.residual[row] + at, width - at) + values;
    store(product.out[row] + at, values, width - at);
  };
  if (!product.gated && !product.deltas && column + kPairOutputs <= width)
    return finish_whole_pair(product, column, first_row, rows, sums, bias);
  for (int r = 0; r < rows; ++r) {
    const int row = first_row + r;
    F32 first = sums[r][0] + bias[0], second = sums[r][1] + bias[1];
    if (product.deltas && product.deltas[row]) add_terms(product.deltas[row], first, second);
    if (product.gated) {
      emit(row, column, gated(product.activation, first, second));
    } else {
      emit(row, column, activate(product.activation, first));
      emit(row, column + kLanes, activate(product.activation, second));
    }
  }
}

template <class F>
[[gnu::flatten]] void multiply(const Product& product, int pair, int first_row, int rows,
                               void* scratch) {
  using Group = typename F::Group;
  constexpr int kGroupBytes = [] {
    if constexpr (requires { typename F::Wide; })
      return F::kBlocks * sizeof(typename F::Wide::Group);
    return sizeof(Group);
  }();
  constexpr int kMostGroups = kChunkBytes / kGroupBytes;
  struct Scratch {
    PairSums sums[kMostProductRows];
    char wide[kChunkBytes];
  };
  static_assert(kMostGroups > 0 && sizeof(Scratch) <= kScratchBytes);
  Scratch& memory = *static_cast<Scratch*>(scratch);
  PairSums* const sums = memory.sums;

  const size_t stride = product.input_stride;
  const int terms = product.terms;
  const int total = product.blocks / F::kBlocks,
            chunk = Amx<F>::kChunked ? divide_up(total, divide_up(total, kMostGroups)) : total;
  const Group* groups = static_cast<const Group*>(product.weights) + size_t(pair) * total;
  auto* inputs =
      row_of(static_cast<const typename F::Input*>(product.inputs), first_row * terms, stride);
  for (int r = 0; r < rows * terms; ++r) sums[r][0] = sums[r][1] = F32{};
  for (int g = 0; g < total; g += chunk)
    multiply_chunk<F>(groups + g, lesser(chunk, total - g), inputs + g * F::kBlocks, stride,
                      rows * terms, sums, memory.wide);
  for (int r = 0; r < rows && terms > 1; ++r) {
    repeat<2>([&](int p) {
      F32 sum = sums[r * terms][p];
      for (int term = 1; term < terms; ++term) sum = sum + sums[r * terms + term][p];
      sums[r][p] = sum;
    });
  }
  finish_pair(product, pair, first_row, rows, sums);
}

}  // namespace stretto::STRETTO_ISA
