// A weight matrix, packed into panels.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.h"

namespace stretto {

// Contiguous `[rows, inputs]`: floats, or the GGUF blocks of a coded format.
struct StoredRows {
  const void* data;
  int rows;
  Format format = Format::f32;
  bool mapped = false;  // read-only, from a file
};

// The bytes of one stored row. Throws if it is not a whole number of the file's blocks.
size_t stored_row_bytes(Format format, int inputs);

// Whether float16 holds each of these float32 values exactly.
bool fits_f16(Device& device, const StoredRows& part, int inputs);

// Consecutive outputs that are held in one format.
struct Section {
  Format format;
  int first_output, outputs;
  size_t pair_bytes;
  char* data;

  int pairs() const { return divide_up(outputs, kPairOutputs); }
};

class Matrix {
 public:
  // Stacks the parts' rows, each in the format that it comes in, but floats in `format` if there is
  // one. If `gated`, there are two, stored alike, and each pair takes a panel from each.
  Matrix(Device& device, std::span<const StoredRows> parts, int inputs,
         std::optional<Format> format, bool gated);

  bool gated() const { return gated_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int blocks() const { return divide_up(inputs_, kBlockInputs); }
  size_t bytes() const { return bytes_; }
  bool quantised() const { return is_coded(sections_[0].format); }
  std::span<const Section> sections() const { return sections_; }
  // The same for all copies of this matrix, and for no other.
  const char* identity() const { return data_.get(); }

 private:
  bool gated_;
  int outputs_ = 0, inputs_;
  size_t bytes_ = 0;
  std::vector<Section> sections_;
  std::shared_ptr<char> data_;
};

}  // namespace stretto
