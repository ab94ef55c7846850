// The threads that run work items.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace stretto {

// Each thread starts on a contiguous share of the items, which keeps its reads in one stream, and
// then takes from the others' shares. A job is over when its items are done, not when every thread
// has reported, so a thread that the system has put aside costs one item at most.
//
// So that a job's cost grows slowly with the threads, no cache line is written by more than a few:
// a worker looks only into the shares 1, 2, 4... places on, and each eight shares have a count of
// their own. The caller looks into every share, so none is left behind.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Calls `body(item, thread)` for each item. The caller works too, as thread 0. One caller at a
  // time, and `body` must not throw.
  template <class Body>
  void run(int items, const Body& body) {
    if (items == 1 || workers_.empty()) {
      for (int item = 0; item < items; ++item) body(item, 0);
    } else if (items > 0) {
      dispatch(items, &body, [](const void* context, int item, int thread) {
        (*static_cast<const Body*>(context))(item, thread);
      });
    }
  }

 private:
  using Call = void (*)(const void* context, int item, int thread);
  static constexpr int kApart = 128;  // processors fetch cache lines in pairs

  struct alignas(kApart) Share {
    std::atomic<uint64_t> range{0};  // the next item in the low half, and the end in the high half
    int claim(bool from_end);
  };

  static constexpr int kSharesToACount = 8;
  struct alignas(kApart) Count {
    std::atomic<int> unfinished{0};
  };

  void dispatch(int items, const void* context, Call call);
  void drain(int share, int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<Count> counts_;
  std::vector<std::thread> workers_;
  // A thread reads the job only while it holds one of its items, so never a stale one.
  alignas(kApart) std::atomic<uint32_t> jobs_{0};
  Call call_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace stretto
