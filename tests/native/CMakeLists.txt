cmake_minimum_required(VERSION 3.18...3.30)
project(harness LANGUAGES CXX)

add_subdirectory(../.. jax_rnn EXCLUDE_FROM_ALL)

find_package(Threads REQUIRED)
foreach(name harness matrix_harness program_harness)
  add_executable(${name} ${name}.cc)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE ../../ffi/cpu)
  target_link_libraries(${name} PRIVATE jax_rnn_cpu_core Threads::Threads)
endforeach()
