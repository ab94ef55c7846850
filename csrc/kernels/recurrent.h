// The convolution and the selective scan. A lane is a channel, and tokens go one by one, so a
// result does not depend on where a step began.
#pragma once

#include "kernels/activations.h"

namespace stretto::STRETTO_ISA {

STRETTO_INLINE float* state_in(const Recurrence& run, int slot) {
  return reinterpret_cast<float*>(run.slots + slot * run.slot_bytes);
}

[[gnu::flatten]] inline void convolve(const Convolution& conv, const Recurrence& run,
                                      int first_panel, int end_panel) {
  const int channels = conv.x.width, padded = round_up(channels, kLanes), kept = conv.taps - 1;
  const float* state = state_in(run, run.slot);
  // A token before the first is in the state.
  const auto input = [&](int token, int at) {
    if (token >= 0) return load(conv.x[run.row + token] + at, channels - at);
    return run.fresh ? F32{} : load(state + size_t(kept + token) * padded + at);
  };
  // Oldest first, so that the sequence's own slot can be shifted in place.
  const auto save = [&](int token, int slot) {
    for (int k = 0; k < kept; ++k)
      for (int at = first_panel * kLanes; at < end_panel * kLanes; at += kLanes)
        store(state_in(run, slot) + size_t(k) * padded + at, input(token + 1 - kept + k, at));
  };
  for (int token = 0; token < run.tokens; ++token) {
    for (int at = first_panel * kLanes; at < end_panel * kLanes; at += kLanes) {
      F32 sum = load(conv.bias + at, channels - at);
      for (int k = 0; k < conv.taps; ++k) {
        const F32 weights = load(conv.weights + size_t(k) * channels + at, channels - at);
        sum = fma(weights, input(token - kept + k, at), sum);
      }
      store(conv.out[run.row + token] + at, silu(sum), channels - at);
    }
    if (const int slot = run.saves[run.row + token]; slot >= 0) save(token, slot);
  }
  save(run.tokens - 1, run.slot);
}

// Advances a panel's state by a token, and returns its output. Two sums hide each other's latency.
template <class Decay>
STRETTO_INLINE F32 advance(float* state, int size, const F32& drive, const float* b, const float* c,
                           Decay decay) {
  const auto update = [&](int n, const F32& sum) {
    const F32 next = fma(load(state + n * kLanes), decay(n), drive * splat(b[n]));
    store(state + n * kLanes, next);
    return fma(next, splat(c[n]), sum);
  };
  F32 even{}, odd{};
  for (int n = 0; n + 1 < size; n += 2) even = update(n, even), odd = update(n + 1, odd);
  if (size % 2) even = update(size - 1, even);
  return even + odd;
}

[[gnu::flatten]] inline void scan(const Scan& scan, const Recurrence& run, int panel) {
  const int panels_per_group = divide_up(scan.group_channels, kLanes);
  const int group = panel / panels_per_group, in_group = panel % panels_per_group * kLanes;
  const int channel = group * scan.group_channels + in_group;
  const int count = lesser(kLanes, scan.group_channels - in_group);
  const size_t floats = size_t(scan.size) * kLanes;
  float* state = state_in(run, run.slot) + panel * floats;
  if (run.fresh) std::memset(state, 0, floats * sizeof(float));
  const float* a = scan.a + panel * (scan.a_by_state ? floats : kLanes);
  const bool one_head = scan.head_channels % kLanes == 0;

  for (int row = run.row; row < run.row + run.tokens; ++row) {
    F32 dt;
    if (scan.head_channels == 1) {
      dt = load(scan.dt[row] + channel, count);
    } else if (one_head) {
      dt = splat(scan.dt[row][channel / scan.head_channels]);
    } else {
      float lanes[kLanes] = {};
      for (int i = 0; i < count; ++i) lanes[i] = scan.dt[row][(channel + i) / scan.head_channels];
      dt = load(lanes);
    }
    const F32 step =
        clamp(softplus(dt + load(scan.dt_bias + panel * kLanes)), scan.least_step, scan.most_step);
    const F32 x = load(scan.x[row] + channel, count), drive = step * x;
    const F32 rate = step * splat(kLog2E);
    const float *b = scan.b[row] + group * scan.size, *c = scan.c[row] + group * scan.size;
    F32 y;
    if (scan.a_by_state) {
      y = advance(state, scan.size, drive, b, c,
                  [&](int n) { return exp2(rate * load(a + n * kLanes)); });
    } else {
      y = advance(state, scan.size, drive, b, c,
                  [decay = exp2(rate * load(a))](int) { return decay; });
    }
    store(scan.out[row] + channel, fma(x, load(scan.d + panel * kLanes), y), count);
    if (const int slot = run.saves[row]; slot >= 0)
      std::memcpy(state_in(run, slot) + panel * floats, state, floats * sizeof(float));
  }
}

}  // namespace stretto::STRETTO_ISA
