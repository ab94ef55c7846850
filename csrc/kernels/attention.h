// Attention over paged keys and values, stored as `E`: float, or float16 in a uint16_t.
// Every query head of a group is served from one read. A position that a row may not see never
// enters its sums, so it may hold anything.
#pragma once

#include "kernels.h"
#include "kernels/tiles.h"

namespace stretto::STRETTO_ISA {

constexpr int kSegmentBlocks = kSegmentTokens / kLanes;

template <class E>
STRETTO_INLINE E* keys_of(const PagedLayer& layer, int block, int head) {
  return reinterpret_cast<E*>(layer.data + block * layer.block_bytes + head * layer.head_bytes);
}

template <class E>
[[gnu::flatten]] void store_position(const PagedLayer& layer, int block, int slot, int head,
                                     const float* k, const float* v) {
  constexpr float kMost = sizeof(E) == 2 ? 65504 : kInfinity;
  const int dim = layer.dim;
  E* keys = keys_of<E>(layer, block, head);
  E* values = keys + dim * kLanes + slot * layer.padded_dim;
  for (int d = 0; d < dim; d += kLanes) {
    E key[kLanes];
    store(key, clamp(load(k + d, dim - d), -kMost, kMost));
    for (int i = 0; i < lesser(kLanes, dim - d); ++i) keys[(d + i) * kLanes + slot] = key[i];
    store(values + d, clamp(load(v + d, dim - d), -kMost, kMost));
  }
}

struct Range {
  int begin, end;
};

// Row r is token r / heads and head r % heads. Scores are in powers of two.
template <class E>
class Attender {
 public:
  struct Scratch {
    float q[kMostAttentionRows * kMostHeadDim];
    float scores[kMostAttentionRows][kSegmentTokens];
    float partials[2][kMostAttentionRows * partial_floats(kMostHeadDim)];
  };
  static_assert(sizeof(Scratch) <= kScratchBytes);

  STRETTO_INLINE Attender(const Attention& attention, const Queries& queries, Scratch& scratch)
      : attention_(attention),
        layer_(attention.layer),
        queries_(queries),
        scratch_(scratch),
        rows_(queries.tokens * queries.heads),
        stride_(partial_floats(layer_.padded_dim)) {
    const F32 scale = splat(attention.scale * kLog2E);
    for (int r = 0; r < rows_; ++r) {
      const float* q = attention.q[queries.row + r / queries.heads] +
                       (queries.first_head + r % queries.heads) * layer_.dim;
      for (int d = 0; d < layer_.dim; d += kLanes)
        store(scratch.q + r * layer_.padded_dim + d, load(q + d, layer_.dim - d) * scale);
    }
  }

  STRETTO_INLINE int begin(int token) const {
    return window_start(queries_.position + token, attention_.window);
  }
  STRETTO_INLINE int end(int token) const {
    return queries_.length ? queries_.length : queries_.position + token + 1;
  }

  // Writes the partials of the rows that see any of the segment, and returns those rows.
  STRETTO_INLINE Range segment(int index, float* partials) {
    start_ = index * kSegmentTokens;
    const int first_block = begin(0) / kLanes, last_block = (end(queries_.tokens - 1) - 1) / kLanes;
    for (int b = 0; b < 2 * kSegmentBlocks; ++b) {
      const int block = within(start_ / kLanes + b, first_block, last_block);
      keys_[b] = keys_of<E>(layer_, queries_.table[block], queries_.kv_head);
    }
    const Range rows = find_visible();
    const int count = rows.end - rows.begin;
    for_each_tile<tile_rows(kTileSpare)>(
        count, [&](int row, auto size) { this->template score<size>(rows.begin + row); });
    for (int r = rows.begin; r < rows.end; ++r) soften(r, partials + r * stride_);
    for_each_tile<tile_rows(kTileSpare)>(count, [&](int row, auto size) {
      // What only some rows of the tile see is added for each alone, before and after the rest.
      const int top = rows.begin + row, bottom = top + size - 1;
      const Range shared = {visible_[bottom].begin, visible_[top].end};
      const auto alone = [&](int r, Range part) {
        if (part.begin < part.end) this->template weigh<1>(r, part, partials);
      };
      for (int r = top; r <= bottom; ++r)
        alone(r, {visible_[r].begin, lesser(shared.begin, visible_[r].end)});
      if (shared.begin < shared.end) this->template weigh<size>(top, shared, partials);
      for (int r = top; r <= bottom; ++r)
        alone(r, {within(shared.end, shared.begin, kSegmentTokens), visible_[r].end});
    });
    return rows;
  }

 private:
  STRETTO_INLINE Range find_visible() {
    Range rows = {rows_, 0};
    for (int token = 0, r = 0; token < queries_.tokens; ++token) {
      const Range seen = {within(begin(token) - start_, 0, kSegmentTokens),
                          within(end(token) - start_, 0, kSegmentTokens)};
      if (seen.begin < seen.end) rows = {lesser(rows.begin, r), r + queries_.heads};
      for (int head = 0; head < queries_.heads; ++head) visible_[r++] = seen;
    }
    return rows;
  }

  STRETTO_INLINE const E* values(int block) const { return keys_[block] + layer_.dim * kLanes; }

  template <int R>
  [[gnu::flatten, gnu::noinline]] void score(int row) {
    const float* q = scratch_.q + row * layer_.padded_dim;
    const int first = visible_[row].begin / kLanes;
    for_each_columns<R>(divide_up(visible_[row + R - 1].end, kLanes) - first, [&](int at, auto C) {
      const int block = first + at;
      F32 tile[R][C] = {};
      const E *keys[C], *ahead[C];
      unroll<C>([&](int c) { keys[c] = keys_[block + c], ahead[c] = values(block + c); });
      accumulate(tile, q, layer_.padded_dim, keys, kLanes, ahead, layer_.dim);
      unroll<R * C>([&](int i) {
        store(scratch_.scores[row + i / C] + (block + i % C) * kLanes, tile[i / C][i % C]);
      });
    });
  }

  // Turns a row's scores into weights, and starts its partial.
  STRETTO_INLINE void soften(int row, float* partial) {
    float* scores = scratch_.scores[row];
    const Range seen = visible_[row];
    const int from = seen.begin / kLanes * kLanes, to = round_up(seen.end, kLanes);
    if (attention_.bias.table) {
      const float* bias = bias_of(row);
      for (int i = from; i < to; i += kLanes) store(scores + i, load(scores + i) + load(bias + i));
    }
    for (int i = from; i < seen.begin; ++i) scores[i] = -kInfinity;
    for (int i = seen.end; i < to; ++i) scores[i] = -kInfinity;
    F32 peaks = load(scores + from), mass{};
    for (int i = from + kLanes; i < to; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_of(peaks);
    for (int i = from; i < to; i += kLanes) {
      const F32 weights = exp2(load(scores + i) - splat(peak));
      store(scores + i, weights);
      mass = mass + weights;
    }
    for (int d = 0; d < layer_.padded_dim; d += kLanes) store(partial + d, F32{});
    partial[layer_.padded_dim] = peak;
    partial[layer_.padded_dim + 1] = sum_of(mass);
  }

  // The row's bias for each position of the segment.
  STRETTO_INLINE const float* bias_of(int row) const {
    const int reach = attention_.bias.reach, side = reach + kSegmentTokens;
    const int head = queries_.first_head + row % queries_.heads;
    const int distance = start_ - (queries_.position + row / queries_.heads);
    return attention_.bias.table + size_t(head) * (2 * side + 1) + side +
           within(distance, -side, reach);
  }

  // Adds the values at some positions of the segment, by their weights.
  template <int R>
  [[gnu::flatten, gnu::noinline]] void weigh(int row, Range positions, float* partials) {
    for_each_columns<R>(layer_.padded_dim / kLanes, [&](int column, auto C) {
      float* sums = partials + row * stride_ + column * kLanes;
      F32 tile[R][C];
      unroll<R * C>(
          [&](int i) { tile[i / C][i % C] = load(sums + i / C * stride_ + i % C * kLanes); });
      for (int at = positions.begin, stop; at < positions.end; at = stop) {
        const int block = at / kLanes;
        stop = lesser(positions.end, (block + 1) * kLanes);
        const E *columns[C], *ahead[C];
        unroll<C>([&](int c) {
          columns[c] = values(block) + at % kLanes * layer_.padded_dim + (column + c) * kLanes;
          ahead[c] = keys_[kSegmentBlocks + block] + (column + c) * kLanes * kLanes;
        });
        accumulate(tile, scratch_.scores[row] + at, kSegmentTokens, columns, layer_.padded_dim,
                   ahead, stop - at);
      }
      unroll<R * C>(
          [&](int i) { store(sums + i / C * stride_ + i % C * kLanes, tile[i / C][i % C]); });
    });
  }

  const Attention& attention_;
  const PagedLayer layer_;
  const Queries queries_;
  Scratch& scratch_;
  const int rows_, stride_;
  int start_ = 0;
  Range visible_[kMostAttentionRows];  // the positions of the segment that each row sees
  const E* keys_[2 * kSegmentBlocks];  // of this segment, and of the next to fetch ahead
};

STRETTO_INLINE void merge(float* total, const float* next, int padded_dim) {
  const float peak = total[padded_dim], next_peak = next[padded_dim];
  const float lower = exp2(splat(-__builtin_fabsf(peak - next_peak))).part[0][0];
  const float kept = peak < next_peak ? lower : 1, added = peak < next_peak ? 1 : lower;
  for (int d = 0; d < padded_dim; d += kLanes)
    store(total + d, fma(load(next + d), splat(added), load(total + d) * splat(kept)));
  total[padded_dim] = peak < next_peak ? next_peak : peak;
  total[padded_dim + 1] = total[padded_dim + 1] * kept + next[padded_dim + 1] * added;
}

STRETTO_INLINE void finish_rows(const Attention& attention, const Queries& queries,
                                const float* total) {
  const int dim = attention.layer.dim, padded_dim = attention.layer.padded_dim;
  for (int token = 0; token < queries.tokens; ++token) {
    for (int head = 0; head < queries.heads; ++head, total += partial_floats(padded_dim)) {
      float* out = attention.out[queries.row + token] + (queries.first_head + head) * dim;
      const F32 inverse = splat(1 / total[padded_dim + 1]);
      for (int d = 0; d < dim; d += kLanes) store(out + d, load(total + d) * inverse, dim - d);
    }
  }
}

template <class E>
[[gnu::flatten]] void attend(const Attention& attention, const Queries& queries, void* memory) {
  auto& scratch = *static_cast<typename Attender<E>::Scratch*>(memory);
  auto& [total, next] = scratch.partials;
  const int padded_dim = attention.layer.padded_dim, stride = partial_floats(padded_dim);
  Attender<E> attender(attention, queries, scratch);
  const int end = attender.end(queries.tokens - 1);
  int segment = attender.begin(0) / kSegmentTokens;
  for (int begun = attender.segment(segment, total).end; ++segment * kSegmentTokens < end;) {
    const Range rows = attender.segment(segment, next);
    for (int r = rows.begin; r < rows.end; ++r) {
      if (r < begun)
        merge(total + r * stride, next + r * stride, padded_dim);
      else
        std::memcpy(total + r * stride, next + r * stride, stride * sizeof(float));
    }
    begun = rows.end;
  }
  finish_rows(attention, queries, total);
}

template <class E>
[[gnu::flatten]] void attend_segment(const Attention& attention, const Queries& queries,
                                     int segment, float* partials, void* memory) {
  Attender<E>(attention, queries, *static_cast<typename Attender<E>::Scratch*>(memory))
      .segment(segment, partials);
}

[[gnu::flatten]] inline void merge_segments(const Attention& attention, const Queries& queries,
                                            int segments, float* partials) {
  const int padded_dim = attention.layer.padded_dim;
  const size_t stride = partial_floats(padded_dim);
  for (int s = 1; s < segments; ++s)
    for (int r = 0; r < queries.heads; ++r)
      merge(partials + r * stride, partials + (s * queries.heads + r) * stride, padded_dim);
  finish_rows(attention, queries, partials);
}

}  // namespace stretto::STRETTO_ISA
