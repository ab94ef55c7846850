#include "roofline.h"

#include <algorithm>
#include <cstring>

namespace stretto {
namespace {

// The best of a few tries at `work(item)` on every thread at once.
template <class Work>
double least_seconds(Device& device, const Work& work) {
  using Clock = std::chrono::steady_clock;
  const Device::Turn turn(device);
  auto least = Clock::duration::max();
  for (int attempt = 0; attempt < 7; ++attempt) {
    const auto start = Clock::now();
    device.pool.run(device.pool.threads(), [&](int item, int) { work(item); });
    least = std::min(least, Clock::now() - start);
  }
  return std::chrono::duration<double>(least).count();
}

}  // namespace

double read_bytes_per_s(Device& device, size_t bytes) {
  const Region memory(bytes);
  std::memset(memory.data(), 0x3c, bytes);
  const size_t floats = bytes / device.pool.threads() / kCacheLine * kLanes;
  const auto* data = reinterpret_cast<const float*>(memory.data());
  return double(bytes) / least_seconds(device, [&](int item) {
           device.kernels.read_memory(data + item * floats, floats);
         });
}

double float_macs_per_s(Device& device) {
  constexpr long kMacs = 1'000'000'000;
  return double(kMacs) * device.pool.threads() /
         least_seconds(device, [&](int) { device.kernels.multiply_add(kMacs); });
}

}  // namespace stretto
