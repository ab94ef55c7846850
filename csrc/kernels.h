// The kernels of one instruction set. Each does one work item on one thread, and checks nothing.
#pragma once

#include "weights.h"

namespace stretto {

constexpr int kMostProductRows = 128;   // in one work item, so that its inputs stay in L2
constexpr int kMostAttentionRows = 48;  // query heads times tokens, in one work item
// In one work item of an encoder's attention: queries of one head, and the numbers in them.
constexpr int kMostEncoderQueries = 256, kMostEncoderFloats = 16 << 10;
constexpr int kMostHeadDim = 512;
// Attention is summed one segment at a time and the segments are merged in order. The boundaries
// are absolute, so the result does not depend on who computed which.
constexpr int kSegmentTokens = 128, kSegmentBlocks = kSegmentTokens / kLanes;
constexpr int kNoWindow = 1 << 30;
constexpr int kMostLowRankRows = 6, kMostRank = 512;
constexpr size_t kScratchBytes = 512 << 10;  // for each thread

// By the root mean square. With a bias it is a layer norm, which first takes away the mean.
struct Norm {
  const float* weight = nullptr;
  int width = 0;
  float eps = 0;
  const float* bias = nullptr;
};

// Plain gelu is its tanh form. `capped_glu` is for gated products alone: with the gate held below 7
// and the up within 7 of zero, it is gate * sigmoid(1.702 gate) * (up + 1).
enum class Activation { none, silu, gelu, relu, gelu_erf, tanh, sigmoid, capped_glu };

// out = residual + activation(inputs x weights + bias + delta). In a gated matrix each pair of
// panels is a gate and an up, and the activated gate multiplies the up.
struct Product {
  const void* weights;
  int blocks;
  const void* inputs;   // rows of blocks, as `prepare` wrote them
  size_t input_stride;  // in bytes
  const float* bias;    // may be null, as may `residual.data`
  bool gated;
  Rows residual, out;
  Activation activation = Activation::none;
  const float* const* deltas = nullptr;  // by row; it, or any row's, may be null
  int first_column = 0;  // of `out`, where these weights' outputs start; they end at its width
  int terms = 1;         // the rows of `inputs` that add up to each row
};

// Whether this processor reads memory fastest by prefetching into L1. Most keep more reads in
// flight for L2.
extern const bool kStreamsIntoL1;

// One module's part of an adapter: delta[column...] = scale * b (a x). Both are in panels:
// `a` is [rank / 16][inputs][16] and `b` is [outputs / 16][rank][16], padded with zeros. Each panel
// is followed by 16 floats, which multiply its lanes.
struct LowRank {
  const void *a, *b;
  int column, outputs, rank;
  float scale;
};

struct FormatKernels {
  size_t block_bytes;  // of a pair of panels
  size_t input_block_bytes;
  // Writes one panel from 16 rows in a float format; a null row is zeros. Null for a format that
  // only files bring.
  void (*pack)(const void* const* rows, Format stored, int inputs, void* pair, int panel);
  void (*unpack_row)(const void* pair, int panel, int lane, float* out, int inputs);
  // Normalises one row, if there is a weight, and converts it to what `multiply` reads. Each
  // further term is another row, of what those before it rounded away.
  void (*prepare)(const float* x, int width, const Norm& norm, int terms, void* out);
  void (*multiply)(const Product&, int pair, int first_row, int rows, void* scratch);
  bool reads_floats;  // so whole blocks that need no norm need no preparing either
};

struct FormatTable {
  FormatKernels rows[kFormats];
};

// One head of one token.
struct Query {
  const int32_t* table;
  int row, head;  // the head within its group
  int position;
  int begin, end;  // the positions that it sees
};

// A work item: some segments, for queries of one key-value head. Those of one sequence are in
// order.
struct Queries {
  const Query* queries = nullptr;
  int count = 0, kv_head = 0;
  int first_segment = 0, end_segment = 0;
  float* partials = nullptr;  // [segment][query], or null if one item has all of their segments
};

// What is added to a score, by head and by the key's position less the query's, in powers of two.
// Each head's row runs from -reach to reach, and repeats its ends for a segment more on each side.
struct DistanceBias {
  const float* table = nullptr;
  int reach = 0;
};

struct Attention {
  PagedLayer layer;
  Rows q, out;
  int group;  // how many query heads share each of the layer's
  float scale;
  DistanceBias bias = {};
  const float* sinks = nullptr;  // by head: a score with no value, in powers of two
};

// Attention within sequences that the batch holds whole.
struct EncoderAttention {
  Rows q, k, v, out;
  int dim, group;
  float scale;
  DistanceBias bias;      // the other way round: by the query's position less the key's
  int reach = kNoWindow;  // keys that are further from every query of an item can be passed over
};

// A work item: `count` neighbouring queries of one head, from the position `first` on.
struct EncoderQueries {
  int first_row, length;  // of their sequence
  int first, count, head;
};

// The first position that a token sees, if it sees `window` of them, its own included.
static constexpr int window_start(int position, int window) {
  return position < window ? 0 : position + 1 - window;
}

// A query's attention over some segments: `padded_dim` weighted sums, then its mass by lane, and
// then its peak score in every lane.
static constexpr int partial_floats(int padded_dim) { return padded_dim + 2 * kLanes; }

struct CacheKernels {
  void (*store)(const PagedLayer&, int block, int slot, int head, const float* k, const float* v);
  // Writes the output, or else one segment's partials. Meanwhile it fetches the start of `next`.
  void (*attend)(const Attention&, const Queries&, const Queries& next, void* scratch);
  // Writes the output from the partials of all the segments.
  void (*merge_segments)(const Attention&, const Queries&, void* scratch);
};

struct LowRankKernels {
  void (*narrow)(const float* values, size_t count, void* out);  // a multiple of 16
  void (*apply)(const LowRank&, Rows x, int rows, float* const* deltas);
};

// One sequence's tokens, and its state for one op of one layer.
struct Recurrence {
  int row, tokens;
  bool fresh;  // the state starts as zeros
  char* slots;
  size_t slot_bytes;
  int slot;
  const int32_t* saves;  // by row: the slot that gets a copy of the state after it, or -1
};

// activation(bias + the last `taps` inputs of each channel times its weights). The state is
// [taps - 1][channels padded to 16], oldest first, and the weights are [taps][channels].
struct Convolution {
  Rows x, out;
  const float *weights, *bias;
  int taps;
  Activation activation;
};

// With step = clamp(softplus(dt + dt_bias)) and for each n:
//   state[n] = state[n] * exp(step * a) + step * x * b[n],  out = sum(state[n] * c[n]) + d * x.
// A panel is 16 channels of one group; the state and the constants are by panel, padded with zeros.
struct Scan {
  Rows x, dt, b, c, out;
  const float *a, *d, *dt_bias;  // `a` is [panel][size][16] if `a_by_state`, and else [panel][16]
  bool a_by_state;
  int size, group_channels, head_channels;
  float least_step, most_step;
};

// The gated delta rule. For each head, with decay = exp(a * softplus(dt + dt_bias)):
//   change = sigmoid(b) * (v - decay * k . state),  state = decay * state + k (x) change,
// and out = q . state. A panel is 16 of a head's values, and its state is [size][16].
struct Delta {
  Rows q, k, v, dt, b, out;
  const float *a, *dt_bias;
  int size, head_values;
  int group;  // how many heads share each query and key
};
constexpr int kDeltaPanels = 2;  // in one work item

// out = bias + the convolution of max(x, slope * x) + each of the addends, which lie as `out` does.
// The weights are [outputs / 32][inputs / 32][tap][32 inputs][32 outputs], padded with zeros.
struct Filter {
  Rows x, out;
  const float *weights, *bias;
  const float* const* addends;
  int addend_count;
  int length;  // of `x`, beyond which it is zeros
  int taps, dilation, pad;
  float slope;
};
constexpr int kFilterBlock = 2 * kLanes, kFilterRows = 120;  // the second is the most in one call

struct Tally {
  int count = 0;
  double mass = 0;
};

struct Kernels {
  const FormatTable& formats;
  CacheKernels caches[kCacheTypes];
  void (*attend_in_encoder)(const EncoderAttention&, const EncoderQueries&, void* scratch);
  LowRankKernels q8_low_rank, f16_low_rank, f32_low_rank;
  void (*convolve)(const Convolution&, const Recurrence&, int first_panel, int end_panel);
  void (*scan)(const Scan&, const Recurrence&, int panel);
  void (*delta)(const Delta&, const Recurrence&, int head, int first_panel, int end_panel);
  void (*filter)(const Filter&, int first_row, int rows, float* scratch);

  void (*norm)(const float* x, int width, const Norm&, float* out);
  // Turns `dim` columns of each `step`.
  void (*rope)(const float* x, int width, const float* cos_sin, int dim, int step, float* out);
  void (*add)(const float* a, const float* b, int width, float* out);
  // out = x * activation(gate), where a gate that `is_one` number serves every column.
  void (*gate)(const float* x, const float* gate, bool is_one, Activation, int width, float* out);
  void (*limit)(const float* x, float least, float most, int width, float* out);
  // out = base + x * factor, where `base` may be null, or `out` itself.
  void (*scale)(const float* base, const float* x, float factor, int width, float* out);

  // Sets to minus infinity each logit whose bit is clear. Token 0 is the first word's lowest.
  void (*mask)(float* logits, int count, const int32_t* words);
  // The first greatest, or -1 if there is a NaN or nothing above minus infinity.
  int (*argmax)(const float* logits, int count);
  // Writes exp(logit - peak), and returns the sum.
  double (*weigh)(const float* logits, int count, float peak, float* weights);
  // Of the tokens whose logit is at least `floor`.
  Tally (*tally)(const float* logits, const float* weights, int count, float floor);
  // Writes the ids whose logit is in [floor, ceiling), in order, and returns how many there are.
  int (*collect)(const float* logits, int count, float floor, float ceiling, int* ids);

  // Leaves the calling thread's registers as other libraries expect to find them.
  void (*leave)();

  // For measuring the machine. Their results only keep the work from being optimised away.
  float (*read_memory)(const float* data, size_t count);
  float (*multiply_add)(long macs);
  float (*multiply_bytes)(long macs);

  const FormatKernels& format(Format f) const { return formats.rows[int(f)]; }
  const CacheKernels& cache(CacheType type) const { return caches[int(type)]; }
  const LowRankKernels& low_rank(Format f) const {
    return f == Format::q8 ? q8_low_rank : f == Format::f16 ? f16_low_rank : f32_low_rank;
  }
};

}  // namespace stretto
