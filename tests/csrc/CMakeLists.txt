# The check program: the core against scalar oracles, with no Python, so that it runs anywhere.
option(STRETTO_EMULATE "Add the AVX-512 and AMX kernels, on intrinsics that any processor can run" OFF)

add_executable(check
  attention.cpp filter.cpp linear.cpp main.cpp picking.cpp pool.cpp recurrent.cpp rowwise.cpp)
set_target_properties(check PROPERTIES UNITY_BUILD ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_options(check PRIVATE ${STRETTO_FLAGS} -O1)
target_link_libraries(check PRIVATE stretto_core)

if(STRETTO_EMULATE)
  unset(KERNEL_FLAGS)  # these are not for speed
  set(EMULATED -O1 -DSTRETTO_EMULATED -include ${CMAKE_CURRENT_SOURCE_DIR}/emulated_amx.h)
  add_kernels(check emulated_avx512 avx512 ${EMULATED})
  add_kernels(check emulated_avx512_vnni avx512 ${EMULATED} -DSTRETTO_VNNI)
  add_kernels(check emulated_avx512_bf16 avx512 ${EMULATED} -DSTRETTO_VNNI -DSTRETTO_BF16)
  add_kernels(check emulated_amx avx512 ${EMULATED} -DSTRETTO_VNNI -DSTRETTO_BF16 -DSTRETTO_AMX)
  target_compile_definitions(check PRIVATE STRETTO_EMULATE)
endif()
