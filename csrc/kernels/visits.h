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

// Goes through an item's visits: neighbouring queries that find one segment in the same blocks, and
// so read it together. Neither end of what they see of it ever falls from one query to the next.
class Visit {
 public:
  STRETTO_INLINE Visit(const PagedLayer& layer, const Queries& item) : layer_(layer) {
    start(item);
  }

  STRETTO_INLINE void start(const Queries& item) {
    item_ = &item;
    segment = item.first_segment;
    rows = blocks = {0, 0};
  }

  // Returns false if there are no more.
  [[gnu::flatten, gnu::noinline]] bool advance() {
    const Query* queries = item_->queries;
    const int count = item_->count;
    for (int row = rows.end; segment < item_->end_segment; ++segment, row = 0) {
      while (row < count && seen_by(queries[row], segment).empty()) ++row;
      if (row == count) continue;
      const int top = row, first = blocks_of(seen_by(queries[row], segment)).begin;
      int block = first;
      do {
        const Query& query = queries[row = last_alike(row)];
        const int32_t* table = query.table + segment * kSegmentBlocks;
        for (const int end = seen_by(query, segment).end; block * kLanes < end; ++block)
          heads[block] = head_of(layer_, table[block], item_->kv_head);
      } while (++row < count && reads_with(queries[row], queries[row - 1]));
      rows = {top, row};
      blocks = {first, block};
      return true;
    }
    return false;
  }

  int segment;
  Range rows, blocks;
  char* heads[kSegmentBlocks];  // set only for `blocks`

 private:
  // Skips the rest of a prompt's bundle, or else of a token's heads.
  STRETTO_INLINE int last_alike(int row) const {
    const Query *queries = item_->queries, &last = queries[item_->count - 1];
    if (queries[row].table == last.table && !seen_by(last, segment).empty())
      return item_->count - 1;
    while (row + 1 < item_->count && queries[row + 1].row == queries[row].row) ++row;
    return row;
  }

  STRETTO_INLINE bool reads_with(const Query& query, const Query& before) const {
    const Range seen = seen_by(query, segment);
    if (query.table == before.table) return !seen.empty();
    if (!(seen == seen_by(before, segment))) return false;
    const int first = segment * kSegmentBlocks;
    for (int b = blocks_of(seen).begin; b < blocks_of(seen).end; ++b)
      if (query.table[first + b] != before.table[first + b]) return false;
    return true;
  }

  const PagedLayer& layer_;
  const Queries* item_;
};

// Stays a segment ahead of the work, through an item and into the next. It hands the fetching out
// in small parts, so that reading overlaps computing however many rows there are.
class Fetcher {
 public:
  struct Part {
    const char* from;
    size_t bytes;
  };

  // `begun` is where the thread's last fetcher took the next item to begin. It is only a hint.
  STRETTO_INLINE Fetcher(const PagedLayer& layer, const Queries& item, const Queries& next,
                         const char*& begun)
      : visit_(layer, item),
        next_(&next),
        begun_(begun),
        head_bytes_(layer.head_bytes),
        left_{layer.data, 0} {
    while (found_ < kLead && visit_.advance()) queue();
    if (found_ > 0 && queue_[0] == begun) taken_ = lesser(found_, kLead);
  }

  // Before a visit to so many blocks, for each of which so many vectors will be loaded.
  STRETTO_INLINE void begin(int blocks, int vectors) {
    catch_up();
    due_ += blocks;
    find();
    pace_ = divide_up<size_t>(head_bytes_ * kLanes, vectors);
  }

  // What to fetch while loading so many vectors. It calls nothing, which would spill their tile.
  STRETTO_INLINE Part take(int vectors) {
    if (left_.bytes == 0) {
      if (taken_ >= lesser(due_, found_)) return left_;
      left_ = {queue_[taken_++ % kQueue], head_bytes_};
    }
    const Part part = {left_.from, lesser(vectors / kLanes * pace_, left_.bytes)};
    left_ = {part.from + part.bytes, left_.bytes - part.bytes};
    return part;
  }

  // Fetches at once whatever is overdue.
  STRETTO_INLINE void catch_up() {
    for (find();; left_ = {queue_[taken_++ % kQueue], head_bytes_}) {
      for (size_t at = 0; at < left_.bytes; at += kCacheLine)
        __builtin_prefetch(left_.from + at, 0, 2);
      left_.bytes = 0;
      if (taken_ >= lesser(due_, found_)) return;
    }
  }

 private:
  static constexpr unsigned kLead = kSegmentBlocks, kQueue = 2 * kSegmentBlocks;

  STRETTO_INLINE void find() {
    while (found_ < due_) {
      if (visit_.advance()) {
        if (found_ == own_) begun_ = visit_.heads[visit_.blocks.begin];
        queue();
      } else if (next_) {
        visit_.start(*next_);
        next_ = nullptr;
        own_ = found_;
      } else {
        return;
      }
    }
  }

  STRETTO_INLINE void queue() {
    for (int b = visit_.blocks.begin; b < visit_.blocks.end; ++b)
      queue_[found_++ % kQueue] = visit_.heads[b];
  }

  Visit visit_;
  const Queries* next_;  // null once it has been begun
  const char*& begun_;
  const size_t head_bytes_;
  const char* queue_[kQueue];
  unsigned taken_ = 0, due_ = kLead, found_ = 0, own_ = ~0u;  // blocks, from the item's first
  Part left_;                                                 // of the last block taken
  size_t pace_ = 0;                                           // bytes for 16 vectors
};

}  // namespace stretto::STRETTO_ISA
