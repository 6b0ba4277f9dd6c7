// Which build of the arithmetic runs on this processor.

#ifndef JAX_RNN_CPU_INSTRUCTION_SETS_H_
#define JAX_RNN_CPU_INSTRUCTION_SETS_H_

#include <string_view>
#include <vector>

#include "formats/products.h"
#include "matrix/head.h"
#include "vector/kernels.h"

namespace jax_rnn {

// An extension, such as VNNI, is the set that it extends with other products for one format.
struct InstructionSet : VectorKernels {
  const char* name;
  const MatrixKernels* matrix;
  const Products* formats[kFormatCount];

  const Products& products(Format format) const { return *formats[static_cast<int>(format)]; }
};

// Those that this processor can run, the fastest last.
const std::vector<InstructionSet>& InstructionSets();

const InstructionSet& CurrentInstructionSet();

// An empty name selects the fastest. Returns false, changing nothing, if there is no such set here.
bool SelectInstructionSet(std::string_view name);

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_INSTRUCTION_SETS_H_
