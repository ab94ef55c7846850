// A step's batch as the caller gives it, and as instructions see it once it has been checked.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "adapter.h"
#include "attention_plan.h"
#include "device.h"
#include "store.h"

namespace stretto {

// Some columns of a buffer.
struct View {
  int buffer, start, width;
};

// Neighbouring rows of a batch.
struct Run {
  int first, count;
};

// Rows that an encoder's results stand in for.
struct Spliced {
  Run rows;
  Rows values;
};

// Each row's place on several axes.
struct Axes {
  const int32_t* places = nullptr;  // [rows][count]
  int rows = 0, count = 0;
};

// A step's tokens, one sequence after another. All that follows the tables may be empty.
struct Batch {
  std::vector<int32_t> token_ids, starts, counts;
  // By sequence, then store: its blocks, or its one slot. A padding sequence has no slot.
  std::vector<std::vector<std::vector<int32_t>>> tables;
  std::vector<int32_t> encoder_lengths = {};       // by sequence
  std::vector<std::array<int32_t, 3>> saves = {};  // (store, row, slot): copy the state after it
  std::vector<const Adapter*> adapters = {};       // by sequence; null for none
  std::vector<int32_t> wanted = {};  // by sequence: how many of its last rows the output must have
  Axes axes = {};
  std::vector<Spliced> spliced = {};
  std::vector<Run> atomic = {};  // within a sequence: their rows all attend to each other
};

// The batch of the wanted rows alone, and where each of them was.
struct Narrowed {
  explicit Narrowed(const Batch& whole);
  Narrowed(const Narrowed&) = delete;  // its batch points into it

  Batch batch;
  std::vector<int32_t> rows;

 private:
  // The wanted rows of a run of the whole batch's, numbered as in this one.
  Run part_of(Run run) const;

  std::vector<int32_t> places_;
};

constexpr int kPositionAxis = -1;

// How a program uses a store, which decides what a batch must give for it.
enum class Use { none, positions, encoder_positions, slots };

// Where each sequence's recurrent state is in one store.
struct SlotMapping {
  std::vector<int32_t> slots;  // by sequence
  std::vector<int32_t> saves;  // by row; -1 for none
};

// A few rows that share an adapter.
struct AdaptedRows {
  const Adapter* adapter;
  int first, count;  // in `Frame::adapted_rows`
};

// A program keeps one frame, so its arrays are allocated only for the largest batch so far.
struct Frame {
  explicit Frame(Device& device) : device(device) {}

  Device& device;
  const Batch* batch = nullptr;
  int rows = 0;
  std::vector<Rows> buffers;
  // The rest are filled by `place`.
  std::vector<int32_t> sequences, positions;  // by row
  std::vector<int32_t> last_seen;             // by row: the last position that it attends to
  std::vector<const float*> spliced;          // by row, or null; empty if no row is spliced
  std::vector<int32_t> first_rows;            // by sequence
  std::vector<SlotMapping> slot_mappings;     // by store
  std::vector<int32_t> adapted_rows;
  std::vector<AdaptedRows> adapted;
  mutable std::vector<AttentionPlan> attention_plans;  // by store, made by its first layer

  // Checks every index of the batch that the program will use.
  void place(std::span<const std::shared_ptr<Store>> stores, std::span<const Use> uses);

  // A row's place on an axis. In a batch that has no axes, that is its position.
  int place_of(int row, int axis) const {
    const Axes& axes = batch->axes;
    if (axis == kPositionAxis || !axes.places) return positions[row];
    return axes.places[size_t(row) * axes.count + axis];
  }

  Rows operator[](View view) const {
    return {buffers[view.buffer].data + view.start, buffers[view.buffer].stride, view.width};
  }

  // Calls `body(i)` for each of `count`, on the calling thread alone if sharing would cost more.
  template <class Body>
  void for_each(int count, int floats_each, const Body& body) const {
    constexpr int kFloatsPerItem = 4096;
    const int step = divide_up(kFloatsPerItem, floats_each);
    device.pool.run(divide_up(count, step), [&](int item, int) {
      for (int i = item * step; i < lesser(count, (item + 1) * step); ++i) body(i);
    });
  }

  template <class Body>
  void for_each_row(int floats_per_row, const Body& body) const {
    for_each(rows, floats_per_row, body);
  }

 private:
  void place_tokens(size_t stores);
  void place_runs();
  void check_blocks(int index, const BlockStore& store, Use use) const;
  void map_slots(int index, const SlotStore& store);
  void group_by_adapter();
};

}  // namespace stretto
