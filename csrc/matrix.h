// A weight matrix, packed into panels.
#pragma once

#include <memory>
#include <span>

#include "device.h"

namespace stretto {

// Contiguous `[rows, inputs]` in a float format.
struct StoredRows {
  const void* data;
  int rows;
};

class Matrix {
 public:
  // Stacks the parts' rows. If `gated`, there are two, and each pair takes a panel from each.
  Matrix(Device& device, std::span<const StoredRows> parts, Format stored, int inputs,
         Format format, bool gated);

  Format format() const { return format_; }
  bool gated() const { return gated_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int blocks() const { return divide_up(inputs_, kBlockInputs); }
  int pairs() const { return divide_up(outputs_, 2 * kLanes); }
  size_t bytes() const { return pairs() * pair_bytes_; }
  const char* pair(int index) const { return data_.get() + index * pair_bytes_; }

 private:
  Format format_;
  bool gated_;
  int outputs_ = 0, inputs_;
  size_t pair_bytes_;
  std::shared_ptr<char> data_;
};

}  // namespace stretto
