// A traced pass of a model: instructions over planned buffers, run in one call.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device.h"
#include "store.h"

namespace stretto {

// Some columns of a buffer.
struct View {
  int buffer, start, width;
};

// A step's tokens, one sequence after another.
struct Batch {
  std::vector<int32_t> token_ids, starts, counts;
  std::vector<std::vector<std::vector<int32_t>>> tables;  // by sequence, then store
};

// What an instruction sees of one run. Its positions and tables have been checked.
struct Frame {
  Device& device;
  const Batch& batch;
  int rows;
  std::vector<int32_t> sequences, positions;  // by row; empty without a batch
  std::vector<Rows> buffers;

  Rows operator[](View view) const {
    return {buffers[view.buffer].data + view.start, buffers[view.buffer].stride, view.width};
  }

  // Calls `body(row)` for each row, on the calling thread alone if sharing would cost more.
  template <class Body>
  void for_each_row(int floats_per_row, const Body& body) const {
    constexpr int kFloatsPerItem = 4096;
    const int step = divide_up(kFloatsPerItem, floats_per_row);
    device.pool.run(divide_up(rows, step), [&](int item, int) {
      for (int row = item * step; row < lesser(rows, (item + 1) * step); ++row) body(row);
    });
  }
};

// It checks its shapes when it is made, and any indices of its own when it is run.
using Instruction = std::function<void(const Frame&)>;

class Program {
 public:
  // The first buffers are the caller's inputs, then comes its output, and the rest are scratch.
  Program(std::shared_ptr<Device> device, std::vector<int> widths, int inputs,
          std::vector<std::shared_ptr<BlockStore>> stores);

  // For instructions to check their operands with.
  View readable(View view) const;
  View writable(View view) const;
  const BlockStore& store(int index) const;
  void require_batch() { needs_batch_ = true; }

  void append(Instruction instruction);

  // `arrays` are the inputs and then the output, each with `rows` rows.
  void run(const Batch& batch, int rows, std::span<const Rows> arrays);

 private:
  void place_tokens(Frame& frame) const;

  std::shared_ptr<Device> device_;
  std::vector<int> widths_;
  int inputs_;
  std::vector<std::shared_ptr<BlockStore>> stores_;
  std::vector<Instruction> instructions_;
  bool needs_batch_ = false;
  Region scratch_;
};

}  // namespace stretto
