// The memory behind one group's state.
#pragma once

#include "kernels.h"
#include "os.h"

namespace stretto {

// A block holds all of the group's layers, so that it can be given back in one piece.
class Store {
 public:
  virtual ~Store() = default;

  size_t block_bytes() const { return block_bytes_; }
  int capacity() const { return capacity_; }
  char* block(int index) const;
  void discard(int index);
  void copy(int source, int destination);

 protected:
  // It has room for one block beyond its capacity, which nobody owns.
  void allocate(int layers, size_t layer_bytes, size_t block_bytes, size_t most_bytes);
  char* layer_data(int layer) const;

 private:
  int layers_ = 0, capacity_ = 0;
  size_t layer_bytes_ = 0, block_bytes_ = 0;
  Region memory_;
};

// Keys and values, 16 positions to a block.
class BlockStore : public Store {
 public:
  BlockStore(int layers, int heads, int dim, CacheType type, size_t most_bytes,
             int window = kNoWindow);

  CacheType type() const { return type_; }
  int window() const { return window_; }
  PagedLayer layer(int index) const;

  // Of a single layer with no memory yet.
  static PagedLayer shape(int heads, int dim, CacheType type);

 private:
  CacheType type_;
  int window_;
  PagedLayer shape_;
};

// Recurrent state, a block (here called a slot) to a sequence. Each layer keeps a convolution's
// floats and then a scan's.
class SlotStore : public Store {
 public:
  SlotStore(int layers, size_t conv_floats, size_t scan_floats, size_t most_bytes);

  // These check that the state has the size that the op needs.
  char* conv_state(int layer, size_t floats) const;
  char* scan_state(int layer, size_t floats) const;
  int scratch_slot() const { return capacity(); }

 private:
  size_t conv_floats_, scan_floats_;
};

}  // namespace stretto
