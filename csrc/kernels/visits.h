// The order in which a work item reads the cache, and fetching what comes next ahead of time.
#pragma once

#include "kernels/cache.h"

namespace stretto::STRETTO_ISA {

struct Range {
  int begin, end;

  STRETTO_INLINE int size() const { return end - begin; }
  STRETTO_INLINE bool empty() const { return begin >= end; }
  STRETTO_INLINE bool operator==(const Range& other) const {
    return begin == other.begin && end == other.end;
  }
};

// Counted from the segment's start.
STRETTO_INLINE Range seen_by(const Query& query, int segment) {
  const int start = segment * kSegmentTokens;
  return {within(query.begin - start, 0, kSegmentTokens),
          within(query.end - start, 0, kSegmentTokens)};
}

STRETTO_INLINE Range blocks_of(Range positions) {
  return {positions.begin / kLanes, divide_up(positions.end, kLanes)};
}

// Neighbouring queries that find one segment in the same blocks, and so read it together. Neither
// end of what they see of it ever falls from one to the next.
struct Visit {
  int segment;
  Range rows = {}, blocks = {};
  char* heads[kSegmentBlocks] = {};  // set only for `blocks`
};

STRETTO_INLINE bool reads_with(const Query& query, const Query& before, int segment) {
  const Range seen = seen_by(query, segment);
  if (query.table == before.table) return !seen.empty();
  if (!(seen == seen_by(before, segment))) return false;
  const int first = segment * kSegmentBlocks;
  for (int b = blocks_of(seen).begin; b < blocks_of(seen).end; ++b)
    if (query.table[first + b] != before.table[first + b]) return false;
  return true;
}

// The first from this row of this segment on. It has no rows if the item has no more.
[[gnu::flatten, gnu::noinline]] inline Visit find_visit(const PagedLayer& layer,
                                                        const Queries& item, int segment, int row) {
  const Query* queries = item.queries;
  for (; segment < item.end_segment; ++segment, row = 0) {
    while (row < item.count && seen_by(queries[row], segment).empty()) ++row;
    if (row == item.count) continue;
    const int first = blocks_of(seen_by(queries[row], segment)).begin;
    Visit visit = {segment, {row, row}, {first, first}};
    do {
      const int32_t* table = queries[row].table + segment * kSegmentBlocks;
      const int end = seen_by(queries[row], segment).end;
      for (int& b = visit.blocks.end; b * kLanes < end; ++b)
        visit.heads[b] = head_of(layer, table[b], item.kv_head);
    } while (++row < item.count && reads_with(queries[row], queries[row - 1], segment));
    visit.rows.end = row;
    return visit;
  }
  return {segment};
}

// Fetches a visit's blocks evenly over the work before it, so that reading overlaps computing
// however many rows there are.
class Fetcher {
 public:
  Fetcher() = default;
  STRETTO_INLINE Fetcher(const Visit& visit, size_t head_bytes, int work)
      : head_(visit.heads + visit.blocks.begin),
        head_lines_(int(divide_up<size_t>(head_bytes, kCacheLine))),
        left_(visit.blocks.size() * head_lines_),
        pace_(divide_up(left_ * kParts, work)) {}

  STRETTO_INLINE void advance(int work) {
    owed_ += work * pace_;
    int lines = lesser(owed_ / kParts, left_);
    owed_ %= kParts;
    left_ -= lines;
    while (lines > 0) {
      const int count = lesser(lines, head_lines_ - line_);
      const char* from = *head_ + line_ * kCacheLine;
      for (int i = 0; i < count; ++i) __builtin_prefetch(from + i * kCacheLine, 0, 2);
      lines -= count;
      line_ += count;
      if (line_ == head_lines_) line_ = 0, ++head_;
    }
  }

 private:
  static constexpr int kParts = 16;  // of a line, in which the pace and what is owed are counted

  char* const* head_ = nullptr;
  int head_lines_ = 0, left_ = 0, pace_ = 0, line_ = 0, owed_ = 0;
};

}  // namespace stretto::STRETTO_ISA
