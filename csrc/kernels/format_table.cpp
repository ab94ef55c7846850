// The kernels of each weight format. Like `table.cpp`, it is compiled for each instruction set.
#include "kernels/linear.h"
#include "kernels/packing.h"

namespace stretto::STRETTO_ISA {

template <class F>
constexpr FormatKernels kernels_of() {
  FormatKernels kernels = {sizeof(typename F::Group) / F::kBlocks,
                           sizeof(typename F::Input),
                           nullptr,
                           unpack_row<F>,
                           prepare<F>,
                           multiply<F>,
                           sizeof(typename F::Input) == sizeof(BlockInputs)};
  if constexpr (requires(BlockValues& values, typename F::Group group) {
                  F::pack(values, group, 0);
                })
    kernels.pack = pack<F>;
  return kernels;
}

template <Format Name>
constexpr FormatKernels kFormat = kernels_of<CodeFormat<Name>>();
template <>
constexpr FormatKernels kFormat<Format::f32> = kernels_of<PlainFormat<float>>();
template <>
constexpr FormatKernels kFormat<Format::f16> = kernels_of<F16Format>();
template <>
constexpr FormatKernels kFormat<Format::bf16> = kernels_of<BF16Format>();

template <int... I>
constexpr FormatTable all_formats(std::integer_sequence<int, I...>) {
  return {{kFormat<Format(I)>...}};
}

extern constexpr FormatTable kFormatTable =
    all_formats(std::make_integer_sequence<int, kFormats>{});

}  // namespace stretto::STRETTO_ISA
