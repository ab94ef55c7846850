#include "program.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "check.h"

namespace stretto {
namespace {

constexpr int kMostRows = 1 << 20, kMostWidth = 1 << 24;

// Reads no clock unless it is on.
class Stopwatch {
 public:
  explicit Stopwatch(bool on) : on_(on), last_(on ? Clock::now() : Clock::time_point{}) {}

  void lap() {
    if (!on_) return;
    const Clock::time_point now = Clock::now();
    laps_.push_back(std::chrono::duration<double>(now - std::exchange(last_, now)).count());
  }

  std::vector<double> laps() && { return std::move(laps_); }

 private:
  using Clock = std::chrono::steady_clock;
  bool on_;
  Clock::time_point last_;
  std::vector<double> laps_;
};

}  // namespace

Program::Program(std::shared_ptr<Device> device, std::vector<int> widths, int inputs,
                 std::vector<std::shared_ptr<Store>> stores)
    : device_(std::move(device)),
      widths_(std::move(widths)),
      inputs_(inputs),
      stores_(std::move(stores)),
      uses_(stores_.size()),
      frame_(*device_) {
  check(inputs >= 0 && size_t(inputs) < widths_.size(), "a program needs an output");
  for (int width : widths_) check(width > 0 && width <= kMostWidth, "a buffer is 1 to 2^24 wide");
  for (const auto& store : stores_) check(store != nullptr, "a store is missing");
}

View Program::readable(View view) const {
  check(view.buffer >= 0 && size_t(view.buffer) < widths_.size(), "there is no such buffer");
  check(!in_tail_ || view.buffer >= inputs_, "the tail cannot read an input");
  check(view.start >= 0 && view.width > 0 && view.width <= widths_[view.buffer] - view.start,
        "the columns are not in the buffer");
  return view;
}

View Program::writable(View view) const {
  check(view.buffer >= inputs_, "an input cannot be written");
  return readable(view);
}

template <class Kind>
const Kind& Program::use_store(int index, Use use) {
  check(index >= 0 && size_t(index) < stores_.size(), "there is no such store");
  const auto* store = dynamic_cast<const Kind*>(stores_[index].get());
  check(store && (uses_[index] == Use::none || uses_[index] == use),
        "the store holds another kind of state");
  uses_[index] = use;
  require_batch();
  return *store;
}

const BlockStore& Program::blocks(int store, Use use) { return use_store<BlockStore>(store, use); }
const SlotStore& Program::slots(int store) { return use_store<SlotStore>(store, Use::slots); }

void Program::require_axis(int axis) {
  check(axis >= 0, "an axis cannot be negative");
  last_axis_ = std::max(last_axis_, axis);
}

void Program::require_spliced_columns(int column, int width) {
  check(column >= 0 && column <= kMostWidth, "splice: the column is out of range");
  spliced_width_ = std::max(spliced_width_, column + width);
}

void Program::append(Instruction instruction) {
  const Device::Turn turn(*device_);
  (in_tail_ ? tail_ : body_).push_back(std::move(instruction));
}

void Program::begin_tail() { in_tail_ = true; }

std::vector<double> Program::run(const Batch& batch, int rows, std::span<const Rows> arrays,
                                 bool timed) {
  check(rows > 0 && rows <= kMostRows, "a run has 1 to 2^20 rows");
  check(arrays.size() == size_t(inputs_) + 1, "the number of inputs is wrong");
  for (size_t i = 0; i < arrays.size(); ++i)
    check(arrays[i].width == widths_[i], "an array has the wrong width");
  check(!batch.axes.places || last_axis_ < batch.axes.count, "the batch has too few axes");
  for (const Spliced& run : batch.spliced)
    check(run.values.width >= spliced_width_, "the spliced values have too few columns");

  const Device::Turn turn(*device_);
  Stopwatch stopwatch(timed);
  frame_.batch = &batch;
  frame_.rows = rows;
  frame_.buffers.assign(arrays.begin(), arrays.end());
  frame_.adapted.clear();
  if (needs_batch_ || !batch.adapters.empty() || !batch.wanted.empty())
    frame_.place(stores_, uses_);
  const auto scratch_widths = std::span(widths_).subspan(arrays.size());
  size_t floats = 0;
  for (int width : scratch_widths) floats += rows * odd_lines(width);
  float* next = reinterpret_cast<float*>(device_->buffers(floats * sizeof(float)));
  for (int width : scratch_widths) {
    frame_.buffers.push_back({next, odd_lines(width), width});
    next += rows * odd_lines(width);
  }
  stopwatch.lap();
  const auto run_all = [&](const std::vector<Instruction>& instructions) {
    for (const auto& instruction : instructions) {
      if (frame_.rows > 0) instruction(frame_);
      stopwatch.lap();
    }
  };
  run_all(body_);
  std::optional<Narrowed> narrowed;
  if (!batch.wanted.empty() && batch.wanted != batch.counts) narrow(narrowed.emplace(batch));
  run_all(tail_);
  return std::move(stopwatch).laps();
}

// Rows only move up, so none is written before it has been read.
void Program::narrow(const Narrowed& narrowed) {
  frame_.batch = &narrowed.batch;
  frame_.rows = int(narrowed.rows.size());
  frame_.place(stores_, uses_);
  for (const Rows& buffer : std::span(frame_.buffers).subspan(inputs_))
    for (int row = 0; row < frame_.rows; ++row)
      if (const int from = narrowed.rows[row]; from != row)
        std::copy_n(buffer[from], buffer.width, buffer[row]);
}

}  // namespace stretto
