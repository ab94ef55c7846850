// Checks each kind of attention against its equation in double precision, however a sequence is
// cut.
#include <utility>

#include "harness.h"

namespace stretto::checks {
namespace {

constexpr const char* kCacheNames[kCacheTypes] = {"f32", "f16", "q8"};
constexpr CacheType kTypes[] = {CacheType::f32, CacheType::f16, CacheType::q8};

struct AttentionShape {
  int kv_heads, group, dim, length;
  int window = kNoWindow, reach = -1;  // no bias, unless it has a reach
};

// Between them they cross blocks and segments, end inside a lane, and split a group of heads.
constexpr AttentionShape kAttentions[] = {
    {2, 3, 20, 140}, {1, 1, 80, 270}, {1, 50, 3, 131}, {1, 5, 64, 35}, {1, 2, 512, 18},
};
// Windows of one, within a block, over blocks and over a segment; biases short and long.
constexpr AttentionShape kWindowsAndBiases[] = {
    {1, 1, 3, 135, 1},        {2, 3, 5, 140, 5, 2},         {1, 2, 17, 150, 37},
    {1, 1, 4, 280, 130, 140}, {1, 50, 1, 20, kNoWindow, 0},
};
constexpr AttentionShape kEncoders[] = {{1, 1, 3, 1},
                                        {2, 2, 17, 16, kNoWindow, 20},
                                        {2, 1, 4, 270, kNoWindow, 3},
                                        {1, 1, 72, 73},
                                        {1, 1, 512, 35}};

Array rows_at(const Array& array, const std::vector<int32_t>& rows) {
  Array picked{int(rows.size()), array.width};
  for (int i = 0; i < picked.rows; ++i) std::copy_n(array[rows[i]], array.width, picked[i]);
  return picked;
}

class AttentionCase {
 public:
  AttentionCase(AttentionShape shape, CacheType type, Random& random)
      : shape_(shape),
        type_(type),
        scale_(1 / std::sqrt(float(shape.dim))),
        q_(random.array(shape.length, shape.kv_heads * shape.group * shape.dim, 4)),
        k_(random.array(shape.length, shape.kv_heads * shape.dim)),
        v_(random.array(shape.length, shape.kv_heads * shape.dim)),
        bias_(random.floats(
            shape.reach < 0 ? 0 : shape.kv_heads * shape.group * (2 * shape.reach + 1))) {}

  // Feeds the sequence in steps whose sizes go round `steps`, to a store that starts full of NaN.
  Array attend(const std::shared_ptr<Device>& device, const std::vector<int>& steps) const {
    std::vector<int32_t> table;
    const auto store = ruined_store(table);
    const auto emit = [&](Program& p, View to, auto& in) {
      instructions::attention(p, to, in[0], in[1], in[2], 0, 1, scale_, bias_);
    };
    Array out{shape_.length, q_.width};
    for (int start = 0, count, step = 0; start < shape_.length; start += count, ++step) {
      count = lesser(steps[step % steps.size()], shape_.length - start);
      std::fill_n(table.begin(), std::max(0, start + 1 - shape_.window) / kLanes, -1);
      const Array piece =
          run(device, {q_.slice(start, count), k_.slice(start, count), v_.slice(start, count)},
              q_.width, emit, {std::vector<int32_t>(count), {start}, {count}, {{table}}}, {store});
      std::copy(piece.values.begin(), piece.values.end(), out[start]);
    }
    return out;
  }

  // The tokens at these positions once more, in one step, as sequences that share their blocks.
  Array branch(const std::shared_ptr<Device>& device, const std::vector<int32_t>& positions) const {
    std::vector<int32_t> table;
    const auto store = ruined_store(table);
    const auto emit = [&](Program& p, View to, auto& in) {
      instructions::attention(p, to, in[0], in[1], in[2], 0, 1, scale_, bias_);
    };
    run(device, {q_, k_, v_}, q_.width, emit,
        {std::vector<int32_t>(shape_.length), {0}, {shape_.length}, {{table}}}, {store});
    const size_t count = positions.size();
    Batch batch = {std::vector<int32_t>(count), positions, std::vector<int32_t>(count, 1), {}};
    int spare = table[0];
    for (int position : positions) {
      batch.tables.push_back({table});
      store->copy(table[position / kLanes], ++spare);
      batch.tables.back()[0][position / kLanes] = spare;
    }
    return run(device, {rows_at(q_, positions), rows_at(k_, positions), rows_at(v_, positions)},
               q_.width, emit, batch, {store});
  }

  // Two copies of the sequence, whose results must agree.
  Array encode(const std::shared_ptr<Device>& device) const {
    const int length = shape_.length;
    std::vector<Array> twice;
    for (const Array* x : {&q_, &k_, &v_}) {
      twice.push_back({2 * length, x->width});
      for (int row : {0, length}) std::copy(x->values.begin(), x->values.end(), twice.back()[row]);
    }
    const auto emit = [&](Program& p, View to, auto& in) {
      instructions::encoder_attention(p, to, in[0], in[1], in[2], shape_.dim, scale_, bias_);
    };
    const Array out = run(device, twice, q_.width, emit,
                          {std::vector<int32_t>(2 * length), {0, 0}, {length, length}, {{}, {}}});
    expect_same_bits(out.slice(length, length), out.slice(0, length), "a second input");
    return out.slice(0, length);
  }

  // Remembers all the keys and values, and then attends to them from the first `rows` queries.
  Array cross(const std::shared_ptr<Device>& device, int rows) const {
    const int length = shape_.length;
    std::vector<int32_t> table;
    const auto store = ruined_store(table);
    run(device, {k_, v_}, 1,
        [](Program& p, View, auto& in) { instructions::remember(p, in[0], in[1], 0, 1); },
        {std::vector<int32_t>(length), {0}, {length}, {{table}}}, {store});
    const auto emit = [&](Program& p, View to, auto& in) {
      instructions::cross_attention(p, to, in[0], 0, 1, scale_);
    };
    return run(device, {q_.slice(0, rows)}, q_.width, emit,
               {std::vector<int32_t>(rows), {500}, {rows}, {{table}}, {length}}, {store});
  }

  void expect_right(const Array& out, bool causal) const {
    const Array keys = as_stored(k_, mixed_run(shape_.dim)), values = as_stored(v_, 1);
    const int dim = shape_.dim;
    for (int row = 0; row < out.rows; ++row) {
      for (int head = 0; head < shape_.kv_heads * shape_.group; ++head) {
        const int column = head / shape_.group * dim;
        std::vector<double> sums(dim);
        double mass = 0;
        const int end = causal ? row + 1 : shape_.length;
        for (int position = std::max(0, end - shape_.window); position < end; ++position) {
          const float *q = q_[row] + head * dim, *k = keys[position] + column;
          double score = 0;
          for (int d = 0; d < dim; ++d) score += double(q[d]) * k[d];
          const double weight = std::exp(score * scale_ + bias(head, position - row));
          for (int d = 0; d < dim; ++d) sums[d] += weight * values[position][column + d];
          mass += weight;
        }
        for (int d = 0; d < dim; ++d)
          expect_near(out[row][head * dim + d], sums[d] / mass, kRounding, "attention");
      }
    }
  }

 private:
  std::shared_ptr<Store> ruined_store(std::vector<int32_t>& table) const {
    const auto store = std::make_shared<BlockStore>(2, shape_.kv_heads, shape_.dim, type_, 16 << 20,
                                                    shape_.window);
    for (int block = divide_up(shape_.length, kLanes); block >= 0; --block) {
      std::memset(store->block(block), 0xff, store->block_bytes());
      if (block != 1) table.push_back(block);
    }
    return store;
  }

  double bias(int head, int distance) const {
    const int reach = shape_.reach;
    return reach < 0 ? 0
                     : bias_[head * (2 * reach + 1) + reach + std::clamp(distance, -reach, reach)];
  }

  // Multiplies each run by a Hadamard matrix. Doing it twice multiplies by the run.
  static void mix(Floats& x, size_t run) {
    for (size_t apart = 1; apart < run; apart *= 2)
      for (size_t i = 0; i < x.size(); ++i)
        if (!(i & apart)) x[i + apart] = std::exchange(x[i], x[i] + x[i + apart]) - x[i + apart];
  }

  Array as_stored(Array array, int run) const {
    if (type_ == CacheType::f16)
      for (float& value : array.values) value = round_to_f16(value);
    if (type_ != CacheType::q8) return array;
    mix(array.values, run);
    for (size_t at = 0; at < array.values.size(); at += shape_.dim) {
      const auto head = std::span(array.values).subspan(at, shape_.dim);
      float peak = 0;
      for (float value : head) peak = std::max(peak, std::abs(value));
      const float scale = peak / 127;
      for (float& value : head) value = std::nearbyint(value / scale) * scale / float(run);
    }
    mix(array.values, run);
    return array;
  }

  AttentionShape shape_;
  CacheType type_;
  float scale_;
  Array q_, k_, v_;
  Floats bias_;
};

void check_causal(Subject& subject, AttentionShape shape, CacheType type, Random& random) {
  const std::string topic = std::string("attention_") + kCacheNames[int(type)];
  subject.doing = topic + " with heads of " + std::to_string(shape.dim);
  const AttentionCase attention(shape, type, random);
  const Array whole = attention.attend(subject.shared, {shape.length});
  attention.expect_right(whole, true);
  subject.record(topic, whole.values);
  expect_same_bits(attention.attend(subject.alone, {1, 2, 3, 4, 5, 6, 7, 30}), whole, "chunks");
  // Single tokens on several threads are split by segment.
  expect_same_bits(attention.attend(subject.shared, {126, 1, 1, 1, 1}), whole, "decoding");
  const int last = shape.length - 1;
  const std::vector<int32_t> positions = {last, last / 2, last - 1, 0, last, last - 2};
  expect_same_bits(attention.branch(subject.shared, positions), rows_at(whole, positions),
                   "a shared prefix");
}

void check_encoder(Subject& subject, AttentionShape shape, Random& random) {
  subject.doing = "an encoder's input of " + std::to_string(shape.length);
  const AttentionCase encoder(shape, CacheType::f32, random);
  const Array encoded = encoder.encode(subject.shared);
  encoder.expect_right(encoded, false);
  subject.record("encoder_attention", encoded.values);
  expect_same_bits(encoder.encode(subject.alone), encoded, "one thread");

  shape.reach = -1;
  for (CacheType type : kTypes) {
    const AttentionCase decoder(shape, type, random);
    const Array out = decoder.cross(subject.alone, lesser(7, shape.length));
    decoder.expect_right(out, false);
    subject.record("cross_attention", out.values);
    expect_same_bits(decoder.cross(subject.shared, 1), out.slice(0, 1), "decoding");
  }
}

// Sharing changes no bit, so only the plan shows that it happens.
void check_plan(Subject& subject) {
  subject.doing = "planning attention";
  constexpr int kGroup = 3, kSegments = 4;
  const PagedLayer layer = BlockStore::shape(2, 64, CacheType::f16);
  std::vector<std::vector<int32_t>> tables;
  std::vector<Span> spans;
  for (int prefix : {7, 5, 7, 6, 5, 7}) {
    tables.emplace_back(kSegments * kSegmentBlocks, 100 + int(spans.size()));
    std::fill_n(tables.back().begin(), 2 * kSegmentBlocks, prefix);
    spans.push_back({tables.back().data(), int(spans.size()), kSegments * kSegmentTokens - 1, 1});
  }
  AttentionPlan plan;
  plan.make(spans, layer, kNoWindow, kGroup, 1);
  std::vector<int> sequences;
  for (const auto& bundle : plan.bundles) sequences.push_back(bundle.count / kGroup);
  expect(sequences == std::vector{2, 1, 3} && plan.pieces.size() == 3, "a bundle for each prefix");
  plan.make({spans[0]}, layer, kNoWindow, kGroup, 64);
  expect(plan.pieces.size() == kSegments, "one stream on many threads is cut by segment");
}

}  // namespace

void check_attention(Subject& subject) {
  check_plan(subject);
  Random random;
  for (CacheType type : kTypes) {
    for (const AttentionShape& shape : kAttentions) check_causal(subject, shape, type, random);
    for (const AttentionShape& shape : kWindowsAndBiases)
      check_causal(subject, shape, type, random);
  }
  for (const AttentionShape& shape : kEncoders) check_encoder(subject, shape, random);
}

}  // namespace stretto::checks
