#include "matrix.h"

#include <bit>
#include <cmath>

#include "check.h"
#include "gguf.h"

namespace stretto {
namespace {

constexpr int kMostSide = 1 << 24;
// A file's pages are let go after this many bytes, since one embedding can be most of a model.
constexpr size_t kMostMappedBytes = 16 << 20;

// Null beyond the last row.
const void* find_row(std::span<const StoredRows> parts, int row, size_t row_bytes) {
  for (const StoredRows& part : parts) {
    if (row < part.rows) return static_cast<const char*>(part.data) + row * row_bytes;
    row -= part.rows;
  }
  return nullptr;
}

// The parts are stored alike.
void fill(Device& device, const Section& section, std::span<const StoredRows> parts, int inputs,
          bool gated) {
  const Format stored = parts[0].format;
  const size_t row_bytes = stored_row_bytes(stored, inputs);
  const auto fill_pair = [&](int pair) {
    char* data = section.data + pair * section.pair_bytes;
    for (int panel = 0; panel < 2; ++panel) {
      const auto source = gated ? parts.subspan(panel, 1) : parts;
      const int first = (gated ? pair : 2 * pair + panel) * kLanes;
      const void* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        rows[lane] = find_row(source, first + lane, row_bytes);
      if (is_coded(stored))
        gguf_type(stored).repack(rows, inputs, data, panel);
      else
        device.kernels.format(section.format).pack(rows, stored, inputs, data, panel);
    }
  };
  const int batch = int(divide_up(kMostMappedBytes, kPairOutputs * row_bytes));
  for (int first = 0; first < section.pairs(); first += batch) {
    device.pool.run(lesser(batch, section.pairs() - first),
                    [&](int i, int) { fill_pair(first + i); });
    for (const StoredRows& part : parts)
      if (part.mapped) release_file_pages(part.data, part.rows * row_bytes);
  }
}

// Adding a half rounds to float16's least step. There is no branch, so that it is vectorised.
bool fits_f16(const float* values, int count) {
  int misfits = 0;
  for (int i = 0; i < count; ++i) {
    const float size = std::abs(values[i]);
    misfits |= (std::bit_cast<int>(size) & 0x1fff) | (size > 65504) | (size + 0.5f - 0.5f != size);
  }
  return !misfits;
}

}  // namespace

bool fits_f16(Device& device, const StoredRows& part, int inputs) {
  const size_t row_bytes = stored_row_bytes(Format::f32, inputs);
  const auto fits = [&](size_t row) {
    return fits_f16(static_cast<const float*>(part.data) + row * inputs, inputs);
  };
  if (!fits(0)) return false;  // which nearly always settles it
  const Device::Turn turn(device);
  const int batch = int(divide_up(kMostMappedBytes, row_bytes));
  std::atomic<bool> all = true;
  for (int first = 0; first < part.rows && all; first += batch) {
    device.pool.run(lesser(batch, part.rows - first), [&](int i, int) {
      if (!fits(first + i)) all = false;
    });
    if (part.mapped && first + batch < part.rows)
      release_file_pages(part.data, part.rows * row_bytes);
  }
  return all;
}

size_t stored_row_bytes(Format format, int inputs) {
  if (!is_coded(format)) return size_t(inputs) * (format == Format::f32 ? 4 : 2);
  const GGUFType type = gguf_type(format);
  check(inputs % type.block_inputs == 0, "a row must be a whole number of blocks");
  return size_t(inputs / type.block_inputs) * type.block_bytes;
}

Matrix::Matrix(Device& device, std::span<const StoredRows> parts, int inputs,
               std::optional<Format> format, bool gated)
    : gated_(gated), inputs_(inputs) {
  check(!parts.empty() && inputs > 0 && inputs <= kMostSide, "a matrix has 1 to 2^24 of each side");
  check(!format || device.kernels.format(*format).pack, "floats cannot be packed in that format");
  check(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows &&
                   parts[0].format == parts[1].format),
        "a gated matrix has two parts of one size and format");

  std::vector<std::vector<StoredRows>> sources;  // by section
  for (const StoredRows& part : parts) {
    check(part.rows > 0 && part.rows <= kMostSide - outputs_, "a matrix has 1 to 2^24 outputs");
    if (sources.empty() || sources.back()[0].format != part.format) {
      const Format held = is_coded(part.format) ? part.format : format.value_or(part.format);
      sections_.push_back(
          {held, outputs_, 0, blocks() * device.kernels.format(held).block_bytes, nullptr});
      sources.emplace_back();
    }
    sources.back().push_back(part);
    sections_.back().outputs += part.rows;
    outputs_ += part.rows;
  }
  for (const Section& section : sections_) bytes_ += section.pairs() * section.pair_bytes;

  const Device::Turn turn(device);
  data_ = device.allocate_weights(bytes_);
  char* next = data_.get();
  for (size_t i = 0; Section& section : sections_) {
    section.data = next;
    next += section.pairs() * section.pair_bytes;
    fill(device, section, sources[i++], inputs, gated);
  }
}

}  // namespace stretto
