// Checks every instruction set that this processor runs, and prints a line of
// "instruction-set topic digest" for each kind of result.
#include <cinttypes>

#include "harness.h"

#ifdef STRETTO_EMULATE
namespace stretto::emulated_avx512 {
extern const Kernels kKernels;
}
namespace stretto::emulated_avx512_vnni {
extern const Kernels kKernels;
}
namespace stretto::emulated_avx512_bf16 {
extern const Kernels kKernels;
}
namespace stretto::emulated_amx {
extern const Kernels kKernels;
}
#endif

namespace stretto::checks {
namespace {

std::vector<InstructionSet> all_sets() {
  std::vector<InstructionSet> sets = instruction_sets();
#ifdef STRETTO_EMULATE
  sets.push_back({"emulated_avx512", &emulated_avx512::kKernels});
  sets.push_back({"emulated_avx512_vnni", &emulated_avx512_vnni::kKernels});
  sets.push_back({"emulated_avx512_bf16", &emulated_avx512_bf16::kKernels});
  sets.push_back({"emulated_amx", &emulated_amx::kKernels});
#endif
  return sets;
}

bool passes(const InstructionSet& set) {
  Subject subject(set);
  bool passed = true;
  for (auto check : {check_rowwise, check_linear, check_attention, check_recurrent, check_picking,
                     check_filter}) {
    try {
      check(subject);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s, %s: %s\n", set.name.c_str(), subject.doing.c_str(), error.what());
      passed = false;
    }
  }
  for (const auto& [topic, digest] : subject.digests)
    std::printf("%s %s %016" PRIx64 "\n", set.name.c_str(), topic.c_str(), digest);
  return passed;
}

}  // namespace
}  // namespace stretto::checks

int main() {
  using namespace stretto::checks;
  check_pool();
  int failures = 0;
  for (const auto& set : all_sets()) failures += !passes(set);
  return failures > 0;
}
