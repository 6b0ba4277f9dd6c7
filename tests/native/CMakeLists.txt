cmake_minimum_required(VERSION 3.18...3.30)
project(harness LANGUAGES CXX)

add_subdirectory(../.. jax_rnn EXCLUDE_FROM_ALL)

find_package(Threads REQUIRED)
add_executable(harness harness.cc)
target_compile_features(harness PRIVATE cxx_std_17)
target_include_directories(harness PRIVATE ../../ffi/cpu)
target_link_libraries(harness PRIVATE jax_rnn_cpu_core Threads::Threads)
