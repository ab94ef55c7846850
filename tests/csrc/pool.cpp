// Stresses the pool. The counters are plain, so the thread sanitizer sees any missing ordering.
#include <thread>

#include "harness.h"

namespace stretto::checks {
namespace {

void stress(int threads) {
  const int jobs = 8000 / std::max(threads, 4), jobs_between_naps = jobs / 5;
  Pool pool(threads);
  Random random;
  for (int job = 0; job < jobs; ++job) {
    std::vector<int> runs(random.below(4 * threads)), by_thread(threads);
    pool.run(int(runs.size()), [&](int item, int thread) {
      if ((job + item) % 8 == 0) std::this_thread::yield();  // lets the others in, on few cores
      ++runs[item];
      ++by_thread.at(thread);
    });
    int total = 0;
    for (int count : by_thread) total += count;
    for (int count : runs) expect(count == 1, "pool: an item must run once");
    expect(total == int(runs.size()), "pool: a thread's index must be its own");
    if (job % jobs_between_naps == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

// No item ends until all have begun, so this hangs if a sleeping thread is left asleep.
void gather_after_sleep(int threads) {
  Pool pool(threads);
  for (int nap_us : {0, 500, 1000, 1100, 20000}) {
    std::this_thread::sleep_for(std::chrono::microseconds(nap_us));
    std::atomic<int> begun = 0;
    std::vector<int> by_thread(threads);
    pool.run(threads, [&](int, int thread) {
      ++by_thread.at(thread);
      for (++begun; begun < threads;) std::this_thread::yield();
    });
    for (int count : by_thread) expect(count == 1, "pool: every thread must take part");
  }
}

}  // namespace

void check_pool() {
  for (int threads : {1, 2, 3, 8, 19, 64}) {
    stress(threads);
    gather_after_sleep(threads);
    for (int i = 0; i < 20; ++i) Pool stopped_as_it_starts(threads);
  }
}

}  // namespace stretto::checks
