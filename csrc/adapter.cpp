#include "adapter.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "check.h"

namespace stretto {
namespace {

size_t panel_floats(int rows, int depth) { return size_t(round_up(rows, kLanes)) * depth; }

// Lays `[rows, depth]` out in panels, divided by the power of two that it returns. That brings the
// largest value near the top of float16's range, so that small ones keep their precision.
float to_panels(const float* values, int rows, int depth, std::vector<float>& panels) {
  float largest = 0;
  for (size_t i = 0; i < size_t(rows) * depth; ++i)
    largest = std::max(largest, std::abs(values[i]));
  const int shift = largest > 0 ? std::clamp(std::ilogb(largest) - 14, -40, 40) : 0;
  const float inverse = std::ldexp(1.0f, -shift);
  panels.assign(panel_floats(rows, depth), 0);
  for (size_t row = 0; row < size_t(rows); ++row)
    for (size_t k = 0; k < size_t(depth); ++k)
      panels[(row / kLanes * depth + k) * kLanes + row % kLanes] =
          values[row * depth + k] * inverse;
  return std::ldexp(1.0f, shift);
}

}  // namespace

Adapter::Adapter(Device& device, std::span<const AdapterModule> modules, Format format)
    : format_(format) {
  check(format == Format::f32 || format == Format::f16, "an adapter is f32 or f16");
  const size_t element_bytes = format == Format::f32 ? 4 : 2;
  size_t elements = 0;
  for (const AdapterModule& m : modules) {
    check(m.rank > 0 && m.rank <= kMostRank, "an adapter's rank is 1 to 512");
    check(m.column >= 0 && m.outputs > 0 && m.outputs <= m.matrix->outputs() - m.column,
          "an adapter's outputs are not in the matrix");
    elements += panel_floats(m.rank, m.matrix->inputs()) + panel_floats(m.outputs, m.rank);
  }
  memory_ = Region(elements * element_bytes);

  const auto narrow = device.kernels.low_rank(format).narrow;
  char* next = memory_.data();
  std::vector<float> panels;
  for (const AdapterModule& m : modules) {
    LowRank part{nullptr, nullptr, m.column, m.outputs, m.rank, m.scale};
    const auto append = [&](const float* values, int rows, int depth) {
      part.scale *= to_panels(values, rows, depth, panels);
      narrow(panels.data(), panels.size(), next);
      return std::exchange(next, next + panels.size() * element_bytes);
    };
    part.a = append(m.a, m.rank, m.matrix->inputs());
    part.b = append(m.b, m.outputs, m.rank);
    auto& parts =
        targets_.try_emplace(m.matrix->pair(0), Target{*m.matrix, {}}).first->second.parts;
    for (const LowRank& other : parts)
      check(other.column + other.outputs <= m.column || m.column + m.outputs <= other.column,
            "an adapter's modules overlap");
    parts.push_back(part);
  }
}

std::span<const LowRank> Adapter::parts(const Matrix& matrix) const {
  const auto found = targets_.find(matrix.pair(0));
  if (found == targets_.end()) return {};
  return found->second.parts;
}

}  // namespace stretto
