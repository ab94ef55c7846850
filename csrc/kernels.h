// The kernels of one instruction set. Each does one work item on one thread, and checks nothing.
#pragma once

#include "layout.h"

namespace stretto {

constexpr int kMostProductRows = 128;   // in one work item, so that its inputs stay in L2
constexpr int kMostAttentionRows = 48;  // query heads times tokens, in one work item
constexpr int kMostHeadDim = 512;
// Attention is summed one segment at a time and the segments are merged in order. The boundaries
// are absolute, so the result does not depend on who computed which.
constexpr int kSegmentTokens = 128;
constexpr size_t kScratchBytes = 512 << 10;  // for each thread

struct Norm {
  const float* weight = nullptr;
  int width = 0;
  float eps = 0;
};

// out = residual + finish(inputs x weights + bias). In a gated matrix each pair of panels is a gate
// and an up, and `finish` joins them.
struct Product {
  const void* weights;
  int blocks;
  const void* inputs;  // [rows][blocks], as `prepare` wrote them
  const float* bias;   // may be null, as may `residual.data`
  bool gated;
  Rows residual, out;
};

struct FormatKernels {
  size_t block_bytes, input_block_bytes;
  // Writes one panel from 16 rows in a float format; a null row is zeros.
  void (*pack)(const void* const* rows, Format stored, int inputs, void* pair, int panel);
  void (*unpack_row)(const void* pair, int panel, int lane, float* out, int inputs);
  // Normalises one row, if there is a weight, and converts it to what `multiply` reads.
  void (*prepare)(const float* x, int width, const Norm& norm, void* out);
  void (*multiply)(const Product&, int pair, int first_row, int rows, void* scratch);
};

// Some query heads that share a key-value head, for consecutive tokens of one sequence.
struct Queries {
  const int32_t* table;
  int row, position, tokens;  // the first token's row and position
  int kv_head, first_head, heads;
};

struct Attention {
  PagedLayer layer;
  Rows q, out;
  float scale;
};

// A row's attention over some segments: `padded_dim` weighted sums, then its peak score and mass.
static constexpr int partial_floats(int padded_dim) { return padded_dim + kLanes; }

struct CacheKernels {
  void (*store)(const PagedLayer&, int block, int slot, int head, const float* k, const float* v);
  void (*attend)(const Attention&, const Queries&, void* scratch);
  // The same in two parts, for single tokens. `partials` is [segment][head].
  void (*attend_segment)(const Attention&, const Queries&, int segment, float* partials,
                         void* scratch);
  void (*merge_segments)(const Attention&, const Queries&, float* partials);
};

struct Tally {
  int count = 0;
  double mass = 0;
};

struct Kernels {
  FormatKernels formats[kFormats];
  CacheKernels f16_cache, f32_cache;

  void (*norm)(const float* x, int width, const Norm&, float* out);
  void (*rope)(const float* x, int width, const float* cos_sin, int dim, float* out);
  void (*add)(const float* a, const float* b, int width, float* out);

  // The first greatest, or -1 if there is a NaN or nothing above minus infinity.
  int (*argmax)(const float* logits, int count);
  // Writes exp(logit - peak), and returns the sum.
  double (*weigh)(const float* logits, int count, float peak, float* weights);
  // Of the tokens whose logit is at least `floor`.
  Tally (*tally)(const float* logits, const float* weights, int count, float floor);

  // For measuring the machine. Their results only keep the work from being optimised away.
  float (*read_memory)(const float* data, size_t count);
  float (*multiply_add)(long macs);
};

}  // namespace stretto
