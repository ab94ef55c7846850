// Checks the instructions that work row by row against their equations in double precision.
#include "harness.h"

namespace stretto::checks {
namespace {

constexpr int kRows = 70;

// Also expects a row to get the same bits alone. `emit` is as for `run`.
template <class Emit>
Array run_rowwise(Subject& subject, const std::vector<Array>& inputs, int width, int start,
                  const Emit& emit) {
  const Array out = run(subject.shared, inputs, width, emit, stateless_batch(start, kRows));
  std::vector<Array> last;
  for (const Array& input : inputs) last.push_back(input.slice(kRows - 1, 1));
  expect_same_bits(run(subject.alone, last, width, emit, stateless_batch(start + kRows - 1, 1)),
                   out.slice(kRows - 1, 1), "a row alone");
  subject.record("rowwise", out.values);
  return out;
}

// Three runs of `dim` columns, which share their weights or each have their own.
void check_norm(Subject& subject, int dim, bool shared, Random& random) {
  constexpr float kEps = 0.01f;
  const Array x = random.array(kRows, 3 * dim);
  const Floats weight = random.floats(shared ? dim : x.width);
  const Array out = run_rowwise(subject, {x}, x.width, 0, [&](Program& p, View to, auto& in) {
    instructions::norm(p, to, in[0], weight, kEps, dim);
  });
  for (size_t at = 0; at < x.values.size(); at += dim) {
    double squares = 0;
    for (int i = 0; i < dim; ++i) squares += double(x.values[at + i]) * x.values[at + i];
    for (int i = 0; i < dim; ++i) {
      const double wanted =
          x.values[at + i] / std::sqrt(squares / dim + kEps) * weight[(at + i) % weight.size()];
      expect_near(out.values[at + i], wanted, kRounding * std::abs(wanted), "norm");
    }
  }
}

void check_layer_norm(Subject& subject, int width, float offset, Random& random) {
  constexpr float kEps = 0.01f;
  Array x = random.array(kRows, width);
  for (float& value : x.values) value += offset;
  const Floats weight = random.floats(width), bias = random.floats(width);
  const Array out = run_rowwise(subject, {x}, width, 0, [&](Program& p, View to, auto& in) {
    instructions::layer_norm(p, to, in[0], weight, bias, kEps);
  });
  for (int row = 0; row < kRows; ++row) {
    double mean = 0, variance = 0;
    for (int i = 0; i < width; ++i) mean += double(x[row][i]) / width;
    for (int i = 0; i < width; ++i) variance += (x[row][i] - mean) * (x[row][i] - mean) / width;
    for (int i = 0; i < width; ++i)
      expect_near(out[row][i],
                  (x[row][i] - mean) / std::sqrt(variance + kEps) * weight[i] + bias[i], kRounding,
                  "layer_norm");
  }
}

// The values end where the columns that are read do.
void check_splice(Subject& subject, int width, bool add, Random& random) {
  constexpr int kFirst = 60, kColumn = 3;
  const Array x = random.array(kRows, width);
  const Array values = random.array(kRows - kFirst, kColumn + width);
  Batch batch = stateless_batch(0, kRows);
  batch.spliced = {{{kFirst, values.rows}, values.view()}};
  const auto emit = [&](Program& p, View to, auto& in) {
    instructions::splice(p, to, in[0], kColumn, add);
  };
  Array wanted = x;
  for (int row = kFirst; row < kRows; ++row)
    for (int i = 0; i < width; ++i)
      wanted[row][i] = values[row - kFirst][kColumn + i] + (add ? x[row][i] : 0);
  expect_same_bits(run(subject.shared, {x}, width, emit, batch), wanted, "splice");
}

void check_add(Subject& subject, int width, Random& random) {
  const Array a = random.array(kRows, width), b = random.array(kRows, width);
  const Array out = run_rowwise(subject, {a, b}, width, 0, [](Program& p, View to, auto& in) {
    instructions::add(p, to, in[0], in[1]);
  });
  for (size_t i = 0; i < a.values.size(); ++i)
    expect_near(out.values[i], a.values[i] + b.values[i], 0, "add");
}

void check_scale(Subject& subject, int width, Random& random) {
  constexpr float kFactor = 0.3f;
  const Array x = random.array(kRows, width), residual = random.array(kRows, width);
  const auto emit = [&](Program& p, View to, auto& in) {
    instructions::scale(p, to, in[0], kFactor, in.size() > 1 ? std::optional(in[1]) : std::nullopt);
  };
  const Array scaled = run_rowwise(subject, {x}, width, 0, emit);
  const Array added = run_rowwise(subject, {x, residual}, width, 0, emit);
  for (size_t i = 0; i < x.values.size(); ++i) {
    expect_near(scaled.values[i], x.values[i] * kFactor, 0, "scale");
    expect_near(added.values[i], scaled.values[i] + residual.values[i], 0, "a scale's residual");
  }
}

void check_gate(Subject& subject, int width, Random& random) {
  const Array x = random.array(kRows, width), gate = random.array(kRows, width, 8);
  const Array out = run_rowwise(subject, {x, gate}, width, 0, [](Program& p, View to, auto& in) {
    instructions::gate(p, to, in[0], in[1]);
  });
  for (size_t i = 0; i < x.values.size(); ++i) {
    const double wanted = x.values[i] * silu(gate.values[i]);
    expect_near(out.values[i], wanted, kRounding * std::abs(wanted), "gate");
  }
}

void check_rope(Subject& subject, int half, Random& random) {
  constexpr int kStart = 100'000;
  constexpr float kMagnitude = 1.25f;
  const Floats frequencies = random.floats(half);
  const Array x = random.array(kRows, 4 * half);
  const Array angles = run_rowwise(subject, {}, 2 * half, kStart, [&](Program& p, View to, auto&) {
    instructions::angles(p, to, frequencies, kMagnitude);
  });
  const Array out =
      run_rowwise(subject, {x, angles}, x.width, 0,
                  [](Program& p, View to, auto& in) { instructions::rope(p, to, in[0], in[1]); });
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < half; ++i) {
      const double angle = float(kStart + row) * frequencies[i];
      const double cos = std::cos(angle) * kMagnitude, sin = std::sin(angle) * kMagnitude;
      for (int at = i; at < x.width; at += 2 * half) {
        const double a = x[row][at], b = x[row][at + half];
        expect_near(out[row][at], a * cos - b * sin, kRounding, "rope");
        expect_near(out[row][at + half], b * cos + a * sin, kRounding, "rope");
      }
    }
  }
}

}  // namespace

void check_rowwise(Subject& subject) {
  Random random;
  for (int size : {1, 7, 16, 17, 100}) {
    subject.doing = "rows of size " + std::to_string(size);
    for (bool shared : {true, false}) check_norm(subject, size, shared, random);
    for (float offset : {0.0f, 1e4f}) check_layer_norm(subject, size, offset, random);
    for (bool add : {false, true}) check_splice(subject, size, add, random);
    check_scale(subject, size, random);
    check_gate(subject, size, random);
    check_add(subject, size, random);
    check_rope(subject, size, random);
  }
}

}  // namespace stretto::checks
