set(JAX_RNN_EMULATOR "" CACHE FILEPATH
    "For tests: a header that stands in for the dot product instructions of x86-64")

# The kernel without XLA, which tests/native also links.
add_library(jax_rnn_cpu_core OBJECT
  instruction_sets.cc scratch.cc sequences.cc threads.cc
  cells/backward.cc cells/forward.cc cells/plan.cc
  matrix/job.cc
  interpreter/interpret.cc interpreter/program.cc)

# Only the sources given here are built with wider instructions, once for each set.
function(add_build name sources)
  add_library(jax_rnn_cpu_${name} OBJECT ${sources})
  target_compile_definitions(jax_rnn_cpu_${name} PRIVATE JAX_RNN_ISA=${name})
  target_compile_options(jax_rnn_cpu_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(jax_rnn_cpu_core INTERFACE $<TARGET_OBJECTS:jax_rnn_cpu_${name}>)
endfunction()

function(add_instruction_set name)
  add_build(${name} "vector/kernels.cc;formats/formats.cc;matrix/head.cc" ${ARGN})
endfunction()

# An extension builds one format's products, if the compiler knows its `flag`.
include(CheckCXXCompilerFlag)
function(add_extension name flag)
  string(TOUPPER ${name} upper)
  check_cxx_compiler_flag(${flag} JAX_RNN_HAS_${upper})
  if(NOT JAX_RNN_HAS_${upper})
    return()
  endif()
  if(JAX_RNN_EMULATOR)
    set(flag "-include${JAX_RNN_EMULATOR}")
    target_compile_definitions(jax_rnn_cpu_core PRIVATE JAX_RNN_EMULATED)
  endif()
  add_build(${name} formats/formats.cc ${flag} ${ARGN})
  target_compile_definitions(jax_rnn_cpu_${name} PRIVATE JAX_RNN_EXTENSION JAX_RNN_WITH_${upper})
  target_compile_definitions(jax_rnn_cpu_core PRIVATE JAX_RNN_HAS_${upper})
endfunction()

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR can name the host rather than the target.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef JAX_RNN_X86_64)
check_cxx_symbol_exists(__aarch64__ cstddef JAX_RNN_AARCH64)
if(JAX_RNN_AARCH64)
  add_instruction_set(neon)
  add_extension(neon_dot -march=armv8.2-a+dotprod)
else()
  add_instruction_set(baseline)
endif()
if(JAX_RNN_X86_64)
  set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mfma)
  add_instruction_set(avx2 ${avx2})
  add_extension(avx2_vnni -mavxvnni ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_extension(avx512_vnni -mavx512vnni ${avx512})
  add_extension(avx512_bf16 -mavx512bf16 ${avx512})
endif()

jax_rnn_add_library(cpu binding.cc interpreter/binding.cc matrix/binding.cc)
target_link_libraries(jax_rnn_cpu PRIVATE jax_rnn_cpu_core)
