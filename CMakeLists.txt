cmake_minimum_required(VERSION 3.18...3.30)
project(jax_rnn LANGUAGES NONE)

option(JAX_RNN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(JAX_RNN_FFI_INCLUDE_DIR "" CACHE PATH "XLA's FFI headers; by default those of Python's jaxlib")

# The package works without its kernels, so a machine that cannot build them still gets it.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang C++ compiler was found, so jax_rnn is installed without its CPU "
                  "and GPU kernels. Everything will run, as the slower lax.scan. To get them, "
                  "install a C++17 compiler and reinstall jax_rnn with --no-cache-dir.")
  return()
endif()

if(NOT JAX_RNN_FFI_INCLUDE_DIR)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(JAX_RNN_FFI_INCLUDE_DIR "${jaxlib_dir}/include")
endif()
if(NOT EXISTS "${JAX_RNN_FFI_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "XLA's FFI headers were not found. Install jaxlib for ${Python_EXECUTABLE}, "
                      "or set JAX_RNN_FFI_INCLUDE_DIR.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
if(JAX_RNN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
endif()
find_package(Threads REQUIRED)

# Builds and installs libjax_rnn_NAME.so, which jax_rnn/_backends/library.py loads.
function(jax_rnn_add_library name)
  add_library(jax_rnn_${name} MODULE ${ARGN} "${PROJECT_SOURCE_DIR}/ffi/common/version.cc")
  target_include_directories(jax_rnn_${name} SYSTEM PRIVATE "${JAX_RNN_FFI_INCLUDE_DIR}")
  target_link_libraries(jax_rnn_${name} PRIVATE Threads::Threads)
  install(TARGETS jax_rnn_${name} LIBRARY DESTINATION jax_rnn/_native)
endfunction()

add_subdirectory(ffi/cpu)
add_subdirectory(ffi/cudnn)
add_subdirectory(ffi/cuda)
