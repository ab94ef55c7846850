#include "device.h"

#include <algorithm>

#include "check.h"

namespace stretto {
namespace {

constexpr size_t kSlabBytes = 256 << 20;

int checked_threads(int threads) {
  check(threads >= 1, "a device needs at least one thread");
  return threads;
}

}  // namespace

Device::Device(const Kernels& kernels, int threads)
    : kernels(kernels), pool(checked_threads(threads)), scratch_(threads * kScratchBytes) {}

std::shared_ptr<char> Device::allocate_weights(size_t bytes) {
  std::shared_ptr<Region> slab = slab_.lock();
  if (!slab || slab_used_ + bytes > slab->size()) {
    slab_ = slab = std::make_shared<Region>(std::max(bytes, kSlabBytes));
    slab_used_ = 0;
  }
  char* data = slab->data() + slab_used_;
  slab_used_ += round_up<size_t>(bytes, kCacheLine);
  return {slab, data};
}

}  // namespace stretto
