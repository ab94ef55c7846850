cmake_minimum_required(VERSION 3.21)

# It comes before `project`, whose own errors do not say what to install.
if(SKBUILD AND NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/csrc/prerequisites.py
    OUTPUT_VARIABLE compiler OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE advice RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR " ${advice}")  # the space keeps it on one line
  endif()
  set(ENV{CXX} "${compiler}")
endif()

project(stretto LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Stretto's kernels need gcc or clang, not ${CMAKE_CXX_COMPILER_ID}.")
endif()
find_package(Threads REQUIRED)

set(STRETTO_ONLY "" CACHE STRING "The instruction sets to build beside portable. Empty builds all.")

# Exactness needs every multiply and add rounded as written.
set(STRETTO_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

add_library(stretto_core STATIC
  csrc/adapter.cpp
  csrc/attention_plan.cpp
  csrc/device.cpp
  csrc/filter.cpp
  csrc/frame.cpp
  csrc/gguf.cpp
  csrc/instructions/attention.cpp
  csrc/instructions/experts.cpp
  csrc/instructions/linear.cpp
  csrc/instructions/recurrent.cpp
  csrc/instructions/rowwise.cpp
  csrc/isa.cpp
  csrc/matrix.cpp
  csrc/os.cpp
  csrc/picking.cpp
  csrc/pool.cpp
  csrc/program.cpp
  csrc/roofline.cpp
  csrc/store.cpp)
target_include_directories(stretto_core PUBLIC csrc)
target_compile_options(stretto_core PRIVATE ${STRETTO_FLAGS})
target_link_libraries(stretto_core PUBLIC Threads::Threads)

# Without these, a tile's sums spill out of registers.
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  set(KERNEL_FLAGS "SHELL:-mllvm -inline-threshold=10000")  # its `flatten` goes only one call deep
else()
  set(KERNEL_FLAGS -fno-ipa-sra)  # gcc's `flatten` passes over the clones that this makes
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")  # the schedulers hoist too many loads
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    list(APPEND KERNEL_FLAGS "SHELL:-mllvm -enable-misched=false")
  else()
    list(APPEND KERNEL_FLAGS -fno-schedule-insns)
  endif()
endif()

# Compiles the one kernel source into `target`, in the namespace `isa`, with the flags that follow.
function(add_kernels target isa header)
  if(STRETTO_ONLY AND NOT isa IN_LIST STRETTO_ONLY AND NOT isa STREQUAL "portable")
    return()
  endif()
  add_library(kernels_${isa} OBJECT
    ${PROJECT_SOURCE_DIR}/csrc/kernels/format_table.cpp ${PROJECT_SOURCE_DIR}/csrc/kernels/table.cpp)
  target_include_directories(kernels_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(kernels_${isa} PRIVATE
    STRETTO_ISA=${isa} STRETTO_SIMD_HEADER="simd/${header}.h")
  target_compile_options(kernels_${isa} PRIVATE ${STRETTO_FLAGS} ${KERNEL_FLAGS} ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  string(TOUPPER ${isa} name)
  target_compile_definitions(${target} PRIVATE STRETTO_HAS_${name})
endfunction()

add_kernels(stretto_core portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(VNNI ${AVX512} -mavx512vnni -DSTRETTO_VNNI)
  set(BF16 ${VNNI} -mavx512bf16 -DSTRETTO_BF16)
  add_kernels(stretto_core avx2 avx2 ${AVX2})
  add_kernels(stretto_core avx_vnni avx2 ${AVX2} -mavxvnni -DSTRETTO_VNNI)
  add_kernels(stretto_core avx512 avx512 ${AVX512})
  add_kernels(stretto_core avx512_vnni avx512 ${VNNI})
  add_kernels(stretto_core avx512_bf16 avx512 ${BF16})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernels(stretto_core amx avx512 ${BF16} -DSTRETTO_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_kernels(stretto_core neon neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED
    COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NB_STATIC STABLE_ABI csrc/bindings.cpp)
  target_link_libraries(_core PRIVATE stretto_core)
  install(TARGETS _core LIBRARY DESTINATION stretto/backends/native)
else()
  add_subdirectory(tests/csrc)
endif()
