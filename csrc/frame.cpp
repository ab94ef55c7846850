#include "frame.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "check.h"

namespace stretto {

Narrowed::Narrowed(const Batch& whole) {
  for (size_t s = 0, end = 0; s < whole.starts.size(); ++s) {
    const int count = whole.wanted[s];
    end += whole.counts[s];
    if (count == 0) continue;
    for (size_t row = end - count; row < end; ++row) {
      rows.push_back(int32_t(row));
      batch.token_ids.push_back(whole.token_ids[row]);
    }
    batch.starts.push_back(whole.starts[s] + whole.counts[s] - count);
    batch.counts.push_back(count);
    batch.tables.push_back(whole.tables[s]);
    if (s < whole.encoder_lengths.size()) batch.encoder_lengths.push_back(whole.encoder_lengths[s]);
    if (!whole.adapters.empty()) batch.adapters.push_back(whole.adapters[s]);
  }
  if (const Axes& axes = whole.axes; axes.places) {
    for (size_t row : rows)
      std::copy_n(axes.places + row * axes.count, axes.count, std::back_inserter(places_));
    batch.axes = {places_.data(), int(rows.size()), axes.count};
  }
  // A run may cross from one sequence to the next, and so have gaps here.
  for (const auto& [run, values] : whole.spliced) {
    const auto [first, count] = part_of(run);
    for (int row = first; row < first + count; ++row)
      batch.spliced.push_back(
          {{row, 1}, {values[rows[row] - run.first], values.stride, values.width}});
  }
  for (const Run& run : whole.atomic)
    if (const Run part = part_of(run); part.count > 0) batch.atomic.push_back(part);
}

Run Narrowed::part_of(Run run) const {
  const auto first = std::lower_bound(rows.begin(), rows.end(), run.first);
  const auto end = std::lower_bound(first, rows.end(), run.first + run.count);
  return {int(first - rows.begin()), int(end - first)};
}

void Frame::place(std::span<const std::shared_ptr<Store>> stores, std::span<const Use> uses) {
  place_tokens(stores.size());
  place_runs();
  slot_mappings.resize(stores.size());
  attention_plans.resize(stores.size());
  for (AttentionPlan& plan : attention_plans) plan.forget();
  for (int i = 0; i < int(stores.size()); ++i) {
    if (uses[i] == Use::slots)
      map_slots(i, static_cast<const SlotStore&>(*stores[i]));
    else if (uses[i] != Use::none)
      check_blocks(i, static_cast<const BlockStore&>(*stores[i]), uses[i]);
  }
  for (const auto& [store, row, slot] : batch->saves) {
    check(size_t(store) < uses.size() && uses[store] == Use::slots, "a save's store has no slots");
    check(row >= 0 && row < rows, "a save's row is not in the batch");
    check(slot >= 0 && slot < stores[store]->capacity(), "a slot is not in its store");
    slot_mappings[store].saves[row] = slot;
  }
  group_by_adapter();
}

void Frame::place_tokens(size_t stores) {
  constexpr int kMostPositions = 1 << 29;
  const size_t count = batch->starts.size();
  check(batch->counts.size() == count && batch->tables.size() == count,
        "each sequence needs a start, a count and tables");
  check(batch->wanted.empty() || batch->wanted.size() == count,
        "each sequence needs a count of wanted rows, or none does");
  sequences.clear();
  positions.clear();
  first_rows.clear();
  for (size_t s = 0; s < count; ++s) {
    const int start = batch->starts[s], tokens = batch->counts[s];
    check(start >= 0 && start < kMostPositions, "a position is out of range");
    check(tokens > 0 && tokens <= rows - int(positions.size()),
          "the counts must add up to the rows");
    check(batch->tables[s].size() == stores, "a sequence needs a table for each store");
    check(batch->wanted.empty() || (batch->wanted[s] >= 0 && batch->wanted[s] <= tokens),
          "a wanted row is not in its sequence");
    first_rows.push_back(int32_t(positions.size()));
    sequences.insert(sequences.end(), tokens, int32_t(s));
    for (int i = 0; i < tokens; ++i) positions.push_back(start + i);
  }
  check(positions.size() == size_t(rows) && batch->token_ids.size() == size_t(rows),
        "the counts must add up to the rows");
  check(!batch->axes.places || batch->axes.rows == rows, "each row needs its place on the axes");
}

void Frame::place_runs() {
  const auto in_batch = [&](Run run) {
    return run.first >= 0 && run.count >= 0 && run.count <= rows - run.first;
  };
  spliced.assign(batch->spliced.empty() ? 0 : rows, nullptr);
  for (const auto& [run, values] : batch->spliced) {
    check(in_batch(run), "a spliced row is not in the batch");
    for (int i = 0; i < run.count; ++i)
      check(!std::exchange(spliced[run.first + i], values[i]), "two spliced runs overlap");
  }
  // Attention relies on a later row never seeing less far than an earlier one.
  last_seen.assign(rows, -1);
  for (const Run& run : batch->atomic) {
    check(in_batch(run) && run.count > 0, "an atomic run is not in the batch");
    const int last = run.first + run.count - 1;
    check(sequences[run.first] == sequences[last], "an atomic run must lie within one sequence");
    for (int row = run.first; row <= last; ++row)
      check(std::exchange(last_seen[row], positions[last]) < 0, "two atomic runs overlap");
  }
  for (int row = 0; row < rows; ++row) last_seen[row] = std::max(last_seen[row], positions[row]);
}

void Frame::check_blocks(int index, const BlockStore& store, Use use) const {
  const bool own = use == Use::positions;
  check(own || batch->encoder_lengths.size() == batch->starts.size(),
        "each sequence needs its encoder's length");
  for (size_t s = 0; s < batch->starts.size(); ++s) {
    const std::vector<int32_t>& table = batch->tables[s][index];
    const int begin = own ? window_start(batch->starts[s], store.window()) : 0;
    const int end = own ? batch->starts[s] + batch->counts[s] : batch->encoder_lengths[s];
    check(end > 0 && end < kNoWindow, "an encoder's length is out of range");
    check(table.size() * kLanes >= size_t(end), "a table is too short");
    for (int i = begin / kLanes; i < divide_up(end, kLanes); ++i)
      check(table[i] >= 0 && table[i] < store.capacity(), "a block is not in its store");
  }
}

void Frame::map_slots(int index, const SlotStore& store) {
  SlotMapping& mapping = slot_mappings[index];
  mapping.slots.clear();
  mapping.saves.assign(rows, -1);
  for (const auto& tables : batch->tables) {
    const std::vector<int32_t>& table = tables[index];
    check(table.empty() || (table[0] >= 0 && table[0] < store.capacity()),
          "a slot is not in its store");
    mapping.slots.push_back(table.empty() ? store.scratch_slot() : table[0]);
  }
}

void Frame::group_by_adapter() {
  const auto& adapters = batch->adapters;
  check(adapters.empty() || adapters.size() == batch->starts.size(),
        "each sequence needs an adapter, or none does");
  adapted_rows.clear();
  adapted.clear();
  for (int row = 0; row < rows && !adapters.empty(); ++row)
    if (adapters[sequences[row]]) adapted_rows.push_back(row);
  const auto adapter_of = [&](int row) { return adapters[sequences[row]]; };
  std::stable_sort(adapted_rows.begin(), adapted_rows.end(),
                   [&](int a, int b) { return std::less<>{}(adapter_of(a), adapter_of(b)); });
  for (int i = 0; i < int(adapted_rows.size()); ++i) {
    const Adapter* adapter = adapter_of(adapted_rows[i]);
    if (adapted.empty() || adapted.back().adapter != adapter ||
        adapted.back().count == kMostLowRankRows)
      adapted.push_back({adapter, i, 0});
    ++adapted.back().count;
  }
}

}  // namespace stretto
