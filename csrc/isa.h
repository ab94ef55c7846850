// Which of the compiled instruction sets this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace stretto {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// From the slowest, which is always "portable", to the fastest.
std::vector<InstructionSet> instruction_sets();

}  // namespace stretto
