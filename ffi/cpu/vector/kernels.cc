// Built once for each instruction set, whose name is JAX_RNN_ISA.

#include "kernels.h"

#include "cells.h"
#include "instructions.h"
#include "products.h"
#include "unpacked.h"

#define JAX_RNN_QUOTE(name) #name
#define JAX_RNN_NAME(name) JAX_RNN_QUOTE(name)

namespace jax_rnn::JAX_RNN_ISA {

extern const VectorKernels kKernels = {JAX_RNN_NAME(JAX_RNN_ISA),
                                       kLanes,
                                       Multiply,
                                       MultiplyUnpacked,
                                       PackRow,
                                       PackTransposed,
                                       AddRows,
                                       StepForward,
                                       StepBackward,
                                       RoutineFor};

}  // namespace jax_rnn::JAX_RNN_ISA
