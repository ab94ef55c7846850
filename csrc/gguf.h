// Moves rows of GGUF's quantised blocks into panels, without changing a weight's value.
#pragma once

#include "weights.h"

namespace stretto {

struct GGUFType {
  int block_inputs, block_bytes;  // as the file counts blocks
  // Writes one panel from 16 rows, of any alignment. A null row is zeros.
  void (*repack)(const void* const* rows, int inputs, void* pair, int panel);
};

// Throws unless files hold that coded format.
GGUFType gguf_type(Format format);

}  // namespace stretto
