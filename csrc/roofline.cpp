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

double macs_per_s(Device& device, float (*kernel)(long macs), long macs) {
  return double(macs) * device.pool.threads() / least_seconds(device, [&](int) { kernel(macs); });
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

double int8_macs_per_s(Device& device) {
  return macs_per_s(device, device.kernels.multiply_bytes, 2'000'000'000);
}

double float_macs_per_s(Device& device) {
  return macs_per_s(device, device.kernels.multiply_add, 1'000'000'000);
}

}  // namespace stretto
