// Moves weights between rows of floats and panels.
#pragma once

#include "kernels/float_formats.h"

namespace stretto::STRETTO_ISA {

// Widens `count` stored values, from `first` on, and pads them with zeros to a block.
STRETTO_INLINE void read_stored(const void* row, Format stored, int first, int count, float* out) {
  if (stored == Format::f32) {
    for (int k = 0; k < kBlockInputs; ++k)
      out[k] = k < count ? static_cast<const float*>(row)[first + k] : 0;
    return;
  }
  uint16_t padded[kBlockInputs] = {};
  const uint16_t* from = static_cast<const uint16_t*>(row) + first;
  if (count < kBlockInputs) from = static_cast<uint16_t*>(std::memcpy(padded, from, count * 2));
  if (stored == Format::f16) {
    for (int k = 0; k < kBlockInputs; k += kLanes) store(out + k, load(from + k));
  } else {
    for (int k = 0; k < kBlockInputs; ++k) out[k] = bit_cast<float>(uint32_t(from[k]) << 16);
  }
}

template <class F>
[[gnu::flatten]] void pack(const void* const* rows, Format stored, int inputs, void* pair,
                           int panel) {
  auto* group = static_cast<typename F::Group*>(pair);
  for (int first = 0; first < inputs; first += kBlockInputs) {
    float by_row[kLanes][kBlockInputs] = {}, by_input[kBlockInputs][kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      if (rows[lane]) read_stored(rows[lane], stored, first, inputs - first, by_row[lane]);
    for (int k = 0; k < kBlockInputs; ++k)
      for (int lane = 0; lane < kLanes; ++lane) by_input[k][lane] = by_row[lane][k];
    BlockValues values;
    for (int k = 0; k < kBlockInputs; ++k) values[k] = load(by_input[k]);
    F::pack(values, *group++, panel);
  }
}

template <class F>
[[gnu::flatten]] void unpack_row(const void* pair, int panel, int lane, float* out, int inputs) {
  constexpr int kInputs = F::kBlocks * kBlockInputs;
  auto* group = static_cast<const typename F::Group*>(pair);
  for (int first = 0; first < inputs; first += kInputs) {
    BlockValues values[F::kBlocks];
    F::unpack(*group++, panel, values);
    const int count = lesser(kInputs, inputs - first);
#pragma GCC unroll 1
    for (int k = 0; k < count; ++k)
      out[first + k] =
          values[k / kBlockInputs][k % kBlockInputs].part[lane / kWidth][lane % kWidth];
  }
}

}  // namespace stretto::STRETTO_ISA
