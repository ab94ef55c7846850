// Checks paged attention against its equation in double precision, however a sequence is cut.
#include "harness.h"

namespace stretto::checks {
namespace {

struct AttentionShape {
  int kv_heads, group, dim, length;
};

// Between them they cross blocks and segments, end inside a lane, and split a group of heads.
constexpr AttentionShape kAttentions[] = {
    {2, 3, 20, 140}, {1, 1, 80, 270}, {1, 50, 3, 131}, {1, 5, 64, 35}, {1, 2, 512, 18},
};

class AttentionCase {
 public:
  AttentionCase(AttentionShape shape, Format format, Random& random)
      : shape_(shape),
        format_(format),
        scale_(1 / std::sqrt(float(shape.dim))),
        q_(random.array(shape.length, shape.kv_heads * shape.group * shape.dim, 4)),
        k_(random.array(shape.length, shape.kv_heads * shape.dim)),
        v_(random.array(shape.length, shape.kv_heads * shape.dim)) {}

  // Feeds the sequence in steps whose sizes go round `steps`, to a store that starts full of NaN.
  Array attend(const std::shared_ptr<Device>& device, const std::vector<int>& steps) const {
    const auto store =
        std::make_shared<BlockStore>(2, shape_.kv_heads, shape_.dim, format_, 16 << 20);
    std::vector<int32_t> table;
    for (int block = divide_up(shape_.length, kLanes); block >= 0; --block) {
      std::memset(store->block(block), 0xff, store->block_bytes());
      if (block != 1) table.push_back(block);
    }
    const auto emit = [&](Program& p, View to, auto& in) {
      instructions::attention(p, to, in[0], in[1], in[2], 0, 1, scale_);
    };
    Array out{shape_.length, q_.width};
    for (int start = 0, count, step = 0; start < shape_.length; start += count, ++step) {
      count = lesser(steps[step % steps.size()], shape_.length - start);
      const Array piece =
          run(device, {q_.slice(start, count), k_.slice(start, count), v_.slice(start, count)},
              q_.width, emit, {std::vector<int32_t>(count), {start}, {count}, {{table}}}, {store});
      std::copy(piece.values.begin(), piece.values.end(), out[start]);
    }
    return out;
  }

  void expect_right(const Array& out) const {
    const Array keys = as_stored(k_), values = as_stored(v_);
    const int dim = shape_.dim;
    for (int row = 0; row < shape_.length; ++row) {
      for (int head = 0; head < shape_.kv_heads * shape_.group; ++head) {
        const int column = head / shape_.group * dim;
        std::vector<double> sums(dim);
        double mass = 0;
        for (int position = 0; position <= row; ++position) {
          const float *q = q_[row] + head * dim, *k = keys[position] + column;
          double score = 0;
          for (int d = 0; d < dim; ++d) score += double(q[d]) * k[d];
          const double weight = std::exp(score * scale_);
          for (int d = 0; d < dim; ++d) sums[d] += weight * values[position][column + d];
          mass += weight;
        }
        for (int d = 0; d < dim; ++d)
          expect_near(out[row][head * dim + d], sums[d] / mass, kRounding, "attention");
      }
    }
  }

 private:
  Array as_stored(Array array) const {
    if (format_ == Format::f16)
      for (float& value : array.values) value = round_to_f16(value);
    return array;
  }

  AttentionShape shape_;
  Format format_;
  float scale_;
  Array q_, k_, v_;
};

}  // namespace

void check_attention(Subject& subject) {
  Random random;
  for (Format format : {Format::f16, Format::f32}) {
    const std::string topic = std::string("attention_") + kFormatNames[int(format)];
    for (const AttentionShape& shape : kAttentions) {
      subject.doing = topic + " with heads of " + std::to_string(shape.dim);
      const AttentionCase attention(shape, format, random);
      const Array whole = attention.attend(subject.shared, {shape.length});
      attention.expect_right(whole);
      subject.record(topic, whole.values);
      expect_same_bits(attention.attend(subject.alone, {1, 2, 3, 4, 5, 6, 7, 30}), whole, "chunks");
      // Single tokens on several threads are split by segment.
      expect_same_bits(attention.attend(subject.shared, {126, 1, 1, 1, 1}), whole, "decoding");
    }
  }
}

}  // namespace stretto::checks
