// The matrix product, for any format. Tiles differ with the number of rows; each output's sum runs
// over the inputs in the same order in all of them.
#pragma once

#include "kernels/formats.h"
#include "kernels/rowwise.h"

namespace stretto::STRETTO_ISA {

// Many rows share a chunk of a pair's weights, which must stay in a 32 KB L1 beside their inputs.
constexpr int kChunkBytes = 22 << 10;
// Far enough ahead to cover the memory's latency, near enough to stay in L1.
constexpr int kPrefetchBytes = 3 << 10;

template <class F>
[[gnu::flatten]] void prepare(const float* x, int width, const Norm& norm, void* out) {
  auto* input = static_cast<typename F::Input*>(out);
  const float scale = norm.weight ? inverse_rms(x, norm) : 0;
  const auto values = [&](int i) {
    return norm.weight ? normalised(x, i, scale, norm) : load(x + i, width - i);
  };
  for (int i = 0; i < width; i += kBlockInputs) F::convert(values(i), values(i + kLanes), *input++);
}

// Fetches the weights that come next at an even pace, so that reading overlaps computing however
// many passes the rows make over the present ones.
struct Prefetcher {
  uintptr_t address;
  int bytes_per_block;

  STRETTO_INLINE void advance() {
    for (int offset = 0; offset < bytes_per_block; offset += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(address + offset));
    address += bytes_per_block;
  }
};

template <class F, int R, int P, class Block>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const Block* blocks, int count,
                                                   const typename F::Input* inputs, size_t stride,
                                                   F32* sums, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (int b = 0; b < count; ++b) {
    ahead.advance();
    F::template accumulate<R, P>(blocks + 2 * b, inputs + b, stride, sums);
  }
  prefetcher = ahead;
}

// `next` is where the packed weights go on after these blocks.
template <class F, class Block>
STRETTO_INLINE void multiply_chunk(const Block* blocks, int count, const typename F::Input* inputs,
                                   size_t stride, int rows, PairSums* sums, const void* next) {
  constexpr int kRows = tile_rows(F::kSpareRegisters), kPairBytes = 2 * sizeof(typename F::Block);
  const int tiles = divide_up(rows, kRows);
  const int passes = fits(divide_up(rows, tiles), 2, F::kSpareRegisters) ? tiles : 2 * tiles;
  const int lead = passes == 1 ? kPrefetchBytes - count * kPairBytes : 0;
  Prefetcher ahead{reinterpret_cast<uintptr_t>(next) + lead, divide_up(kPairBytes, passes)};
  for_each_tile<kRows>(rows, [&](int row, auto size) {
    constexpr int P = fits(size, 2, F::kSpareRegisters) ? 2 : 1;
    for (int p = 0; p < 2; p += P)
      multiply_tile<F, size, P>(blocks + p, count, inputs + row * stride, stride, sums[row] + p,
                                ahead);
  });
}

STRETTO_INLINE void finish_pair(const Product& product, int pair, int first_row, int rows,
                                const PairSums* sums) {
  const int width = product.out.width, column = pair * (product.gated ? kLanes : 2 * kLanes);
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
  for (int r = 0; r < rows; ++r) {
    const int row = first_row + r;
    F32 first = sums[r][0] + bias[0], second = sums[r][1] + bias[1];
    if (product.deltas && product.deltas[row]) add_terms(product.deltas[row], first, second);
    first = activate(product.activation, first);
    if (product.gated) {
      emit(row, column, first * second);
    } else {
      emit(row, column, first);
      emit(row, column + kLanes, activate(product.activation, second));
    }
  }
}

template <class F>
[[gnu::flatten]] void multiply(const Product& product, int pair, int first_row, int rows,
                               void* scratch) {
  using Block = typename F::Block;
  constexpr bool kWidens = requires(Block block, WideBlock wide) { F::widen(block, wide); };
  constexpr int kMostBlocks = kChunkBytes / (2 * (kWidens ? sizeof(WideBlock) : sizeof(Block)));
  struct Scratch {
    WideBlock wide[2 * kMostBlocks];
    PairSums sums[kMostProductRows];
  };
  static_assert(sizeof(Scratch) <= kScratchBytes);
  auto& [wide, sums] = *static_cast<Scratch*>(scratch);

  const int total = product.blocks, chunk = divide_up(total, divide_up(total, kMostBlocks));
  const Block* blocks = static_cast<const Block*>(product.weights) + size_t(pair) * 2 * total;
  auto* inputs = static_cast<const typename F::Input*>(product.inputs) + size_t(first_row) * total;
  for (int r = 0; r < rows; ++r) sums[r][0] = sums[r][1] = F32{};
  for (int b = 0; b < total; b += chunk) {
    const int count = lesser(chunk, total - b);
    const Block *packed = blocks + 2 * b, *next = packed + 2 * count;
    if constexpr (kWidens) {
      if (rows > tile_rows(F::kSpareRegisters)) {
        for (int i = 0; i < 2 * count; ++i) F::widen(packed[i], wide[i]);
        multiply_chunk<F>(wide, count, inputs + b, total, rows, sums, next);
        continue;
      }
    }
    multiply_chunk<F>(packed, count, inputs + b, total, rows, sums, next);
  }
  finish_pair(product, pair, first_row, rows, sums);
}

}  // namespace stretto::STRETTO_ISA
