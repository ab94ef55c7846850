#include "matrix.h"

#include "check.h"

namespace stretto {
namespace {

constexpr int kMostSide = 1 << 24;

// Null beyond the last row.
const void* find_row(std::span<const StoredRows> parts, int row, size_t row_bytes) {
  for (const StoredRows& part : parts) {
    if (row < part.rows) return static_cast<const char*>(part.data) + row * row_bytes;
    row -= part.rows;
  }
  return nullptr;
}

}  // namespace

Matrix::Matrix(Device& device, std::span<const StoredRows> parts, Format stored, int inputs,
               Format format, bool gated)
    : format_(format), gated_(gated), inputs_(inputs) {
  check(stored <= Format::bf16, "a matrix is made from floats");
  for (const StoredRows& part : parts) {
    check(part.rows > 0 && part.rows <= kMostSide - outputs_, "a matrix has 1 to 2^24 outputs");
    outputs_ += part.rows;
  }
  check(outputs_ > 0 && inputs > 0 && inputs <= kMostSide, "a matrix has 1 to 2^24 of each side");
  check(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows),
        "a gated matrix has two parts of one size");

  const Device::Turn turn(device);
  const FormatKernels& kernels = device.kernels.format(format);
  const size_t row_bytes = size_t(inputs) * (stored == Format::f32 ? 4 : 2);
  pair_bytes_ = 2 * blocks() * kernels.block_bytes;
  data_ = device.allocate_weights(bytes());
  device.pool.run(pairs(), [&](int pair, int) {
    for (int panel = 0; panel < 2; ++panel) {
      const auto source = gated ? parts.subspan(panel, 1) : parts;
      const int first = (gated ? pair : 2 * pair + panel) * kLanes;
      const void* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        rows[lane] = find_row(source, first + lane, row_bytes);
      kernels.pack(rows, stored, inputs, data_.get() + pair * pair_bytes_, panel);
    }
  });
}

}  // namespace stretto
