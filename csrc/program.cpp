#include "program.h"

#include "check.h"

namespace stretto {
namespace {

constexpr int kMostRows = 1 << 20, kMostWidth = 1 << 24, kMostPositions = 1 << 30;

// An odd number of cache lines, so that a column's rows spread over all of a cache's sets.
size_t scratch_stride(int width) { return size_t(divide_up(width, kLanes) | 1) * kLanes; }

}  // namespace

Program::Program(std::shared_ptr<Device> device, std::vector<int> widths, int inputs,
                 std::vector<std::shared_ptr<BlockStore>> stores)
    : device_(std::move(device)),
      widths_(std::move(widths)),
      inputs_(inputs),
      stores_(std::move(stores)) {
  check(inputs >= 0 && size_t(inputs) < widths_.size(), "a program needs an output");
  for (int width : widths_) check(width > 0 && width <= kMostWidth, "a buffer is 1 to 2^24 wide");
  for (const auto& store : stores_) check(store != nullptr, "a store is missing");
}

View Program::readable(View view) const {
  check(view.buffer >= 0 && size_t(view.buffer) < widths_.size(), "there is no such buffer");
  check(view.start >= 0 && view.width > 0 && view.width <= widths_[view.buffer] - view.start,
        "the columns are not in the buffer");
  return view;
}

View Program::writable(View view) const {
  check(view.buffer >= inputs_, "an input cannot be written");
  return readable(view);
}

const BlockStore& Program::store(int index) const {
  check(index >= 0 && size_t(index) < stores_.size(), "there is no such store");
  return *stores_[index];
}

void Program::append(Instruction instruction) {
  const Device::Turn turn(*device_);
  instructions_.push_back(std::move(instruction));
}

void Program::run(const Batch& batch, int rows, std::span<const Rows> arrays) {
  check(rows > 0 && rows <= kMostRows, "a run has 1 to 2^20 rows");
  check(arrays.size() == size_t(inputs_) + 1, "the number of inputs is wrong");
  for (size_t i = 0; i < arrays.size(); ++i)
    check(arrays[i].width == widths_[i], "an array has the wrong width");

  const Device::Turn turn(*device_);
  Frame frame{*device_, batch, rows, {}, {}, {arrays.begin(), arrays.end()}};
  if (needs_batch_) place_tokens(frame);
  const auto scratch_widths = std::span(widths_).subspan(arrays.size());
  size_t floats = 0;
  for (int width : scratch_widths) floats += rows * scratch_stride(width);
  float* next = reinterpret_cast<float*>(scratch_.at_least(floats * sizeof(float)));
  for (int width : scratch_widths) {
    frame.buffers.push_back({next, scratch_stride(width), width});
    next += rows * scratch_stride(width);
  }
  for (const auto& instruction : instructions_) instruction(frame);
}

void Program::place_tokens(Frame& frame) const {
  const Batch& batch = frame.batch;
  const size_t sequences = batch.starts.size(), rows = frame.rows;
  check(batch.counts.size() == sequences && batch.tables.size() == sequences,
        "each sequence needs a start, a count and tables");
  for (size_t s = 0; s < sequences; ++s) {
    const int start = batch.starts[s], count = batch.counts[s];
    check(start >= 0 && start < kMostPositions, "a position is out of range");
    check(count > 0 && size_t(count) <= rows - frame.positions.size(),
          "the counts must add up to the rows");
    check(batch.tables[s].size() == stores_.size(), "a sequence needs a table for each store");
    for (size_t i = 0; i < stores_.size(); ++i) {
      check(batch.tables[s][i].size() * kLanes >= size_t(start + count), "a table is too short");
      for (int block : batch.tables[s][i])
        check(block >= 0 && block < stores_[i]->capacity(), "a block is not in its store");
    }
    frame.sequences.insert(frame.sequences.end(), count, int32_t(s));
    for (int i = 0; i < count; ++i) frame.positions.push_back(start + i);
  }
  check(frame.positions.size() == rows && batch.token_ids.size() == rows,
        "the counts must add up to the rows");
}

}  // namespace stretto
