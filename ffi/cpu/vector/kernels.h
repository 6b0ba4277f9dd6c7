// The arithmetic other than products, built once for each instruction set. It knows nothing of
// time, threads or XLA.

#ifndef JAX_RNN_CPU_VECTOR_KERNELS_H_
#define JAX_RNN_CPU_VECTOR_KERNELS_H_

#include <cstdint>

#include "../cells/layer.h"
#include "../interpreter/routine.h"

namespace jax_rnn {

// How far a row's next step lies from this one, in floats, if no step is skipped. Rows are too many
// and too far apart for the processor to prefetch by itself.
struct Ahead {
  int64_t output, saved;
};

// One row's part in a forward step. All point at the first unit of the slice.
struct ForwardRow {
  const float* previous_h;
  float* h;
  float* output;
  float* saved;
};

// What follows the products in a step, for a slice of the hidden units.
struct ForwardStep {
  Cell cell;
  int64_t rows, units;
  int64_t padded;  // `units` in whole vectors: the distance between rows of c.
  int64_t hidden;  // The distance between saved vectors, and between peepholes.
  const ForwardRow* row;
  const float* sums;            // [rows][gates][units]. For a GRU, the input's part alone.
  const float* recurrent_sums;  // A GRU's other part.
  int64_t sums_stride, gate_stride;
  float* c;
  const float* peephole;
  float cell_clip;
  bool save;
  Ahead ahead;
};

// One row's part in a backward step. All point at the first unit of the slice.
struct BackwardRow {
  const float* d_output;
  const float* saved;  // An Elman cell's output.
  const float* previous_h;
};

// Turns the cotangents of a step's state into those of its sums. It leaves in d_c that of the
// previous c, and in a GRU's d_h the part of the previous h's that bypasses the product.
struct BackwardStep {
  Cell cell;
  int64_t rows, units, padded, hidden;
  const BackwardRow* row;
  float* d_h;               // [rows][padded]
  float* d_c;               // [rows][padded]
  float* d_sums;            // [rows][gates][hidden]. For a GRU, of the input's part.
  float* d_recurrent_sums;  // Of a GRU's other part.
  int64_t sums_stride;
  const float* peephole;
  float* d_peephole;  // [3][hidden], added to; or null.
  float cell_clip;
  Ahead ahead;
};

using RoutineFunction = void (*)(const Routine&, const Window&);

struct VectorKernels {
  int64_t lanes;

  // Adds `count` rows to `sum`.
  void (*add_rows)(const float* rows, int64_t count, int64_t stride, int64_t columns, float* sum);

  void (*forward_step)(const ForwardStep&);
  void (*backward_step)(const BackwardStep&);

  // For a checked instruction of the interpreter that is no product.
  RoutineFunction (*routine)(int op, int extra, int offset, bool repeats);
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_KERNELS_H_
