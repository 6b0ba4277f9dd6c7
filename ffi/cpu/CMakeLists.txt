# The kernel without XLA, which tests/native also links.
add_library(jax_rnn_cpu_core OBJECT
  backward.cc forward.cc instruction_sets.cc plan.cc scratch.cc sequences.cc threads.cc
  interpreter/interpret.cc interpreter/program.cc)

# Only vector/kernels.cc is built with wider instructions, once for each set.
function(add_instruction_set name)
  add_library(jax_rnn_cpu_${name} OBJECT vector/kernels.cc)
  target_compile_definitions(jax_rnn_cpu_${name} PRIVATE JAX_RNN_ISA=${name})
  target_compile_options(jax_rnn_cpu_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(jax_rnn_cpu_core INTERFACE $<TARGET_OBJECTS:jax_rnn_cpu_${name}>)
endfunction()

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR can name the host rather than the target.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef JAX_RNN_X86_64)
check_cxx_symbol_exists(__aarch64__ cstddef JAX_RNN_AARCH64)
if(JAX_RNN_AARCH64)
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()
if(JAX_RNN_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mfma)
endif()

jax_rnn_add_library(cpu binding.cc interpreter/binding.cc)
target_link_libraries(jax_rnn_cpu PRIVATE jax_rnn_cpu_core)
