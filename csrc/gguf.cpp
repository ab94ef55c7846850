#include "gguf.h"

#include <cstring>
#include <stdexcept>

namespace stretto {
namespace {

using Bytes = const uint8_t*;

// One row's part of a group, with a byte for each small integer.
struct Fields {
  uint16_t scales[2];  // the scale, and the minimum
  uint8_t factors[32];
  uint8_t codes[256];
};

template <class T>
T read(Bytes from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// GGUF's one way to pack: each `Stride` bytes hold `Stride` values in their lowest `Width` bits,
// then the next `Stride` in the bits above, and so on. This adds those to `out`, from `LowBit` up.
template <int Count, int Width, int Stride, int LowBit = 0>
void spread(Bytes __restrict from, uint8_t* __restrict out) {
  constexpr int kLayers = 8 / Width, kMask = (1 << Width) - 1;
  for (int chunk = 0; chunk < Count / (Stride * kLayers); ++chunk, from += Stride)
#pragma GCC unroll 8
    for (int layer = 0; layer < kLayers; ++layer, out += Stride)
      for (int i = 0; i < Stride; ++i)
        out[i] = (LowBit ? out[i] : 0) | (from[i] >> layer * Width & kMask) << LowBit;
}

// A float16 scale, for Q4_1 and Q5_1 a float16 to add, any fifth bits, and the nibbles.
template <int Bits, bool Minimum>
void read_plain(Bytes block, Fields& fields) {
  fields.scales[0] = read<uint16_t>(block);
  if (Minimum) fields.scales[1] = read<uint16_t>(block + 2) ^ 0x8000;
  block += Minimum ? 4 : 2;
  spread<32, 4, 16>(block + (Bits == 5 ? 4 : 0), fields.codes);
  if (Bits == 5) spread<32, 1, 1, 4>(block, fields.codes);
}

void read_q8(Bytes block, Fields& fields) {
  fields.scales[0] = read<uint16_t>(block);
  for (int i = 0; i < 32; ++i) fields.codes[i] = block[2 + i] ^ 0x80;
}

// The scale is two to the power of the first byte less 128, which bfloat16 holds exactly.
void read_mxfp4(Bytes block, Fields& fields) {
  fields.scales[0] = uint16_t(block[0] < 2 ? 0x20 << block[0] : (block[0] - 1) << 7);
  spread<32, 4, 16>(block + 1, fields.codes);
}

void read_q2_k(Bytes block, Fields& fields) {
  spread<32, 4, 2>(block, fields.factors);
  spread<256, 2, 32>(block + 16, fields.codes);
  std::memcpy(fields.scales, block + 80, 4);
}

void read_q3_k(Bytes block, Fields& fields) {
  spread<256, 2, 32>(block + 32, fields.codes);
  spread<256, 1, 32, 2>(block, fields.codes);
  spread<16, 4, 8>(block + 96, fields.factors);
  spread<16, 2, 4, 4>(block + 104, fields.factors);
  fields.scales[0] = read<uint16_t>(block + 108);
}

// Q4_K and Q5_K. The first four blocks' factors fill the low six bits of eight bytes. The others'
// have a nibble in the next four bytes, and their top two bits above the first four's.
template <int Bits>
void read_k(Bytes block, Fields& fields) {
  std::memcpy(fields.scales, block, 4);
  for (int b = 0; b < 4; ++b) {
    for (int minimum = 0; minimum < 2; ++minimum) {
      const int byte = block[4 + 4 * minimum + b], nibble = block[12 + b] >> 4 * minimum & 15;
      fields.factors[2 * b + minimum] = byte & 63;
      fields.factors[8 + 2 * b + minimum] = uint8_t(nibble | byte >> 6 << 4);
    }
  }
  spread<256, 4, 32>(block + (Bits == 5 ? 48 : 16), fields.codes);
  if (Bits == 5) spread<256, 1, 32, 4>(block + 16, fields.codes);
}

void read_q6_k(Bytes block, Fields& fields) {
  spread<256, 4, 64>(block, fields.codes);
  spread<256, 2, 32, 4>(block + 128, fields.codes);
  for (int i = 0; i < 16; ++i) fields.factors[i] = block[192 + i] ^ 0x80;
  fields.scales[0] = read<uint16_t>(block + 208);
}

void read_iq4_xs(Bytes block, Fields& fields) {
  fields.scales[0] = read<uint16_t>(block);
  spread<8, 4, 1>(block + 4, fields.factors);
  spread<8, 2, 1, 4>(block + 2, fields.factors);
  spread<256, 4, 16>(block + 8, fields.codes);
}

template <int Bits, int Count>
void put(Bytes values, Packed<Bits, Count>& packed, int lane) {
  uint32_t words[Bits * Count / 32] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < Count / 4; ++quad) {
#pragma GCC unroll 4
    for (int width = 1; width <= 8; width *= 2) {
      if (!(Bits & width)) continue;
      const auto [word, shift, low_bit, mask] = packed.plane(width, quad);
      words[word] |= (read<uint32_t>(values + 4 * quad) >> low_bit & mask) << shift;
    }
  }
  for (int word = 0; word < Bits * Count / 32; ++word)
    packed.words[word][lane] = int32_t(words[word]);
}

template <Format F, int BlockBytes, auto Read>
[[gnu::flatten]] void repack(const void* const* rows, int inputs, void* pair, int panel) {
  using Group = CodeGroup<F>;
  for (int g = 0; g < inputs / (Group::kBlocks * kBlockInputs); ++g) {
    Group& group = static_cast<Group*>(pair)[g];
    for (int lane = 0; lane < kLanes; ++lane) {
      Fields fields;
      if (rows[lane])
        Read(static_cast<Bytes>(rows[lane]) + size_t(g) * BlockBytes, fields);
      else
        fields = {};
      for (int i = 0; i <= Group::kCoding.minimum; ++i)
        group.scales[i][panel][lane] = fields.scales[i];
      if constexpr (Group::kBlocks > 1) put(fields.factors, group.factors[panel], lane);
      for (int b = 0; b < Group::kBlocks; ++b)
        put(fields.codes + b * kBlockInputs, group.codes[b][panel], lane);
    }
  }
}

template <Format F, int BlockBytes, auto Read>
constexpr GGUFType kType = {CodeGroup<F>::kBlocks * kBlockInputs, BlockBytes,
                            repack<F, BlockBytes, Read>};

}  // namespace

GGUFType gguf_type(Format format) {
  using enum Format;
  switch (format) {
    case q8: return kType<q8, 34, read_q8>;
    case q4: return kType<q4, 18, read_plain<4, false>>;
    case q4_1: return kType<q4_1, 20, read_plain<4, true>>;
    case q5_0: return kType<q5_0, 22, read_plain<5, false>>;
    case q5_1: return kType<q5_1, 24, read_plain<5, true>>;
    case q2_k: return kType<q2_k, 84, read_q2_k>;
    case q3_k: return kType<q3_k, 110, read_q3_k>;
    case q4_k: return kType<q4_k, 144, read_k<4>>;
    case q5_k: return kType<q5_k, 176, read_k<5>>;
    case q6_k: return kType<q6_k, 210, read_q6_k>;
    case iq4_nl: return kType<iq4_nl, 18, read_plain<4, false>>;
    case iq4_xs: return kType<iq4_xs, 136, read_iq4_xs>;
    case mxfp4: return kType<mxfp4, 17, read_mxfp4>;
    default: throw std::invalid_argument("no file holds blocks of that format");
  }
}

}  // namespace stretto
