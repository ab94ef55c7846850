// Compiled once for each instruction set, into a namespace of that name.
//
// Kernels call no function from the standard library that might be left out of line: the linker
// keeps one copy of each, and it could be one that this processor cannot run.
#include "kernels/attention.h"
#include "kernels/encoder_attention.h"
#include "kernels/filter.h"
#include "kernels/limits.h"
#include "kernels/logits.h"
#include "kernels/low_rank.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#ifdef STRETTO_AMX
#include "simd/amx.h"
#endif

namespace stretto::STRETTO_ISA {

extern const FormatTable kFormatTable;  // apart, as it takes the longest to compile

template <class E>
constexpr CacheKernels kCache = {store_position<E>, attend<E>, merge_segments};

static void leave() {
#ifdef STRETTO_AMX
  amx::release();
#endif
}

extern constexpr Kernels kKernels = {
    .formats = kFormatTable,
    .caches = {kCache<float>, kCache<uint16_t>, kCache<int8_t>},  // as in `CacheType`
    .attend_in_encoder = attend_in_encoder,
    .q8_low_rank = {narrow<int8_t>, apply_low_rank<int8_t>},
    .f16_low_rank = {narrow<uint16_t>, apply_low_rank<uint16_t>},
    .f32_low_rank = {narrow<float>, apply_low_rank<float>},
    .convolve = convolve,
    .scan = scan,
    .delta = delta,
    .filter = filter,
    .norm = norm,
    .rope = rope,
    .add = add,
    .gate = gate,
    .limit = limit,
    .scale = scale,
    .mask = mask,
    .argmax = argmax,
    .weigh = weigh,
    .tally = tally,
    .collect = collect,
    .leave = leave,
    .read_memory = read_memory,
    .multiply_add = multiply_add,
    .multiply_bytes = multiply_bytes,
};

}  // namespace stretto::STRETTO_ISA
