// Causal attention over paged keys and values, stored as `E`: float, or float16 in a uint16_t.
// Every query head of a group is served from one read. A position that a row may not see never
// enters its sums, so it may hold anything.
#pragma once

#include "kernels.h"
#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

constexpr int kSegmentBlocks = kSegmentTokens / kLanes;
constexpr int kAttentionSpare = 2;  // registers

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

// tile[r][c] += a[r][i] * b[c][i], for each i in order. It fetches `ahead[c]` at the same pace.
template <int R, int C, class E>
STRETTO_INLINE void accumulate(F32 (&tile)[R][C], const float* a, size_t a_stride,
                               const E* const (&b)[C], size_t b_stride, const E* const (&ahead)[C],
                               int depth) {
#pragma GCC unroll 2
  for (int i = 0; i < depth; ++i) {
    F32 columns[C];
    unroll<C>([&](int c) {
      columns[c] = load(b[c] + i * b_stride);
      __builtin_prefetch(ahead[c] + i * kLanes, 0, 2);
    });
    unroll<R>([&](int r) {
      const F32 x = splat(a[r * a_stride + i]);
      unroll<C>([&](int c) { tile[r][c] = fma(x, columns[c], tile[r][c]); });
    });
  }
}

// Calls `body(first column, constant width)` with the widest tiles that `R` rows leave room for.
template <int R, class Body>
STRETTO_INLINE void for_each_columns(int columns, Body body) {
  constexpr int C = fits(R, 4, kAttentionSpare) ? 4 : fits(R, 2, kAttentionSpare) ? 2 : 1;
  int column = 0;
  for (; column + C <= columns; column += C) body(column, std::integral_constant<int, C>{});
  if constexpr (C > 1)
    for (; column < columns; ++column) body(column, std::integral_constant<int, 1>{});
}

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
      : layer_(attention.layer),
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

  // Writes the partials of the rows that can see the segment, and returns the first of those.
  STRETTO_INLINE int segment(int index, float* partials) {
    start_ = index * kSegmentTokens;
    const int last_block = (queries_.position + queries_.tokens - 1) / kLanes;
    for (int b = 0; b < 2 * kSegmentBlocks; ++b) {
      const int block = queries_.table[lesser(start_ / kLanes + b, last_block)];
      keys_[b] = keys_of<E>(layer_, block, queries_.kv_head);
    }
    const int first =
        start_ > queries_.position ? (start_ - queries_.position) * queries_.heads : 0;
    for_each_tile<tile_rows(kAttentionSpare)>(
        rows_ - first, [&](int row, auto size) { this->template score<size>(first + row); });
    for (int r = first; r < rows_; ++r) soften(r, partials + r * stride_);
    for_each_tile<tile_rows(kAttentionSpare)>(rows_ - first, [&](int row, auto size) {
      const int top = first + row, shared = visible(top);
      this->template weigh<size>(top, 0, shared, partials);
      if (visible(top + size - 1) == shared) return;
      for (int r = top; r < top + size; ++r)
        if (visible(r) > shared) this->template weigh<1>(r, shared, visible(r), partials);
    });
    return first;
  }

 private:
  // How many of the segment's positions a row sees.
  STRETTO_INLINE int visible(int row) const {
    if (queries_.position + 1 - start_ >= kSegmentTokens) return kSegmentTokens;
    return lesser(kSegmentTokens, queries_.position + row / queries_.heads + 1 - start_);
  }

  STRETTO_INLINE const E* values(int block) const { return keys_[block] + layer_.dim * kLanes; }

  template <int R>
  [[gnu::flatten, gnu::noinline]] void score(int row) {
    const float* q = scratch_.q + row * layer_.padded_dim;
    for_each_columns<R>(divide_up(visible(row + R - 1), kLanes), [&](int block, auto C) {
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
    const int count = visible(row), padded = round_up(count, kLanes);
    for (int i = count; i < padded; ++i) scores[i] = -kInfinity;
    F32 peaks = load(scores), mass{};
    for (int i = kLanes; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_of(peaks);
    for (int i = 0; i < padded; i += kLanes) {
      const F32 weights = exp2(load(scores + i) - splat(peak));
      store(scores + i, weights);
      mass = mass + weights;
    }
    partial[layer_.padded_dim] = peak;
    partial[layer_.padded_dim + 1] = sum_of(mass);
  }

  // Adds the values at positions `from` to `to` of the segment, by their weights.
  template <int R>
  [[gnu::flatten, gnu::noinline]] void weigh(int row, int from, int to, float* partials) {
    for_each_columns<R>(layer_.padded_dim / kLanes, [&](int column, auto C) {
      float* sums = partials + row * stride_ + column * kLanes;
      F32 tile[R][C] = {};
      if (from > 0)
        unroll<R * C>(
            [&](int i) { tile[i / C][i % C] = load(sums + i / C * stride_ + i % C * kLanes); });
      for (int at = from, end; at < to; at = end) {
        const int block = at / kLanes;
        end = lesser(to, (block + 1) * kLanes);
        const E *columns[C], *ahead[C];
        unroll<C>([&](int c) {
          columns[c] = values(block) + at % kLanes * layer_.padded_dim + (column + c) * kLanes;
          ahead[c] = keys_[kSegmentBlocks + block] + (column + c) * kLanes * kLanes;
        });
        accumulate(tile, scratch_.scores[row] + at, kSegmentTokens, columns, layer_.padded_dim,
                   ahead, end - at);
      }
      unroll<R * C>(
          [&](int i) { store(sums + i / C * stride_ + i % C * kLanes, tile[i / C][i % C]); });
    });
  }

  const PagedLayer layer_;
  const Queries queries_;
  Scratch& scratch_;
  const int rows_, stride_;
  int start_ = 0;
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
  const int rows = queries.tokens * queries.heads;
  Attender<E> attender(attention, queries, scratch);
  for (int s = 0; s * kSegmentTokens < queries.position + queries.tokens; ++s) {
    const int first = attender.segment(s, s == 0 ? total : next);
    for (int r = first; s > 0 && r < rows; ++r)
      merge(total + r * stride, next + r * stride, padded_dim);
  }
  finish_rows(attention, queries, total);
}

template <class E>
[[gnu::flatten]] void attend_segment(const Attention& attention, const Queries& queries,
                                     int segment, float* partials, void* memory) {
  const size_t floats = queries.heads * partial_floats(attention.layer.padded_dim);
  Attender<E>(attention, queries, *static_cast<typename Attender<E>::Scratch*>(memory))
      .segment(segment, partials + segment * floats);
}

[[gnu::flatten]] inline void merge_segments(const Attention& attention, const Queries& queries,
                                            float* partials) {
  const int padded_dim = attention.layer.padded_dim;
  const size_t stride = partial_floats(padded_dim);
  for (int s = 1; s * kSegmentTokens <= queries.position; ++s)
    for (int r = 0; r < queries.heads; ++r)
      merge(partials + r * stride, partials + (s * queries.heads + r) * stride, padded_dim);
  finish_rows(attention, queries, partials);
}

}  // namespace stretto::STRETTO_ISA
