// Built once for each instruction set, whose name is JAX_RNN_ISA.

#include "kernels.h"

#include "cells.h"
#include "instructions.h"

namespace jax_rnn {
namespace {

void AddRows(const float* rows, int64_t count, int64_t stride, int64_t columns, float* sum) {
  constexpr int64_t kRowsAtOnce = 8;  // As many streams as a prefetcher follows well.
  for (int64_t first = 0; first < count; first += kRowsAtOnce) {
    const int64_t last = Least(count, first + kRowsAtOnce);
    ForEachVector(columns, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
      Vec total = {};
      for (int64_t row = first; row < last; ++row)
        total += Load(rows + row * stride + column, lanes);
      Store(sum + column, total + Load(sum + column, lanes), lanes);
    });
  }
}

}  // namespace

namespace JAX_RNN_ISA {
extern const VectorKernels kKernels = {kLanes, AddRows, StepForward, StepBackward, RoutineFor};
}

}  // namespace jax_rnn
