// Which build of the arithmetic runs on this processor.

#ifndef JAX_RNN_CPU_INSTRUCTION_SETS_H_
#define JAX_RNN_CPU_INSTRUCTION_SETS_H_

#include <string_view>
#include <vector>

#include "vector/kernels.h"

namespace jax_rnn {

// Those that this processor can run, the fastest last.
const std::vector<const VectorKernels*>& InstructionSets();

const VectorKernels& CurrentInstructionSet();

// An empty name selects the fastest. Returns false, changing nothing, if there is no such set here.
bool SelectInstructionSet(std::string_view name);

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_INSTRUCTION_SETS_H_
