// The matrix product, with the norm before it and the activation or residual after it.
#include <algorithm>
#include <utility>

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
        kernels.format(Format::f32).prepare(frame[x][row], x.width, norm, 1, inputs[r]);
        by_row[row] = deltas[r] = mine + r * delta_stride;
        if (covered < matrix.outputs()) std::fill_n(deltas[r], matrix.outputs(), 0.0f);
      }
      for (const LowRank& part : parts)
        kernels.low_rank(adapter->format()).apply(part, inputs, count, deltas);
    });
    return by_row;
  }
};

// A section of a matrix, with the rows as its format reads them.
struct Part {
  const FormatKernels* kernels;
  size_t row_bytes;
  int first_pair;  // counted over the whole matrix
  char* inputs = nullptr;
  Product product = {};
};

const float* or_null(const Floats& values) { return values.empty() ? nullptr : values.data(); }

// Fewer rows than this in a work item would spend too much of their time on unpacking weights.
constexpr int kLeastBandRows = 12;
constexpr int kItemsPerThread = 4;

// A work item is a pair of panels times a band of rows. Bands are as tall as they can be while
// every thread still gets several items.
int band_rows(int rows, int most, int pairs, int threads) {
  const int wanted = std::min(divide_up(kItemsPerThread * threads, pairs), rows / kLeastBandRows);
  return divide_up(rows, std::max(wanted, divide_up(rows, most)));
}

}  // namespace

void linear(Program& program, View out, View x, const Matrix& matrix, Floats bias,
            Floats norm_weight, float eps, std::optional<View> residual, Activation activation,
            bool precise, Floats norm_bias) {
  check(program.readable(x).width == matrix.inputs(), "linear: the input has the wrong width");
  check(program.writable(out).width == matrix.outputs() / (matrix.gated() ? 2 : 1),
        "linear: the output has the wrong width");
  check(bias.empty() || bias.size() == size_t(matrix.outputs()),
        "linear: the bias has the wrong length");
  check(norm_weight.empty() || norm_weight.size() == size_t(x.width),
        "linear: the norm has the wrong length");
  check(norm_bias.empty() || norm_bias.size() == norm_weight.size(),
        "linear: the norm's bias has the wrong length");
  check(!residual || program.readable(*residual).width == out.width,
        "linear: the residual has the wrong width");

  const int terms = precise ? 2 : 1;
  program.append([=, bias = std::move(bias), weight = std::move(norm_weight),
                  shift = std::move(norm_bias)](const Frame& frame) {
    Device& device = frame.device;
    std::vector<Part> parts;
    int pairs = 0;
    size_t row_bytes = 0;
    for (const Section& section : matrix.sections()) {
      const FormatKernels& kernels = device.kernels.format(section.format);
      parts.push_back({&kernels, terms * matrix.blocks() * kernels.input_block_bytes, pairs});
      pairs += section.pairs();
      row_bytes += parts.back().row_bytes;
    }
    const Deltas adapters(matrix);
    char* memory = device.workspace(adapters.bytes(frame) + frame.rows * row_bytes);
    const Norm norm{or_null(weight), x.width, eps, or_null(shift)};
    const std::vector<const float*> deltas = adapters.compute(frame, matrix, x, norm, memory);

    char* inputs = memory + adapters.bytes(frame);
    for (size_t i = 0; Part& part : parts) {
      const Section& section = matrix.sections()[i++];
      const int end = matrix.gated() ? out.width : section.first_output + section.outputs;
      part.inputs = std::exchange(inputs, inputs + frame.rows * part.row_bytes);
      part.product = {
          .weights = section.data,
          .blocks = matrix.blocks(),
          .inputs = part.inputs,
          .input_stride = part.row_bytes / terms,
          .bias = or_null(bias),
          .gated = matrix.gated(),
          .residual = residual ? frame[*residual] : Rows{},
          .out = frame[{out.buffer, out.start, end}],
          .activation = activation,
          .deltas = deltas.empty() ? nullptr : deltas.data(),
          .first_column = section.first_output,
          .terms = terms,
      };
    }
    const bool plain = !norm.weight && terms == 1 && x.width % kBlockInputs == 0;
    if (plain && parts.size() == 1 && parts[0].kernels->reads_floats) {
      parts[0].product.inputs = frame[x].data;
      parts[0].product.input_stride = frame[x].stride * sizeof(float);
    } else {
      frame.for_each_row(x.width, [&](int row) {
        for (const Part& part : parts)
          part.kernels->prepare(frame[x][row], x.width, norm, terms,
                                part.inputs + row * part.row_bytes);
      });
    }

    const int height =
        band_rows(frame.rows, kMostProductRows / terms, pairs, device.pool.threads());
    const int bands = divide_up(frame.rows, height);
    check(int64_t{bands} * pairs <= INT32_MAX, "linear: there are too many rows");
    device.pool.run(bands * pairs, [&](int item, int thread) {
      const int first = item / pairs * height, pair = item % pairs;
      const Part* part = &parts.back();
      while (pair < part->first_pair) --part;
      part->kernels->multiply(part->product, pair - part->first_pair, first,
                              lesser(height, frame.rows - first), device.scratch(thread));
    });
  });
}

}  // namespace stretto::instructions
