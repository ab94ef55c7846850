// How rows, keys and values lie in memory. It is the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stretto {

constexpr int kLanes = 16;  // outputs in a panel, and positions in a block of keys
constexpr int kCacheLine = 64;

// Static, so that the linker never swaps in a copy compiled for a higher instruction set.
template <class T>
static constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
static constexpr T round_up(T a, T b) {
  return divide_up(a, b) * b;
}
template <class T>
static constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
static constexpr T within(T value, T low, T high) {
  return value < low ? low : lesser(value, high);
}

// A row stride, in floats, of an odd number of cache lines: a column then spreads over all sets.
static constexpr size_t odd_lines(int width) {
  return size_t(divide_up(width, kLanes) | 1) * kLanes;
}

// Some columns of a `[rows, ...]` float32 array.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;
  int width = 0;

  [[gnu::always_inline]] float* operator[](size_t row) const { return data + row * stride; }
};

// What cached keys and values are stored as.
enum class CacheType { f32, f16, q8 };
constexpr int kCacheTypes = 3;

// How many neighbouring channels of a q8 key are mixed: the most that is a power of two, divides
// the head, and fills whole vectors.
static constexpr int mixed_run(int dim) { return dim % kLanes ? 1 : dim & -dim; }

// One layer of a paged store. Each head of a block holds keys [dim][16 positions], so that a lane
// is a position, and then values [16 positions][padded_dim]. In q8, the 16 keys' float32 scales
// follow, and then the values'.
struct PagedLayer {
  char* data;
  size_t block_bytes;
  size_t head_bytes;
  int heads, dim, padded_dim;
};

}  // namespace stretto
