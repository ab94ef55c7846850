// Stores a step's keys and values, and shares out its attention among the threads.
#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "check.h"
#include "instructions/instructions.h"

namespace stretto::instructions {
namespace {

// With fewer work items than this for each thread, decoding rows are also split by segment.
constexpr size_t kItemsPerThread = 4;

// One layer's keys and values, as each sequence of a step finds them.
struct Keys {
  PagedLayer layer;
  const CacheKernels& kernels;
  std::vector<const int32_t*> tables = {};
  const int32_t* lengths = nullptr;  // null if each token sees up to itself
};

Keys stored_keys(const Frame& frame, const PagedLayer& layer, CacheType type, int store) {
  Keys keys{layer, frame.device.kernels.cache(type)};
  keys.tables.reserve(frame.batch->tables.size());
  for (const auto& tables : frame.batch->tables) keys.tables.push_back(tables[store].data());
  return keys;
}

void write(const Frame& frame, const Keys& keys, View k, View v) {
  const PagedLayer& layer = keys.layer;
  frame.for_each_row(4 * k.width, [&](int row) {
    const int position = frame.positions[row];
    const int block = keys.tables[frame.sequences[row]][position / kLanes];
    for (int head = 0; head < layer.heads; ++head)
      keys.kernels.store(layer, block, position % kLanes, head, frame[k][row] + head * layer.dim,
                         frame[v][row] + head * layer.dim);
  });
}

// Head by head, so that neighbouring items read the same keys: those of one prompt, or of a prefix
// that sequences share.
std::vector<Queries> cut(const Frame& frame, const Keys& keys, int group) {
  const Batch& batch = *frame.batch;
  const int heads = std::min(group, kMostAttentionRows), tokens = kMostAttentionRows / heads;
  std::vector<Queries> items;
  items.reserve(keys.layer.heads * (batch.counts.size() + frame.rows / tokens));
  for (int kv_head = 0; kv_head < keys.layer.heads; ++kv_head) {
    for (int row = 0, count; row < frame.rows; row += count) {
      const int s = frame.sequences[row], position = frame.positions[row];
      count = std::min(tokens, batch.starts[s] + batch.counts[s] - position);
      for (int head = 0; head < group; head += heads)
        items.push_back({keys.tables[s], row, position, count, kv_head, kv_head * group + head,
                         std::min(heads, group - head), keys.lengths ? keys.lengths[s] : 0});
    }
  }
  return items;
}

void attend_whole(Device& device, const Keys& keys, const Attention& attention,
                  const std::vector<Queries>& items) {
  device.pool.run(int(items.size()), [&](int item, int thread) {
    keys.kernels.attend(attention, items[item], device.scratch(thread));
  });
}

void attend_by_segment(Device& device, const Keys& keys, const Attention& attention,
                       const std::vector<Queries>& items) {
  const auto first_segment = [&](const Queries& item) {
    return window_start(item.position, attention.window) / kSegmentTokens;
  };
  std::vector<int> firsts = {0};  // each item's first piece of work
  for (const Queries& item : items) {
    const int end = item.length ? item.length : item.position + 1;
    firsts.push_back(firsts.back() + divide_up(end, kSegmentTokens) - first_segment(item));
  }
  const size_t floats = items[0].heads * partial_floats(attention.layer.padded_dim);
  auto* partials =
      reinterpret_cast<float*>(device.workspace(firsts.back() * floats * sizeof(float)));
  device.pool.run(firsts.back(), [&](int piece, int thread) {
    const auto i = std::upper_bound(firsts.begin(), firsts.end(), piece) - firsts.begin() - 1;
    // A group's last item may have fewer heads than the first, and its partials lie close together.
    const int nth = piece - firsts[i];
    float* mine = partials + firsts[i] * floats + nth * (floats / items[0].heads * items[i].heads);
    keys.kernels.attend_segment(attention, items[i], first_segment(items[i]) + nth, mine,
                                device.scratch(thread));
  });
  constexpr size_t kFloatsWorthSharing = 16384;
  const int count = int(items.size());
  const int step = firsts.back() * floats < kFloatsWorthSharing ? count : 1;
  device.pool.run(count / step, [&](int item, int) {
    for (int i = item * step; i < (item + 1) * step; ++i)
      keys.kernels.merge_segments(attention, items[i], firsts[i + 1] - firsts[i],
                                  partials + firsts[i] * floats);
  });
}

int group_of(View q, const PagedLayer& layer) { return q.width / (layer.heads * layer.dim); }

void attend(const Frame& frame, const Keys& keys, const Attention& attention, int group) {
  const std::vector<Queries> items = cut(frame, keys, group);
  const size_t threads = frame.device.pool.threads();
  const bool decoding = size_t(frame.rows) == frame.batch->counts.size();
  const bool few = decoding && threads > 1 && items.size() < kItemsPerThread * threads;
  (few ? attend_by_segment : attend_whole)(frame.device, keys, attention, items);
}

// Owns the table behind a `DistanceBias`.
class BiasTable {
 public:
  BiasTable(const Floats& bias, int heads) {
    if (bias.empty()) return;
    check(bias.size() < 1 << 24 && bias.size() % (2 * heads) == size_t(heads),
          "attention: the bias needs an odd number of distances for each head");
    reach_ = int(bias.size()) / heads / 2;
    const int side = reach_ + kSegmentTokens;
    for (int head = 0; head < heads; ++head)
      for (int distance = -side; distance <= side; ++distance)
        table_.push_back(
            std::numbers::log2e_v<float> *
            bias[head * (2 * reach_ + 1) + reach_ + within(distance, -reach_, reach_)]);
  }

  DistanceBias view() const { return {table_.empty() ? nullptr : table_.data(), reach_}; }

 private:
  Floats table_;
  int reach_ = 0;
};

void check_keys(const Program& program, View k, View v, const PagedLayer& layer) {
  const int width = layer.heads * layer.dim;
  check(program.readable(k).width == width && program.readable(v).width == width,
        "attention: the keys and values must be as wide as the layer's state");
}

void check_queries(const Program& program, View out, View q, const PagedLayer& layer) {
  check(program.readable(q).width % (layer.heads * layer.dim) == 0 &&
            program.writable(out).width == q.width,
        "attention: the queries and the output must be a whole number of groups");
}

}  // namespace

void attention(Program& program, View out, View q, View k, View v, int store, int layer,
               float scale, const Floats& bias) {
  const BlockStore& blocks = program.blocks(store, Use::positions);
  const PagedLayer paged = blocks.layer(layer);
  check_keys(program, k, v, paged);
  check_queries(program, out, q, paged);
  program.append([=, &blocks, table = BiasTable(bias, q.width / paged.dim)](const Frame& frame) {
    const Keys keys = stored_keys(frame, paged, blocks.type(), store);
    write(frame, keys, k, v);
    attend(frame, keys, {paged, frame[q], frame[out], scale, blocks.window(), table.view()},
           group_of(q, paged));
  });
}

void encoder_attention(Program& program, View out, View q, View k, View v, int dim, float scale,
                       const Floats& bias) {
  check(dim > 0, "attention: a head needs a dimension");
  const PagedLayer shape = BlockStore::shape(program.readable(k).width / dim, dim, CacheType::f32);
  check_keys(program, k, v, shape);
  check_queries(program, out, q, shape);
  program.require_batch();
  program.append([=, table = BiasTable(bias, q.width / dim)](const Frame& frame) {
    const Batch& batch = *frame.batch;
    for (int start : batch.starts) check(start == 0, "an encoder reads its input whole");
    std::vector<int32_t> blocks(batch.counts.size() + frame.rows / kLanes);
    std::iota(blocks.begin(), blocks.end(), 0);
    Keys keys{shape, frame.device.kernels.cache(CacheType::f32), {}, batch.counts.data()};
    keys.layer.data = frame.device.workspace(blocks.size() * shape.block_bytes);
    const int32_t* next = blocks.data();
    for (int count : batch.counts)
      keys.tables.push_back(std::exchange(next, next + divide_up(count, kLanes)));
    write(frame, keys, k, v);
    attend_whole(frame.device, keys,
                 {keys.layer, frame[q], frame[out], scale, kNoWindow, table.view()},
                 cut(frame, keys, group_of(q, shape)));
  });
}

void remember(Program& program, View k, View v, int store, int layer) {
  const BlockStore& blocks = program.blocks(store, Use::positions);
  const PagedLayer paged = blocks.layer(layer);
  check_keys(program, k, v, paged);
  program.append([=, &blocks](const Frame& frame) {
    write(frame, stored_keys(frame, paged, blocks.type(), store), k, v);
  });
}

void cross_attention(Program& program, View out, View q, int store, int layer, float scale) {
  const BlockStore& blocks = program.blocks(store, Use::encoder_positions);
  const PagedLayer paged = blocks.layer(layer);
  check_queries(program, out, q, paged);
  program.append([=, &blocks](const Frame& frame) {
    Keys keys = stored_keys(frame, paged, blocks.type(), store);
    keys.lengths = frame.batch->encoder_lengths.data();
    attend(frame, keys, {paged, frame[q], frame[out], scale}, group_of(q, paged));
  });
}

}  // namespace stretto::instructions
