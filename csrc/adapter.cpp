#include "adapter.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "check.h"

namespace stretto {
namespace {

size_t element_bytes(Format format) {
  return format == Format::f32 ? 4 : format == Format::f16 ? 2 : 1;
}

size_t packed_bytes(int rows, int depth, Format format) {
  return round_up(rows, kLanes) * (depth * element_bytes(format) + sizeof(float));
}

// What a row is divided by. For floats it is a power of two, which loses nothing, and brings the
// largest value near the top of float16's range, so that small ones keep their precision.
float row_scale(std::span<const float> row, Format format) {
  float largest = 0x1p-100f;
  for (float value : row) largest = std::max(largest, std::abs(value));
  return format == Format::q8 ? largest / 127 : std::ldexp(1.0f, std::ilogb(largest) - 14);
}

// Lays `[rows, depth]` out in panels, and returns their end.
char* pack(const Kernels& kernels, const float* values, int rows, size_t depth, Format format,
           char* out) {
  std::vector<float> panel;
  for (int first = 0; first < rows; first += kLanes) {
    float scales[kLanes] = {};
    panel.assign(depth * kLanes, 0);
    for (int lane = 0; lane < std::min(kLanes, rows - first); ++lane) {
      const std::span row(values + (first + lane) * depth, depth);
      scales[lane] = row_scale(row, format);
      const float inverse = 1 / scales[lane];
      for (size_t k = 0; k < depth; ++k) panel[k * kLanes + lane] = row[k] * inverse;
    }
    kernels.low_rank(format).narrow(panel.data(), panel.size(), out);
    out += panel.size() * element_bytes(format);
    std::memcpy(out, scales, sizeof scales);
    out += sizeof scales;
  }
  return out;
}

}  // namespace

Adapter::Adapter(Device& device, std::span<const AdapterModule> modules, Format format)
    : format_(format) {
  check(format == Format::f32 || format == Format::f16 || format == Format::q8,
        "an adapter is f32, f16 or q8");
  size_t bytes = 0;
  for (const AdapterModule& m : modules) {
    check(m.rank > 0 && m.rank <= kMostRank, "an adapter's rank is 1 to 512");
    check(m.column >= 0 && m.outputs > 0 && m.outputs <= m.matrix->outputs() - m.column,
          "an adapter's outputs are not in the matrix");
    bytes +=
        packed_bytes(m.rank, m.matrix->inputs(), format) + packed_bytes(m.outputs, m.rank, format);
  }
  memory_ = Region(bytes);

  char* next = memory_.data();
  for (const AdapterModule& m : modules) {
    char* b = pack(device.kernels, m.a, m.rank, m.matrix->inputs(), format, next);
    const LowRank part{next, b, m.column, m.outputs, m.rank, m.scale};
    next = pack(device.kernels, m.b, m.outputs, m.rank, format, b);
    auto& parts =
        targets_.try_emplace(m.matrix->identity(), Target{*m.matrix, {}}).first->second.parts;
    for (const LowRank& other : parts)
      check(other.column + other.outputs <= m.column || m.column + m.outputs <= other.column,
            "an adapter's modules overlap");
    parts.push_back(part);
  }
}

std::span<const LowRank> Adapter::parts(const Matrix& matrix) const {
  const auto found = targets_.find(matrix.identity());
  if (found == targets_.end()) return {};
  return found->second.parts;
}

}  // namespace stretto
