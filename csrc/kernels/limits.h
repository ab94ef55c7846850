// Bare loops that show the most that this machine can read and multiply.
#pragma once

#include "simd/lanes.h"

namespace stretto::STRETTO_ISA {

[[gnu::flatten]] inline float read_memory(const float* data, size_t count) {
  constexpr int kStreams = 4, kAheadBytes = 2048;
  const size_t length = count / (kStreams * kLanes) * kLanes;
  F32 sums[kStreams] = {};
  for (size_t i = 0; i < length; i += kLanes) {
    unroll<kStreams>([&](int s) {
      const float* at = data + s * length + i;
      __builtin_prefetch(reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(at) + kAheadBytes), 0,
                         2);
      sums[s] = sums[s] + load(at);
    });
  }
  return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

[[gnu::flatten]] inline float multiply_add(long macs) {
  constexpr int kChains = kRegisters * 3 / 4 / kParts;
  F32 chains[kChains], total{};
  const F32 factor = splat(0.5f), term = splat(float(macs));
  // Every register starts different, or the compiler would compute only one of them.
  unroll<kChains>([&](int c) {
    chains[c] = from_parts<Floats>([=](int lane) { return float(c * kLanes + lane) - Floats{}; });
  });
  for (long done = 0; done < macs; done += kChains * kLanes)
    unroll<kChains>([&](int c) { chains[c] = fma(chains[c], factor, term); });
  unroll<kChains>([&](int c) { total = total + chains[c]; });
  return sum_of(total);
}

// With four-bit codes, which some instruction sets multiply faster than wider ones.
[[gnu::flatten]] inline float multiply_bytes(long macs) {
  constexpr int kChains = kRegisters * 3 / 4;
  Ints chains[kChains], total{};
  const Ints inputs = pin(Ints{} + 0x01ff01ff);  // 1 and -1, so that the sums stay small
  unroll<kChains>([&](int c) { chains[c] = Ints{} + c; });
  // A chain is its own codes, or the compiler would take the multiplying out of the loop.
  for (long done = 0; done < macs; done += kChains * kWidth * 4)
    unroll<kChains>([&](int c) { chains[c] = ByteDot<4>::add(chains[c], chains[c], inputs); });
  unroll<kChains>([&](int c) { total ^= chains[c]; });
  return float(total[0]);
}

}  // namespace stretto::STRETTO_ISA
