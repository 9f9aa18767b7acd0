cmake_minimum_required(VERSION 3.18...4.0)
project(weightsmith LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(
  codecs STATIC
  native/apart.cpp
  native/block.cpp
  native/dispatch.cpp
  native/feedback.cpp
  native/frames.cpp
  native/golomb.cpp
  native/palette.cpp
  native/plan.cpp
  native/planes.cpp
  native/rans.cpp
  native/repeats.cpp
  native/kernels/portable.cpp
  native/planner/apart.cpp
  native/planner/deltas.cpp
  native/planner/magnitudes.cpp
  native/planner/planner.cpp
  native/planner/sample.cpp
  native/planner/scales.cpp
  native/planner/tables.cpp)
target_link_libraries(codecs PUBLIC Threads::Threads)

# The vector paths need GCC or Clang. On Windows that is Visual Studio's clang-cl, which the wheels are built with.
if(CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  # A fused multiply-add would change the last bit of a lossy value from one machine to the next.
  set(exact -ffp-contract=off -fno-trapping-math -fno-math-errno)
  if(MSVC)
    list(TRANSFORM exact PREPEND /clang:)
  endif()
  target_compile_options(codecs PRIVATE ${exact})
  set(processor "${CMAKE_SYSTEM_PROCESSOR}")
  if(CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  endif()
  if(processor MATCHES "^(x86_64|AMD64)$")
    target_compile_definitions(codecs PRIVATE WEIGHTSMITH_X86)
    target_sources(codecs PRIVATE native/kernels/avx2.cpp native/kernels/avx512.cpp)
    set(avx2 -mavx2 -mbmi -mbmi2 -mpopcnt)
    set(avx512 ${avx2} -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512vbmi2 -mvpclmulqdq -mpclmul -mprefer-vector-width=512)
    if(MSVC)
      list(TRANSFORM avx2 PREPEND /clang:)
      list(TRANSFORM avx512 PREPEND /clang:)
    endif()
    set_source_files_properties(native/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
    set_source_files_properties(native/kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
  elseif(processor MATCHES "^(aarch64|arm64)$")
    target_compile_definitions(codecs PRIVATE WEIGHTSMITH_ARM)
    target_sources(codecs PRIVATE native/kernels/neon.cpp)
    set_source_files_properties(native/kernels/neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8-a+crc)
  endif()
endif()

option(WEIGHTSMITH_SANITIZE "Build under ASan and UBSan, for fuzzing" OFF)
if(WEIGHTSMITH_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(codecs PUBLIC ${sanitizers} -g)
  target_link_options(codecs PUBLIC ${sanitizers})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native native/python/lossless.cpp native/python/lossy.cpp native/python/module.cpp)
target_link_libraries(_native PRIVATE codecs)
install(TARGETS _native LIBRARY DESTINATION weightsmith/codecs)
