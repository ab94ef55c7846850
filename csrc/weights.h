// How weights lie in memory. It is the same for every instruction set.
//
// A lane is an output, so nothing is summed across lanes. Sixteen outputs make a panel, and 32
// inputs a block. A matrix is [pair of panels][group of blocks], padded with zeros: one stream, in
// reading order. Every group is a whole number of cache lines.
#pragma once

#include "layout.h"

namespace stretto {

constexpr int kBlockInputs = 32;
constexpr int kPairOutputs = 2 * kLanes;

// Those from q8 on are coded. All but q6 hold the GGUF type of their name; q8 is Q8_0 and q4 Q4_0.
enum class Format {
  f32,
  f16,
  bf16,
  q8,
  q6,
  q4,
  q4_1,
  q5_0,
  q5_1,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  mxfp4
};
constexpr int kFormats = int(Format::mxfp4) + 1;

template <class Element>
struct FloatGroup {
  Element values[2][kBlockInputs][kLanes];
};
struct BF16Group {
  int32_t pairs[2][kBlockInputs / 2][kLanes];  // the even input in the low half
};

// What a four-bit code stands for, where that is not the code itself.
enum class Levels { even, iq4, fp4 };
alignas(16) static constexpr uint8_t kIQ4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                       129, 141, 153, 166, 181, 197, 217, 241};
alignas(16) static constexpr uint8_t kFP4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                       12, 11, 10, 9,  8,  6,  4,  0};

// A weight is scale * (level - offset) - minimum. A group is one block with a 16-bit scale and
// minimum. Or, with factors, it is eight blocks, and each run of inputs multiplies the group's
// scale and minimum by small integers of its own.
struct Coding {
  int bits, offset = 0;
  Levels levels = Levels::even;
  bool minimum = false;
  int run = kBlockInputs;
  int factor_bits = 0, factor_offset = 0;
  bool bf16_scale = false;  // rather than float16
};

static constexpr Coding coding_of(Format format) {
  using enum Levels;
  switch (format) {
    case Format::q8: return {.bits = 8, .offset = 128};
    case Format::q6: return {.bits = 6, .offset = 32};
    case Format::q4: return {.bits = 4, .offset = 8};
    case Format::q4_1: return {.bits = 4, .minimum = true};
    case Format::q5_0: return {.bits = 5, .offset = 16};
    case Format::q5_1: return {.bits = 5, .minimum = true};
    case Format::q2_k: return {.bits = 2, .minimum = true, .run = 16, .factor_bits = 4};
    case Format::q3_k:
      return {.bits = 3, .offset = 4, .run = 16, .factor_bits = 6, .factor_offset = 32};
    case Format::q4_k: return {.bits = 4, .minimum = true, .factor_bits = 6};
    case Format::q5_k: return {.bits = 5, .minimum = true, .factor_bits = 6};
    case Format::q6_k:
      return {.bits = 6, .offset = 32, .run = 16, .factor_bits = 8, .factor_offset = 128};
    case Format::iq4_nl: return {.bits = 4, .offset = 128, .levels = iq4};
    case Format::iq4_xs:
      return {.bits = 4, .offset = 128, .levels = iq4, .factor_bits = 8, .factor_offset = 32};
    case Format::mxfp4: return {.bits = 4, .offset = 12, .levels = fp4, .bf16_scale = true};
    default: return {.bits = 0};
  }
}

static constexpr bool is_coded(Format format) { return format >= Format::q8; }

// `Count` small unsigned integers for each lane. A quad is four consecutive ones, a byte each.
// Their bits are cut into planes 8, 4, 2 or 1 wide, the lowest bits in the widest, and a word holds
// one plane of as many quads as it can. So a quad is a shift and a mask for each plane.
template <int Bits, int Count>
struct Packed {
  int32_t words[Bits * Count / 32][kLanes];

  struct Plane {
    int word, shift;  // where it is kept
    int low_bit;      // and where it belongs in each byte
    uint32_t mask;    // of its width, in the lowest bits of each byte
  };
  [[gnu::always_inline]] static constexpr Plane plane(int width, int quad) {
    const int low_bit = Bits & ~(2 * width - 1), quads_per_word = 8 / width;
    return {low_bit * Count / 32 + quad / quads_per_word, quad % quads_per_word * width, low_bit,
            0x01010101u * ((1u << width) - 1)};
  }
};

template <Format F>
struct CodeGroup {
  static constexpr Coding kCoding = coding_of(F);
  static constexpr int kBlocks = kCoding.factor_bits ? 8 : 1;
  static constexpr int kRuns = kBlockInputs / kCoding.run;  // in a block
  static constexpr int kFactors =
      kRuns * (1 + kCoding.minimum);  // in a block: scales, then minimums

  uint16_t scales[1 + kCoding.minimum][2][kLanes];  // and minimums
  Packed<kCoding.factor_bits ? kCoding.factor_bits : 32, kBlocks * kFactors>
      factors[kCoding.factor_bits ? 2 : 0];
  Packed<kCoding.bits, kBlockInputs> codes[kBlocks][2];
};

}  // namespace stretto
