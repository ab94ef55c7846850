// Fetches the weights that come next at an even pace, so that reading overlaps computing however
// many passes the rows make over the present ones.
#pragma once

#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

// Covers the latency of a busy memory. Much further is wasted at the end of each thread's share.
constexpr int kPrefetchBytes = 12 << 10;
constexpr int kIntoL2 = 2;  // which keeps more reads in flight than L1 does

struct Prefetcher {
  uintptr_t address;
  int bytes_per_block;

  // For work that advances it `times` for each block of these groups.
  template <class F>
  STRETTO_INLINE static Prefetcher after(const typename F::Group* groups, int count, int times) {
    return {times == 1 ? reinterpret_cast<uintptr_t>(groups) + kPrefetchBytes
                       : reinterpret_cast<uintptr_t>(groups + count),
            divide_up<int>(sizeof *groups / F::kBlocks, times)};
  }

  STRETTO_INLINE void advance() {
    for (int offset = 0; offset < bytes_per_block; offset += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(address + offset), 0, kIntoL2);
    address += bytes_per_block;
  }
};

}  // namespace stretto::STRETTO_ISA
