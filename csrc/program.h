// A traced pass of a model: instructions over planned buffers, run in one call.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "frame.h"

namespace stretto {

// It checks its shapes when it is made, and any indices of its own when it is run.
using Instruction = std::function<void(const Frame&)>;

class Program {
 public:
  // The first buffers are the caller's inputs, then comes its output, and the rest are scratch.
  Program(std::shared_ptr<Device> device, std::vector<int> widths, int inputs,
          std::vector<std::shared_ptr<Store>> stores);

  // For instructions to check their operands with, and to say what they need of a batch.
  View readable(View view) const;
  View writable(View view) const;
  const BlockStore& blocks(int store, Use use);
  const SlotStore& slots(int store);
  void require_batch() { needs_batch_ = true; }
  void require_axis(int axis);  // of a batch that has any
  void require_spliced_columns(int column, int width);

  void append(Instruction instruction);
  // Whatever is appended from now on runs only on the batch's wanted rows. It may read no input.
  void begin_tail();

  // `arrays` are the inputs and then the output, each with `rows` rows. The wanted rows come
  // first in the output, and the rest of it is undefined. If `timed`, returns the seconds spent on
  // checking the batch, and then those of each instruction.
  std::vector<double> run(const Batch& batch, int rows, std::span<const Rows> arrays,
                          bool timed = false);

 private:
  template <class Kind>
  const Kind& use_store(int index, Use use);
  void narrow(const Narrowed& narrowed);

  std::shared_ptr<Device> device_;
  std::vector<int> widths_;
  int inputs_;
  std::vector<std::shared_ptr<Store>> stores_;
  std::vector<Use> uses_;
  std::vector<Instruction> body_, tail_;
  bool in_tail_ = false;
  bool needs_batch_ = false;
  int last_axis_ = kPositionAxis, spliced_width_ = 0;
  Frame frame_;
};

}  // namespace stretto
