// The cores as one device: a pool of threads, their scratch memory, and the kernels that they run.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>

#include "kernels.h"
#include "os.h"
#include "pool.h"

namespace stretto {

class Device {
 public:
  Device(const Kernels& kernels, int threads);

  // Holds the device for one caller, and counts the time.
  class Turn {
   public:
    explicit Turn(Device& device) : device_(device), lock_(device.mutex_) {}
    ~Turn() {
      device_.kernels.leave();
      device_.busy_ns_ += std::chrono::nanoseconds(Clock::now() - start_).count();
    }

   private:
    using Clock = std::chrono::steady_clock;
    Device& device_;
    std::lock_guard<std::mutex> lock_;
    Clock::time_point start_ = Clock::now();
  };

  double busy_s() const { return double(busy_ns_) * 1e-9; }

  // The rest need a `Turn`.
  const Kernels& kernels;
  Pool pool;

  void* scratch(int thread) const { return scratch_.data() + thread * kScratchBytes; }

  // Shared by all threads, and valid until the next call.
  char* workspace(size_t bytes) { return workspace_.at_least(bytes); }

  // For the buffers of the program that is running. An encoder has a program for each layer, so
  // they cannot each keep their own.
  char* buffers(size_t bytes) { return buffers_.at_least(bytes); }

  // Small matrices lie side by side, so that they can share huge pages.
  std::shared_ptr<char> allocate_weights(size_t bytes);

  // A slab is freed with its last matrix, so those that may go earlier start another.
  void begin_slab() { slab_.reset(); }

 private:
  std::mutex mutex_;
  std::atomic<int64_t> busy_ns_{0};
  Region scratch_, workspace_, buffers_;
  std::weak_ptr<Region> slab_;
  size_t slab_used_ = 0;
};

}  // namespace stretto
