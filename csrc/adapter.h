// A LoRA adapter. Products look themselves up in it as they run, so loading one traces nothing.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "matrix.h"

namespace stretto {

// Adds scale * b a to some outputs of a matrix. `a` is [rank, inputs] and `b` is [outputs, rank].
struct AdapterModule {
  const Matrix* matrix;
  const float *a, *b;
  int column, outputs, rank;
  float scale;
};

class Adapter {
 public:
  Adapter(Device& device, std::span<const AdapterModule> modules, Format format);

  Format format() const { return format_; }
  size_t bytes() const { return memory_.size(); }

  // Empty if the adapter leaves this matrix alone. No two parts overlap.
  std::span<const LowRank> parts(const Matrix& matrix) const;

 private:
  struct Target {
    Matrix matrix;  // held, so that its address cannot come to mean another
    std::vector<LowRank> parts;
  };

  Format format_;
  Region memory_;
  std::unordered_map<const char*, Target> targets_;
};

}  // namespace stretto
