// Stores a step's keys and values, and shares out its attention among the threads.
#include <algorithm>

#include "check.h"
#include "instructions/instructions.h"

namespace stretto::instructions {
namespace {

// With fewer work items than this for each thread, decoding rows are also split by segment.
constexpr size_t kItemsPerThread = 4;

struct PagedAttention {
  View out, q, k, v;
  int store;
  PagedLayer layer;
  Format format;
  float scale;

  void operator()(const Frame& frame) const {
    const Kernels& all = frame.device.kernels;
    const CacheKernels& kernels = format == Format::f16 ? all.f16_cache : all.f32_cache;
    write(frame, kernels);
    const Attention attention{layer, frame[q], frame[out], scale};
    const std::vector<Queries> items = cut(frame);
    Pool& pool = frame.device.pool;
    const bool decoding = size_t(frame.rows) == frame.batch.counts.size();
    if (decoding && pool.threads() > 1 && items.size() < kItemsPerThread * pool.threads())
      return attend_by_segment(frame.device, kernels, attention, items);
    pool.run(int(items.size()), [&](int item, int thread) {
      kernels.attend(attention, items[item], frame.device.scratch(thread));
    });
  }

  void write(const Frame& frame, const CacheKernels& kernels) const {
    frame.for_each_row(4 * k.width, [&](int row) {
      const int position = frame.positions[row];
      const int block = frame.batch.tables[frame.sequences[row]][store][position / kLanes];
      for (int head = 0; head < layer.heads; ++head)
        kernels.store(layer, block, position % kLanes, head, frame[k][row] + head * layer.dim,
                      frame[v][row] + head * layer.dim);
    });
  }

  // Head by head, so that neighbouring items read the same keys: those of one prompt, or of a
  // prefix that sequences share.
  std::vector<Queries> cut(const Frame& frame) const {
    const Batch& batch = frame.batch;
    const int group = q.width / k.width, heads = std::min(group, kMostAttentionRows);
    const int tokens = kMostAttentionRows / heads;
    std::vector<Queries> items;
    items.reserve(layer.heads * (batch.counts.size() + frame.rows / tokens));
    for (int kv_head = 0; kv_head < layer.heads; ++kv_head) {
      for (int row = 0, count; row < frame.rows; row += count) {
        const int sequence = frame.sequences[row], position = frame.positions[row];
        count = std::min(tokens, batch.starts[sequence] + batch.counts[sequence] - position);
        for (int head = 0; head < group; head += heads)
          items.push_back({batch.tables[sequence][store].data(), row, position, count, kv_head,
                           kv_head * group + head, std::min(heads, group - head)});
      }
    }
    return items;
  }

  static void attend_by_segment(Device& device, const CacheKernels& kernels,
                                const Attention& attention, const std::vector<Queries>& items) {
    std::vector<int> firsts(items.size() + 1);  // each item's first piece of work
    for (size_t i = 0; i < items.size(); ++i)
      firsts[i + 1] = firsts[i] + items[i].position / kSegmentTokens + 1;
    const size_t floats = items[0].heads * partial_floats(attention.layer.padded_dim);
    auto* partials =
        reinterpret_cast<float*>(device.workspace(firsts.back() * floats * sizeof(float)));
    device.pool.run(firsts.back(), [&](int piece, int thread) {
      const auto i = std::upper_bound(firsts.begin(), firsts.end(), piece) - firsts.begin() - 1;
      kernels.attend_segment(attention, items[i], piece - firsts[i], partials + firsts[i] * floats,
                             device.scratch(thread));
    });
    constexpr size_t kFloatsWorthSharing = 16384;
    const int count = int(items.size());
    const int step = firsts.back() * floats < kFloatsWorthSharing ? count : 1;
    device.pool.run(count / step, [&](int item, int) {
      for (int i = item * step; i < (item + 1) * step; ++i)
        kernels.merge_segments(attention, items[i], partials + firsts[i] * floats);
    });
  }
};

}  // namespace

void attention(Program& program, View out, View q, View k, View v, int store, int layer,
               float scale) {
  const PagedLayer paged = program.store(store).layer(layer);
  const int width = paged.heads * paged.dim;
  check(program.readable(k).width == width && program.readable(v).width == width,
        "attention: the keys and values must be as wide as the layer's state");
  check(program.readable(q).width % width == 0 && program.writable(out).width == q.width,
        "attention: the queries and the output must be a whole number of groups");
  program.require_batch();
  program.append(PagedAttention{out, q, k, v, store, paged, program.store(store).format(), scale});
}

}  // namespace stretto::instructions
