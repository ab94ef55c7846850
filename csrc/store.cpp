#include "store.h"

#include <climits>

#include "check.h"
#include "kernels.h"

namespace stretto {
namespace {

// Attention reads the same small part of many blocks. Large blocks tend to be a multiple of the
// caches' period, so that those parts would all fall on the same sets; this spreads them out.
constexpr size_t kLargeBlock = 64 << 10;
constexpr size_t kSkew = 97 * kCacheLine;

}  // namespace

BlockStore::BlockStore(int layers, int heads, int dim, Format format, size_t most_bytes)
    : format_(format), layers_(layers) {
  check(format == Format::f32 || format == Format::f16, "keys and values are f32 or f16");
  check(layers > 0 && layers < 1 << 16 && heads > 0 && heads < 1 << 16,
        "a store has 1 to 65535 layers and heads");
  check(dim > 0 && dim <= kMostHeadDim, "a head has 1 to 512 dimensions");
  const int padded_dim = round_up(dim, kLanes);
  const size_t head_bytes = size_t(dim + padded_dim) * kLanes * (format == Format::f32 ? 4 : 2);
  size_t block_bytes = head_bytes * heads * layers;
  if (block_bytes >= kLargeBlock) block_bytes += kSkew;
  capacity_ = int(lesser<size_t>(most_bytes / block_bytes, INT_MAX));
  memory_ = Region(capacity_ * block_bytes);
  first_ = {memory_.data(), block_bytes, head_bytes, heads, dim, padded_dim};
}

PagedLayer BlockStore::layer(int index) const {
  check(index >= 0 && index < layers_, "the layer is not in the store");
  PagedLayer layer = first_;
  layer.data += index * layer.head_bytes * layer.heads;
  return layer;
}

char* BlockStore::block(int index) const {
  check(index >= 0 && index < capacity_, "the block is not in the store");
  return memory_.data() + index * block_bytes();
}

void BlockStore::discard(int index) {
  memory_.discard(block(index) - memory_.data(), block_bytes());
}

}  // namespace stretto
