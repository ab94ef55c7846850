// Checks packing, embedding, the matrix product, adapters and experts against sums in double
// precision.
#include <numbers>
#include <numeric>

#include "gguf.h"
#include "harness.h"

namespace stretto::checks {
namespace {

struct ProductShape {
  int rows, inputs, outputs;
  bool gated;
};

// Between them they end inside a lane, a panel, a block, a chunk of blocks and a band of rows.
constexpr ProductShape kProducts[] = {
    {1, 1, 1, false},     {13, 33, 47, false},  {28, 100, 34, true},
    {8, 1250, 17, false}, {135, 64, 32, false},
};

int code_bits(Format format) {
  return format == Format::q8 ? 8 : format == Format::q6 ? 6 : format == Format::q4 ? 4 : 0;
}

Matrix pack(Device& device, const Array& weights, Format format, bool gated) {
  const int first = weights.rows / 2;
  std::vector<StoredRows> parts = {{weights[first], weights.rows - first}};
  if (first > 0) parts.insert(parts.begin(), {weights[0], first});
  return Matrix(device, parts, weights.width, format, gated);
}

Array values_of(Subject& subject, const Matrix& table) {
  Batch batch = stateless_batch(0, table.outputs());
  std::iota(batch.token_ids.begin(), batch.token_ids.end(), 0);
  const auto emit = [&](Program& p, View to, auto&) { instructions::embed(p, to, table); };
  return run(subject.shared, {}, table.inputs(), emit, batch);
}

// The values that a format holds in place of these weights.
Array held(Subject& subject, const Array& weights, Format format) {
  return values_of(subject, pack(*subject.shared, weights, format, false));
}

// For weights within 1 of zero.
void expect_close_copy(const Array& copy, const Array& weights, Format format) {
  for (size_t i = 0; i < weights.values.size(); ++i) {
    const float w = weights.values[i];
    const float wanted = format == Format::f16    ? round_to_f16(w)
                         : format == Format::bf16 ? round_to_bf16(w)
                                                  : w;
    // A fitted scale may clip the weights at the far end of its grid, by up to two steps.
    const double step = code_bits(format) ? 2.0 / (1 << code_bits(format)) : 0;
    expect_near(copy.values[i], wanted, 2 * step, "a packed weight");
  }
}

// Inputs that every format multiplies without rounding them: in each block, whole multiples of one
// power of two, of which the greatest is 127, and no two neighbours add up to more.
Array exact_inputs(int rows, int width, Random& random) {
  Array x{rows, width};
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < width; first += kBlockInputs) {
      const float step = std::ldexp(1.0f, -6 - random.below(3));
      for (int k = 0; k < lesser(kBlockInputs, width - first); ++k)
        x[row][first + k] = step * float(k == 0 ? 127 : k == 1 ? -90 : random.below(127) - 63);
    }
  }
  return x;
}

struct Sum {
  double value, error;  // the most that it may be off by
};

// `input_error` is how far the kernel may move each input when it converts it.
Sum dot(const float* x, const float* weights, int width, double bias, double input_error) {
  Sum sum{bias, kRounding * std::abs(bias)};
  for (int k = 0; k < width; ++k) {
    sum.value += double(x[k]) * weights[k];
    sum.error += (kRounding * std::abs(x[k]) + input_error) * std::abs(weights[k]);
  }
  return sum;
}

Sum gate(Sum gate, Sum up) {
  constexpr double kSteepestSilu = 1.1;
  const double open = silu(gate.value);
  return {open * up.value, kSteepestSilu * gate.error * (std::abs(up.value) + up.error) +
                               std::abs(open) * (up.error + kRounding * std::abs(up.value))};
}

class ProductCase {
 public:
  ProductCase(Subject& subject, const Matrix& matrix, Array values, Floats bias)
      : subject_(subject),
        matrix_(matrix),
        values_(std::move(values)),
        bias_(std::move(bias)),
        width_(matrix.outputs() / (matrix.gated() ? 2 : 1)) {}
  ProductCase(Subject& subject, const Array& weights, Format format, bool gated, Floats bias)
      : ProductCase(subject, pack(*subject.alone, weights, format, gated),
                    held(subject, weights, format), std::move(bias)) {}

  const Array& values() const { return values_; }

  // Takes the inputs and, if there is one, the residual.
  Array multiply(const std::shared_ptr<Device>& device, const std::vector<Array>& arrays,
                 const Floats& norm = {}, const Floats& norm_bias = {}) const {
    return run(device, arrays, width_, [&](Program& p, View to, auto& in) {
      const auto residual = in.size() > 1 ? std::optional(in[1]) : std::nullopt;
      instructions::linear(p, to, in[0], matrix_, bias_, norm, 1e-5f, residual,
                           matrix_.gated() ? Activation::silu : Activation::none, false, norm_bias);
    });
  }

  void expect_right(const Array& x, const Array& out, double input_error) const {
    for (int row = 0; row < x.rows; ++row) {
      const auto sum = [&](int output) {
        return dot(x[row], values_[output], x.width, bias_[output], input_error);
      };
      for (int i = 0; i < width_; ++i) {
        const Sum wanted = matrix_.gated() ? gate(sum(i), sum(width_ + i)) : sum(i);
        expect_near(out[row][i], wanted.value, wanted.error, "a product");
      }
    }
  }

  // Batches of 1, 2, 3... rows reach every size of tile.
  void expect_same_in_pieces(const Array& x, const Array& out) const {
    for (int first = 0, size = 1; first < x.rows; first += size++) {
      const int rows = lesser(size, x.rows - first);
      expect_same_bits(multiply(subject_.alone, {x.slice(first, rows)}), out.slice(first, rows),
                       "a smaller batch");
    }
  }

  void expect_same_fused(const Array& x, Random& random) const {
    const Floats weight = random.floats(x.width);
    const Array residual = random.array(x.rows, width_);
    const Array normed = run(subject_.alone, {x}, x.width, [&](Program& p, View to, auto& in) {
      instructions::norm(p, to, in[0], weight, 1e-5f, x.width);
    });
    Array apart = multiply(subject_.alone, {normed});
    for (size_t i = 0; i < apart.values.size(); ++i) apart.values[i] += residual.values[i];
    expect_same_bits(multiply(subject_.shared, {x, residual}, weight), apart, "fusing");

    const Floats shift = random.floats(x.width);
    const Array centred = run(subject_.alone, {x}, x.width, [&](Program& p, View to, auto& in) {
      instructions::layer_norm(p, to, in[0], weight, shift, 1e-5f);
    });
    expect_same_bits(multiply(subject_.shared, {x}, weight, shift),
                     multiply(subject_.alone, {centred}), "fusing a layer norm");
  }

  // Copies of the rows make bands of work that are tall enough for AMX, and of uneven strips.
  void expect_same_in_a_crowd(const Array& x, const Array& out) const {
    const auto crowd = [](const Array& rows) {
      Array copies{135, rows.width};
      for (int r = 0; r < copies.rows; ++r) std::copy_n(rows[r % rows.rows], rows.width, copies[r]);
      return copies;
    };
    expect_same_bits(multiply(subject_.alone, {crowd(x)}), crowd(out), "a larger batch");
  }

 private:
  Subject& subject_;
  Matrix matrix_;
  Array values_;
  Floats bias_;
  int width_;
};

void check_product(Subject& subject, Format format, ProductShape shape, Random& random) {
  const std::string name = kFormatNames[int(format)];
  const Array weights = random.array(shape.outputs, shape.inputs);
  const ProductCase product(subject, weights, format, shape.gated, random.floats(shape.outputs));
  expect_close_copy(product.values(), weights, format);
  subject.record("pack_" + name, product.values().values);

  const Array exact = exact_inputs(shape.rows, shape.inputs, random);
  product.expect_right(exact, product.multiply(subject.shared, {exact}), 0);

  Array x = random.array(shape.rows, shape.inputs);
  const Array out = product.multiply(subject.shared, {x});
  subject.record("linear_" + name, out.values);
  product.expect_same_in_pieces(x, out);
  product.expect_same_fused(x, random);
  if (format == Format::bf16 &&
      (subject.name.ends_with("avx512_bf16") || subject.name.ends_with("amx")))
    for (float& value : x.values) value = round_to_bf16(value);
  // Half a step of an int8 grid that reaches the sum of two inputs.
  product.expect_right(x, out, code_bits(format) ? 1.0 / 127 : 0);
}

// The greatest and least codes meet the greatest inputs, with every pattern of signs. The grid of
// any sound conversion holds these inputs to half a step, and a saturated sum is off by far more.
void check_extremes(Subject& subject, Format format) {
  const float most = float(1 << (code_bits(format) - 1));
  Array weights{16, kBlockInputs}, x{16, kBlockInputs};
  for (int signs = 0; signs < 16; ++signs) {
    for (int k = 0; k < kBlockInputs; ++k) {
      const bool negative = signs >> k % 4 & 1;
      weights[signs][k] = negative || k == 0 ? -1 : (most - 1) / most;
      x[signs][k] = negative ? -1 : 1;
    }
    // With only its ends in use, a slightly coarser grid would fit as well.
    if (format == Format::q8)
      for (int k = 1; k <= 4; ++k) weights[signs][kBlockInputs - k] = 1.0f / float(1 << k);
  }
  const ProductCase product(subject, weights, format, false, Floats(16));
  expect(product.values().values == weights.values, "weights on the grid must stay there");
  const Array out = product.multiply(subject.alone, {x});
  product.expect_right(x, out, 1.001 / 127);
  product.expect_same_in_pieces(x, out);
}

// Every finite 16-bit pattern, subnormal ones among them, comes back as it went in.
void check_lossless(Subject& subject, Format format) {
  const int fraction_bits = format == Format::f16 ? 10 : 7, width = 1 << fraction_bits;
  const int exponents = (1 << (15 - fraction_bits)) - 1, bias = exponents / 2;
  std::vector<uint16_t> stored;
  Array wanted{2 * exponents, width};
  for (int row = 0; row < wanted.rows; ++row) {
    const int exponent = row / 2, sign = row % 2;
    for (int fraction = 0; fraction < width; ++fraction) {
      stored.push_back(uint16_t(sign << 15 | exponent << fraction_bits | fraction));
      const float size = std::ldexp(float(exponent ? width + fraction : 2 * fraction),
                                    exponent - bias - fraction_bits);
      wanted[row][fraction] = sign ? -size : size;
    }
  }
  const StoredRows part{stored.data(), wanted.rows, format};
  const Matrix table(*subject.shared, {&part, 1}, width, format, false);
  expect_same_bits(values_of(subject, table), wanted, "a stored value");
}

// Where the high byte of each of a GGUF block's scales is, counted back from the end if negative.
std::vector<int> scale_bytes(Format format) {
  using enum Format;
  if (format == q2_k) return {-3, -1};
  if (format == q3_k || format == q6_k) return {-1};
  return coding_of(format).minimum ? std::vector{1, 3} : std::vector{format == mxfp4 ? 0 : 1};
}

// Any bytes are a block, as long as its scales are sane. Each block of the first row is all ones.
std::vector<uint8_t> random_blocks(Format format, int rows, int inputs, Random& random) {
  const int block_bytes = gguf_type(format).block_bytes;
  const size_t row_bytes = stored_row_bytes(format, inputs);
  std::vector<uint8_t> bytes(rows * row_bytes, 0xff);
  for (size_t i = row_bytes; i < bytes.size(); ++i) bytes[i] = uint8_t(random.below(256));
  for (size_t block = 0; block < bytes.size(); block += block_bytes)
    for (int at : scale_bytes(format))
      bytes[block + (at + block_bytes) % block_bytes] =
          uint8_t(format == Format::mxfp4 ? 122 + random.below(4)
                                          : random.below(2) << 7 | (0x14 + random.below(8)));
  return bytes;
}

// That the values are the file's is checked in Python, against the gguf package. Here they are the
// terms of the sum, in a matrix whose last rows are of another type.
void check_gguf_type(Subject& subject, Format format, Random& random) {
  constexpr int kInputs = 768, kFirst = 37, kOthers = 5, kRows = 28;
  const std::string name = kFormatNames[int(format)];
  const Format other = format == Format::q8 ? Format::q4_k : Format::q8;
  const auto first = random_blocks(format, kFirst, kInputs, random);
  const auto others = random_blocks(other, kOthers, kInputs, random);
  const StoredRows parts[] = {{first.data(), kFirst, format}, {others.data(), kOthers, other}};
  Array values{kFirst + kOthers, kInputs, {}};
  for (const StoredRows& part : parts) {
    const Array rows = values_of(subject, Matrix(*subject.alone, {&part, 1}, kInputs, {}, false));
    values.values.insert(values.values.end(), rows.values.begin(), rows.values.end());
  }
  subject.record("repack_" + name, values.values);

  const ProductCase product(subject, Matrix(*subject.shared, parts, kInputs, {}, false), values,
                            random.floats(values.rows));
  Array x = exact_inputs(kRows, kInputs, random);
  for (int k = 0; k < kInputs; ++k) x[0][k] = k % 2 ? 0 : 127.0f / 128;
  product.expect_right(x, product.multiply(subject.shared, {x}), 0);

  x = random.array(kRows, kInputs);
  std::fill_n(x[0], kInputs, 1.0f);  // the greatest inputs, to meet the greatest codes
  const Array out = product.multiply(subject.shared, {x});
  subject.record("gguf_" + name, out.values);
  product.expect_right(x, out, 1.001 / 127);
  product.expect_same_in_pieces(x, out);
  product.expect_same_in_a_crowd(x, out);
  product.expect_same_fused(x, random);
}

void check_activations(Subject& subject) {
  Random random;
  const Array x = random.array(40, 1, 8);
  const Matrix one = pack(*subject.alone, {1, 1, {1}}, Format::f32, false);
  const auto activated = [&](Activation activation) {
    const Array out = run(subject.alone, {x}, 1, [&](Program& p, View to, auto& in) {
      instructions::linear(p, to, in[0], one, {}, {}, 0, std::nullopt, activation);
    });
    subject.record("activations", out.values);
    return out.values;
  };
  const Floats relu = activated(Activation::relu), gelu = activated(Activation::gelu),
               swish = activated(Activation::silu), exact = activated(Activation::gelu_erf),
               squashed = activated(Activation::tanh);
  for (int i = 0; i < x.rows; ++i) {
    const double v = x.values[i], error = kRounding * std::abs(v);
    const double tanh = std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v));
    expect_near(relu[i], std::max(v, 0.0), 0, "relu");
    expect_near(gelu[i], v * (1 + tanh) / 2, error, "gelu");
    expect_near(exact[i], v * std::erfc(-v / std::numbers::sqrt2) / 2, error / 8, "gelu_erf");
    expect_near(squashed[i], std::tanh(v), kRounding / 8, "tanh");
    expect_near(swish[i], silu(v), error, "silu");
  }
}

// The digests of bfloat16 products are kept apart, as some instruction sets round their inputs.
std::string topic_of(const char* name, Format format) {
  return std::string(format == Format::bf16 ? "linear" : name) + "_" + kFormatNames[int(format)];
}

// Some outputs of a matrix, and what an adapter adds to them. Every format holds it exactly.
struct Module {
  int column;
  Array a, b;
  float scale = 0.3f;

  Module(int column, int outputs, int rank, int inputs, Random& random)
      : column(column), a(random.array(rank, inputs)), b(random.array(outputs, rank)) {
    for (Array* array : {&a, &b}) {
      for (float& value : array->values) value = std::round(value * 127) / 128;
      for (int row = 0; row < array->rows; ++row) (*array)[row][0] = 127.0f / 128;
    }
  }

  AdapterModule on(const Matrix& matrix) const {
    return {&matrix, a[0], b[0], column, b.rows, a.rows, scale};
  }

  void add_to(Sum& sum, const float* x, int output) const {
    if (output < column || output >= column + b.rows) return;
    for (int r = 0; r < a.rows; ++r) {
      const Sum thin = dot(x, a[r], a.width, 0, 0);
      const double weight = double(scale) * b[output - column][r];
      sum.value += weight * thin.value;
      sum.error += std::abs(weight) * thin.error;
    }
  }
};

// Sequences with a float32 adapter, none, and a narrower one that leaves some outputs alone.
void check_adapters(Subject& subject, Format format, bool gated, Random& random) {
  constexpr int kInputs = 37, kOutputs = 42, kRows = 18;
  const Array weights = random.array(kOutputs, kInputs), values = held(subject, weights, format);
  const Matrix matrix = pack(*subject.alone, weights, format, gated);
  const std::vector<Module> modules = {{0, kOutputs, 1, kInputs, random},
                                       {1, 18, 40, kInputs, random},
                                       {21, 21, 17, kInputs, random}};
  const AdapterModule parts[] = {modules[0].on(matrix), modules[1].on(matrix),
                                 modules[2].on(matrix)};
  const Adapter whole(*subject.alone, {parts, 1}, Format::f32);
  const Adapter partial(*subject.alone, {parts + 1, 2}, gated ? Format::q8 : Format::f16);

  const int width = kOutputs / (gated ? 2 : 1);
  const auto emit = [&](Program& p, View to, auto& in) {
    instructions::linear(p, to, in[0], matrix, {}, {}, 0, std::nullopt,
                         gated ? Activation::silu : Activation::none);
  };
  Batch batch{std::vector<int32_t>(kRows), {0, 0, 0, 0}, {3, 2, 8, 5}, {{}, {}, {}, {}}};
  batch.adapters = {&whole, nullptr, &partial, &whole};
  const Array x = exact_inputs(kRows, kInputs, random);
  const Array out = run(subject.shared, {x}, width, emit, batch);
  subject.record(topic_of("adapters", format), out.values);

  for (int s = 0, row = 0; row < kRows; ++s) {
    const Adapter* adapter = batch.adapters[s];
    Batch alone = stateless_batch(0, 1);
    if (adapter) alone.adapters = {adapter};
    for (const int end = row + batch.counts[s]; row < end; ++row) {
      expect_same_bits(run(subject.alone, {x.slice(row, 1)}, width, emit, alone), out.slice(row, 1),
                       "an adapted row alone");
      const auto sum = [&](int output) {
        Sum total = dot(x[row], values[output], kInputs, 0, 0);
        for (int m = 0; m < 3; ++m)
          if (adapter == (m ? &partial : &whole)) modules[m].add_to(total, x[row], output);
        return total;
      };
      for (int i = 0; i < width; ++i) {
        const Sum wanted = gated ? gate(sum(i), sum(width + i)) : sum(i);
        expect_near(out[row][i], wanted.value, wanted.error, "an adapted product");
      }
    }
  }
}

// Each expert's own products are checked above, so here they are the terms of the sum.
void check_experts(Subject& subject, Format format, int rows, int top_k, Random& random) {
  constexpr int kExperts = 4, kWidth = 19, kInner = 33;
  const Array x = random.array(rows, kWidth);
  Array logits{rows, kExperts};
  for (float& logit : logits.values) logit = float(random.below(3));  // full of ties
  for (int row = 0; row < rows; ++row) logits[row][2] = 2.5f;         // and one takes every row
  std::vector<Matrix> gate_ups, downs;
  std::vector<Array> results;
  const auto product = [&](const Array& input, const Matrix& matrix, int width, Activation f) {
    return run(subject.alone, {input}, width, [&](Program& p, View to, auto& in) {
      instructions::linear(p, to, in[0], matrix, {}, {}, 0, std::nullopt, f);
    });
  };
  for (int expert = 0; expert < kExperts; ++expert) {
    gate_ups.push_back(pack(*subject.alone, random.array(2 * kInner, kWidth), format, true));
    downs.push_back(pack(*subject.alone, random.array(kWidth, kInner), format, false));
    const Array inner = product(x, gate_ups.back(), kInner, Activation::silu);
    results.push_back(product(inner, downs.back(), kWidth, Activation::none));
  }
  const auto emit = [&](Program& p, View to, auto& in) {
    instructions::experts(p, to, in[0], in[1], gate_ups, downs, top_k, Activation::silu);
  };
  const Array out = run(subject.shared, {x, logits}, kWidth, emit);
  subject.record(topic_of("experts", format), out.values);
  expect_same_bits(
      run(subject.alone, {x.slice(rows - 1, 1), logits.slice(rows - 1, 1)}, kWidth, emit),
      out.slice(rows - 1, 1), "a routed row alone");

  for (int row = 0; row < rows; ++row) {
    std::vector<int> order = {0, 1, 2, 3};
    std::sort(order.begin(), order.end(), [&](int a, int b) {
      return std::pair(-logits[row][a], a) < std::pair(-logits[row][b], b);
    });
    for (int i = 0; i < kWidth; ++i) {
      double sum = 0, size = 0, mass = 0;
      for (int expert : std::span(order).first(top_k)) {
        const double weight = std::exp(double(logits[row][expert]));
        sum += weight * results[expert][row][i];
        size += weight * std::abs(results[expert][row][i]);
        mass += weight;
      }
      expect_near(out[row][i], sum / mass, kRounding * size / mass, "experts");
    }
  }
}

}  // namespace

void check_linear(Subject& subject) {
  subject.doing = "activations";
  check_activations(subject);
  for (int index = 0; index <= int(Format::q4); ++index) {
    const Format format = Format(index);
    Random random;
    subject.doing = kFormatNames[index];
    if (code_bits(format)) check_extremes(subject, format);
    if (format == Format::f16 || format == Format::bf16) check_lossless(subject, format);
    for (const ProductShape& shape : kProducts) {
      subject.doing = kFormatNames[index] + (" with inputs " + std::to_string(shape.inputs));
      check_product(subject, format, shape, random);
    }
    subject.doing = kFormatNames[index];
    for (bool gated : {false, true}) check_adapters(subject, format, gated, random);
    for (int top_k : {1, 4}) check_experts(subject, format, 5, top_k, random);
    if (format == Format::q4) check_experts(subject, format, kMostProductRows + 3, 2, random);
  }
  for (int index = int(Format::q8); index < kFormats; ++index) {
    Random random;
    subject.doing = std::string("GGUF's ") + kFormatNames[index];
    if (Format(index) != Format::q6) check_gguf_type(subject, Format(index), random);
  }
}

}  // namespace stretto::checks
