#include "isa.h"

#include "os.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#define STRETTO_DECLARE(isa)     \
  namespace stretto::isa {       \
  extern const Kernels kKernels; \
  }
STRETTO_DECLARE(portable)
STRETTO_DECLARE(avx2)
STRETTO_DECLARE(avx_vnni)
STRETTO_DECLARE(avx512)
STRETTO_DECLARE(avx512_vnni)
STRETTO_DECLARE(avx512_bf16)
STRETTO_DECLARE(amx)
STRETTO_DECLARE(neon)

namespace stretto {
namespace {

bool is_zen5_or_later() {
#ifdef __x86_64__
  __builtin_cpu_init();  // which may not have run yet while constants are made
  unsigned version, b, c, d;
  if (__builtin_cpu_is("amd") && __get_cpuid(1, &version, &b, &c, &d))
    return (version >> 8 & 0xf) + (version >> 20 & 0xff) >= 0x1a;  // its family
#endif
  return false;
}

}  // namespace

const bool kStreamsIntoL1 = is_zen5_or_later();

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets = {{"portable", &portable::kKernels}};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
#ifdef STRETTO_HAS_AVX2
  sets.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef STRETTO_HAS_AVX_VNNI  // which older compilers can target, but have no name for
  if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1)
    sets.push_back({"avx_vnni", &avx_vnni::kKernels});
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return sets;
#ifdef STRETTO_HAS_AVX512
  sets.push_back({"avx512", &avx512::kKernels});
#endif
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
#ifdef STRETTO_HAS_AVX512_VNNI
  sets.push_back({"avx512_vnni", &avx512_vnni::kKernels});
#endif
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
#ifdef STRETTO_HAS_AVX512_BF16
  sets.push_back({"avx512_bf16", &avx512_bf16::kKernels});
#endif
#ifdef STRETTO_HAS_AMX
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, the registers, and int8
  if (unsigned a, b, c, d;
      __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmx) == kAmx && may_use_amx())
    sets.push_back({"amx", &amx::kKernels});
#endif
#elif defined(STRETTO_HAS_NEON)
  if (has_arm_dot_product()) sets.push_back({"neon", &neon::kKernels});
#endif
  return sets;
}

}  // namespace stretto
