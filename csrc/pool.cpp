#include "pool.h"

#include <chrono>

#include "layout.h"

namespace stretto {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gap between two instructions. After it, a waiting thread offers its core.
constexpr auto kSpin = std::chrono::microseconds(30);
// Longer than the gap between two steps, since waking a thread takes tens of microseconds.
constexpr auto kStayAwake = std::chrono::milliseconds(1);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns false if `ready` stayed false for all of `patience`.
template <class Ready>
bool spin_until(Ready ready, Clock::duration patience) {
  for (Clock::time_point start{};;) {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      relax();
    }
    const auto now = Clock::now();
    if (start == Clock::time_point{}) start = now;
    if (now - start > patience) return false;
    if (now - start > kSpin) std::this_thread::yield();
  }
}

}  // namespace

Pool::Pool(int threads) : shares_(threads), counts_(divide_up(threads, kSharesToACount)) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++jobs_;
  jobs_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

// Others take from the end, which leaves the owner's stream whole. Returns -1 if it is empty.
int Pool::Share::claim(bool from_end) {
  for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next == end) return -1;
    const uint64_t rest = from_end ? seen - (uint64_t{1} << 32) : seen + 1;
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                    std::memory_order_relaxed))
      return from_end ? end - 1 : next;
  }
}

void Pool::dispatch(int items, const void* context, Call call) {
  call_ = call;
  context_ = context;
  const uint64_t count = shares_.size();
  const auto start = [&](uint64_t share) {
    return (items * lesser(share, count) + count - 1) / count;
  };
  for (uint64_t i = 0; i < count; ++i) {
    if (i % kSharesToACount == 0)
      counts_[i / kSharesToACount].unfinished.store(int(start(i + kSharesToACount) - start(i)),
                                                    std::memory_order_relaxed);
    shares_[i].range.store(start(i + 1) << 32 | start(i), std::memory_order_release);
  }
  ++jobs_;
  if (sleepers_ > 0) jobs_.notify_all();
  for (int share = 0; share < threads(); ++share) drain(share, 0);
  for (const Count& part : counts_)
    spin_until([&] { return part.unfinished.load(std::memory_order_acquire) == 0; },
               Clock::duration::max());
}

void Pool::drain(int share, int thread) {
  int done = 0;
  for (int item; (item = shares_[share].claim(share != thread)) >= 0; ++done)
    call_(context_, item, thread);
  if (done) counts_[share / kSharesToACount].unfinished.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    if (!spin_until([&] { return jobs_.load(std::memory_order_relaxed) != seen; }, kStayAwake)) {
      ++sleepers_;
      if (jobs_ == seen) jobs_.wait(seen);
      --sleepers_;
    }
    seen = jobs_;
    if (stopping_) return;
    drain(thread, thread);
    for (int step = 1; step < threads(); step *= 2) drain((thread + step) % threads(), thread);
  }
}

}  // namespace stretto
