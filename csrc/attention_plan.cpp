#include "attention_plan.h"

#include <algorithm>

namespace stretto {
namespace {

constexpr int kItemsPerThread = 4;
// With this many rows to a read, attention is bound by arithmetic and no longer by memory.
constexpr int kEnoughRows = 12;
constexpr size_t kMostPartialBytes = 64 << 20;

// The segments that every token of a span sees, each known by its first block. That only guides
// who is bundled with whom: the kernel compares all the blocks before it shares a read.
class Prefix {
 public:
  Prefix(const Span& span, int window)
      : table_(span.table),
        begin_(span.length
                   ? 0
                   : divide_up(window_start(span.start + span.count - 1, window), kSegmentTokens)),
        end_(span.length ? divide_up(span.length, kSegmentTokens) : span.start / kSegmentTokens) {}

  // As in a dictionary, so that those with the most in common are neighbours.
  bool operator<(const Prefix& other) const {
    if (begin_ != other.begin_) return begin_ < other.begin_;
    for (int segment = begin_; segment < std::min(end_, other.end_); ++segment)
      if (block(segment) != other.block(segment)) return block(segment) < other.block(segment);
    return end_ < other.end_;
  }

  bool overlaps(const Prefix& other) const {
    const int segment = std::max(begin_, other.begin_);
    return segment < std::min(end_, other.end_) && block(segment) == other.block(segment);
  }

 private:
  int32_t block(int segment) const { return table_[segment * kSegmentBlocks]; }

  const int32_t* table_;
  int begin_, end_;
};

size_t bytes_per_partial(const PagedLayer& layer) {
  return sizeof(float) * layer.heads * partial_floats(layer.padded_dim);
}

size_t cost_of(std::span<const Query> queries) {
  size_t positions = 0;
  for (const Query& query : queries) positions += query.end - query.begin;
  return positions;
}

}  // namespace

void AttentionPlan::make(std::vector<Span> spans, const PagedLayer& layer, int window, int group,
                         int threads) {
  group_ = group;
  queries.clear();
  bundles.clear();
  const size_t items = threads > 1 ? kItemsPerThread * threads : 1;

  const auto few_rows = [&](const Span& span) {
    return span.count == 1 || size_t(span.count) * group <= kMostAttentionRows / 4;
  };
  const auto prompts = std::partition(spans.begin(), spans.end(), few_rows);
  std::sort(spans.begin(), prompts,
            [&](const Span& a, const Span& b) { return Prefix(a, window) < Prefix(b, window); });
  for (auto span = spans.begin(); span != prompts;) {
    const int first = int(queries.size());
    do add_queries(*span++, window);
    while (span != prompts && Prefix(span[-1], window).overlaps(Prefix(*span, window)));
    add_bundles(first, kMostAttentionRows);
  }

  // A prompt's bundles shrink until there are enough for every thread.
  size_t rows = 0;
  for (const Span& span : spans) rows += size_t(span.count) * group * layer.heads;
  const int most_rows = int(within<size_t>(rows / items, kEnoughRows, kMostAttentionRows));
  for (auto span = prompts; span != spans.end(); ++span) {
    const int first = int(queries.size());
    add_queries(*span, window);
    add_bundles(first, most_rows / kEnoughRows * kEnoughRows);
  }

  cut_pieces(divide_up<size_t>(items, layer.heads), kMostPartialBytes / bytes_per_partial(layer));
}

size_t AttentionPlan::partial_bytes(const PagedLayer& layer) const {
  return partials * bytes_per_partial(layer);
}

void AttentionPlan::add_queries(const Span& span, int window) {
  for (int token = 0; token < span.count; ++token) {
    const int position = span.start + token;
    const int begin = span.length ? 0 : window_start(position, window);
    const int last = span.last_seen ? span.last_seen[token] : position;
    const int end = span.length ? span.length : last + 1;
    for (int head = 0; head < group_; ++head)
      queries.push_back({span.table, span.row + token, head, position, begin, end});
  }
}

// Takes the queries from `first` on.
void AttentionPlan::add_bundles(int first, int most_rows) {
  for (const int end = int(queries.size()); first < end; first += most_rows) {
    Bundle bundle = {first, std::min(most_rows, end - first), kNoWindow, 0};
    for (const Query& query : queries_of(bundle)) {
      bundle.first_segment = std::min(bundle.first_segment, query.begin / kSegmentTokens);
      bundle.end_segment = std::max(bundle.end_segment, divide_up(query.end, kSegmentTokens));
    }
    bundles.push_back(bundle);
  }
}

// A bundle that is too large a part of the whole is cut into its segments.
void AttentionPlan::cut_pieces(size_t least_pieces, size_t most_partials) {
  pieces.clear();
  partials = 0;
  const size_t most_cost = cost_of(queries) / least_pieces;
  for (int b = 0; b < int(bundles.size()); ++b) {
    Bundle& bundle = bundles[b];
    const size_t segments = bundle.end_segment - bundle.first_segment;
    if (segments == 1 || cost_of(queries_of(bundle)) <= most_cost ||
        partials + segments * bundle.count > most_partials) {
      pieces.push_back({b, kWhole});
      continue;
    }
    bundle.partials = partials;
    partials += int(segments) * bundle.count;
    for (int s = bundle.first_segment; s < bundle.end_segment; ++s) pieces.push_back({b, s});
  }
}

std::span<const Query> AttentionPlan::queries_of(const Bundle& bundle) const {
  return std::span(queries).subspan(bundle.first, bundle.count);
}

}  // namespace stretto
