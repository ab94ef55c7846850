// The matrix product, with the norm before it and the activation or residual after it.
#include <algorithm>

#include "check.h"
#include "instructions/instructions.h"

namespace stretto::instructions {
namespace {

// Working memory for the rows that have an adapter: what it adds to each, and its float inputs.
struct Deltas {
  size_t delta_stride, input_stride;

  explicit Deltas(const Matrix& matrix)
      : delta_stride(odd_lines(matrix.outputs())),
        input_stride(round_up(matrix.inputs(), kBlockInputs)) {}

  size_t bytes(const Frame& frame) const {
    return frame.adapted_rows.size() * (delta_stride + input_stride) * sizeof(float);
  }

  // Returns each row's delta or null, or nothing if no adapter changes this matrix.
  std::vector<const float*> compute(const Frame& frame, const Matrix& matrix, View x,
                                    const Norm& norm, char* memory) const {
    const auto changes = [&](const AdaptedRows& rows) {
      return !rows.adapter->parts(matrix).empty();
    };
    if (std::none_of(frame.adapted.begin(), frame.adapted.end(), changes)) return {};
    std::vector<const float*> by_row(frame.rows);
    const Kernels& kernels = frame.device.kernels;
    frame.device.pool.run(int(frame.adapted.size()), [&](int item, int) {
      const auto [adapter, first, count] = frame.adapted[item];
      const std::span<const LowRank> parts = adapter->parts(matrix);
      if (parts.empty()) return;
      int covered = 0;
      for (const LowRank& part : parts) covered += part.outputs;
      float* mine = reinterpret_cast<float*>(memory) + first * (delta_stride + input_stride);
      const Rows inputs{mine + count * delta_stride, input_stride, x.width};
      float* deltas[kMostLowRankRows];
      for (int r = 0; r < count; ++r) {
        const int row = frame.adapted_rows[first + r];
        kernels.format(Format::f32).prepare(frame[x][row], x.width, norm, inputs[r]);
        by_row[row] = deltas[r] = mine + r * delta_stride;
        if (covered < matrix.outputs()) std::fill_n(deltas[r], matrix.outputs(), 0.0f);
      }
      for (const LowRank& part : parts)
        kernels.low_rank(adapter->format()).apply(part, inputs, count, deltas);
    });
    return by_row;
  }
};

}  // namespace

void linear(Program& program, View out, View x, const Matrix& matrix, Floats bias,
            Floats norm_weight, float eps, std::optional<View> residual, Activation activation) {
  check(program.readable(x).width == matrix.inputs(), "linear: the input has the wrong width");
  check(program.writable(out).width == matrix.outputs() / (matrix.gated() ? 2 : 1),
        "linear: the output has the wrong width");
  check(bias.empty() || bias.size() == size_t(matrix.outputs()),
        "linear: the bias has the wrong length");
  check(norm_weight.empty() || norm_weight.size() == size_t(x.width),
        "linear: the norm has the wrong length");
  check(!residual || program.readable(*residual).width == out.width,
        "linear: the residual has the wrong width");

  program.append([=, bias = std::move(bias), weight = std::move(norm_weight)](const Frame& frame) {
    Device& device = frame.device;
    const FormatKernels& kernels = device.kernels.format(matrix.format());
    const size_t row_bytes = matrix.blocks() * kernels.input_block_bytes;
    const Deltas adapters(matrix);
    char* memory = device.workspace(adapters.bytes(frame) + frame.rows * row_bytes);
    char* inputs = memory + adapters.bytes(frame);
    const Norm norm{weight.empty() ? nullptr : weight.data(), x.width, eps};
    const std::vector<const float*> deltas = adapters.compute(frame, matrix, x, norm, memory);
    frame.for_each_row(x.width, [&](int row) {
      kernels.prepare(frame[x][row], x.width, norm, inputs + row * row_bytes);
    });

    const Product product{
        .weights = matrix.pair(0),
        .blocks = matrix.blocks(),
        .inputs = inputs,
        .bias = bias.empty() ? nullptr : bias.data(),
        .gated = matrix.gated(),
        .residual = residual ? frame[*residual] : Rows{},
        .out = frame[out],
        .activation = activation,
        .deltas = deltas.empty() ? nullptr : deltas.data(),
    };
    const int pairs = matrix.pairs(), bands = divide_up(frame.rows, kMostProductRows);
    const int band_rows = divide_up(frame.rows, bands);
    check(int64_t{bands} * pairs <= INT32_MAX, "linear: there are too many rows");
    device.pool.run(divide_up(frame.rows, band_rows) * pairs, [&](int item, int thread) {
      const int first = item / pairs * band_rows;
      kernels.multiply(product, item % pairs, first, lesser(band_rows, frame.rows - first),
                       device.scratch(thread));
    });
  });
}

}  // namespace stretto::instructions
