#include "frame.h"

#include <algorithm>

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
}

void Frame::place(std::span<const std::shared_ptr<Store>> stores, std::span<const Use> uses) {
  place_tokens(stores.size());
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
