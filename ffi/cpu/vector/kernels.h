// The arithmetic, built once for each instruction set. It knows nothing of time, threads or XLA.

#ifndef JAX_RNN_CPU_VECTOR_KERNELS_H_
#define JAX_RNN_CPU_VECTOR_KERNELS_H_

#include <cstdint>

#include "../interpreter/routine.h"
#include "../layer.h"

namespace jax_rnn {

// A strip of this depth stays in the second cache while all rows pass over it. Blocks small enough
// for the first cache measured slower.
constexpr int64_t kDepthBlock = 1024;

// c = start + a b, with a [rows][depth] and b [depth][columns]. Strides count floats.
//
// A packed b is cut into strips of a few vectors' columns, and each strip is stored whole, row
// after row. Its last vector is filled with zeros.
struct Product {
  int64_t rows, columns, depth;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;      // 0 if b is packed. Either way, its rows are read in whole vectors.
  const float* start;    // Null for zeros. It may be c.
  int64_t start_stride;  // 0 repeats one row.
  float* c;
  int64_t c_stride;
  bool descending = false;  // Takes strips last to first, to find in cache what was used last.
};

// The product of a, [rows][depth], with the transpose of b, which lies as in a weight matrix.
struct Term {
  int64_t depth;
  const float* a;
  int64_t a_stride;
  const float* b;  // [gates][hidden][depth], from the first unit of the slice on.
};

// c = start + the terms, for a slice of the hidden units. Rows of c are [gates][padded].
struct UnpackedProduct {
  int64_t rows, gates, units, padded, hidden;
  const Term* terms;
  int term_count;
  const float* start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;
  bool descending;
  float* spare;  // Room for any one a, with `lanes` more rows and its depth counted in fours.
};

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
  int64_t padded;  // `units` in whole vectors: the distance between gates, and between rows of c.
  int64_t hidden;  // The distance between saved vectors, and between peepholes.
  const ForwardRow* row;
  const float* sums;            // [rows][gates][padded]. For a GRU, the input's part alone.
  const float* recurrent_sums;  // A GRU's other part.
  int64_t sums_stride;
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
  const char* name;
  int64_t lanes;

  void (*multiply)(const Product&);
  void (*multiply_unpacked)(const UnpackedProduct&);

  // Writes row `index` of a packed [depth][columns].
  void (*pack_row)(const float* row, int64_t index, int64_t depth, int64_t columns, float* packed);
  // Writes the transpose of `source`, [count][depth], to a packed [depth][columns], from column
  // `first` on. `first` and `columns` are whole vectors.
  void (*pack_transposed)(const float* source, int64_t count, int64_t first, int64_t depth,
                          int64_t columns, float* packed);

  // Adds `count` rows to `sum`.
  void (*add_rows)(const float* rows, int64_t count, int64_t stride, int64_t columns, float* sum);

  void (*forward_step)(const ForwardStep&);
  void (*backward_step)(const BackwardStep&);

  // For a checked instruction of the interpreter that is no product.
  RoutineFunction (*routine)(int op, int extra, int offset, bool repeats);
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_KERNELS_H_
