// The matrix product, with the norm before it and the activation or residual after it.
#include "check.h"
#include "instructions/instructions.h"

namespace stretto::instructions {

void linear(Program& program, View out, View x, const Matrix& matrix, Floats bias,
            Floats norm_weight, float eps, std::optional<View> residual) {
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
    const FormatKernels& kernels = device.kernels.formats[int(matrix.format())];
    const size_t row_bytes = matrix.blocks() * kernels.input_block_bytes;
    char* inputs = device.workspace(frame.rows * row_bytes);
    const Norm norm{weight.empty() ? nullptr : weight.data(), x.width, eps};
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
