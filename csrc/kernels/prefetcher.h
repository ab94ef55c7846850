// Fetches the weights that come next at an even pace, so that reading overlaps computing however
// many passes the rows make over the present ones.
#pragma once

#include "kernels.h"
#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

// How far ahead of a single pass. Each covers the latency of a busy memory, and much further is
// wasted at the end of each thread's share.
constexpr int kL1AheadBytes = 3 << 10, kL2AheadBytes = 12 << 10;

struct Prefetcher {
  uintptr_t address;
  int bytes_per_block;
  bool fills_l1 = false;

  // For work that advances it `times` for each block of these groups.
  template <class F>
  STRETTO_INLINE static Prefetcher after(const typename F::Group* groups, int count, int times) {
    const int bytes = divide_up<int>(sizeof *groups / F::kBlocks, times);
    if (times > 1) return {reinterpret_cast<uintptr_t>(groups + count), bytes};
    const int ahead = kStreamsIntoL1 ? kL1AheadBytes : kL2AheadBytes;
    return {reinterpret_cast<uintptr_t>(groups) + ahead, bytes, kStreamsIntoL1};
  }

  STRETTO_INLINE void advance() {
    constexpr int kIntoL1 = 3, kIntoL2 = 2;
    fills_l1 ? fetch<kIntoL1>() : fetch<kIntoL2>();
    address += bytes_per_block;
  }

  template <int Locality>
  STRETTO_INLINE void fetch() const {
    for (int offset = 0; offset < bytes_per_block; offset += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(address + offset), 0, Locality);
  }
};

}  // namespace stretto::STRETTO_ISA
