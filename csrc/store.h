// The memory behind one group's paged keys and values.
#pragma once

#include "layout.h"
#include "os.h"

namespace stretto {

// A block holds all of the group's layers, so that it can be given back in one piece.
class BlockStore {
 public:
  BlockStore(int layers, int heads, int dim, Format format, size_t most_bytes);

  Format format() const { return format_; }
  size_t block_bytes() const { return first_.block_bytes; }
  int capacity() const { return capacity_; }
  PagedLayer layer(int index) const;
  char* block(int index) const;
  void discard(int index);

 private:
  Format format_;
  int layers_, capacity_;
  Region memory_;
  PagedLayer first_;
};

}  // namespace stretto
