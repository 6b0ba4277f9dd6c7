// The seam between the weights' format and all who multiply by them.
//
// Callers deal in floats. A format decides how a matrix is packed, how the other factor is narrowed
// to match, and which instructions multiply the two. Packed matrices are arrays of 32-bit *words*,
// held as floats: a word is one float32, two bfloat16 or four int8 that follow one another in
// depth.

#ifndef JAX_RNN_CPU_FORMATS_PRODUCTS_H_
#define JAX_RNN_CPU_FORMATS_PRODUCTS_H_

#include <cstdint>

#include "../sizes.h"

namespace jax_rnn {

// The numbers are those of jax_rnn/_backends/cpu/runtime.py.
enum class Format { kFloat32 = 0, kBfloat16 = 1, kInt8 = 2 };
constexpr int kFormatCount = 3;

constexpr int ValuesInWord(Format format) { return 1 << static_cast<int>(format); }

// A strip of this depth stays in the second cache while all rows pass over it. Blocks small enough
// for the first cache measured slower.
constexpr int64_t kDepthBlock = 1024;
// So many rows of a stay in the second cache while all strips pass over them.
constexpr int64_t kRowBlock = 192;
// With more, a sum of int8 products could overflow 32 bits.
constexpr int64_t kMostInt8Depth = 1 << 17;

// A matrix that `jax_rnn.pack` has laid out is [panels][words][kPanel], whatever the processor and
// the threads. Columns and depth are filled up with zeros. An int8 weight is stored plus 128.
constexpr int64_t kPanel = 16;

// Some columns of such a matrix, and where they go in a row of start and of c.
struct ColumnRun {
  int64_t first;  // In whole panels.
  int64_t count, to;
};

struct Panels {
  const float* scales;  // One for each column, if the format is int8.
  const ColumnRun* runs;
  int run_count;
  // For int8, what each feature of a is multiplied by before it is rounded. Null for ones.
  const float* balance = nullptr;
};

// c = start + a b, with a [rows][depth] and b [depth][columns]. Strides count floats.
//
// A b that was packed during the call is cut into strips of a few vectors' columns, and each strip
// is stored whole, row after row. Its last vector is filled with zeros.
struct Product {
  int64_t rows, columns, depth;
  const float* a;
  int64_t a_row_stride, a_depth_stride;  // One of them is 1.
  const float* b;
  int64_t b_stride;      // 0 if b is packed. Either way, its rows are read in whole vectors.
  const float* start;    // Null for zeros. It may be c.
  int64_t start_stride;  // 0 repeats one row.
  float* c;
  int64_t c_stride;
  float* spare;             // Of SpareFloats.
  bool descending = false;  // Takes strips last to first, to find in cache what was used last.
  const Panels* panels = nullptr;  // If b lies in panels. They then say which columns are meant.
};

// The room for a product's a, narrowed.
constexpr int64_t SpareFloats(Format format, int64_t rows, int64_t depth) {
  return format == Format::kFloat32 ? 0
                                    : ((rows < kRowBlock ? rows : kRowBlock) + 32) * (depth + 96);
}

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

// One format, in one instruction set. A packed [depth][columns] takes at most depth + 1 rows of
// floats, in whole vectors.
struct Products {
  const char* description;  // For `explain`.
  double cost;              // The time of a multiplication, if float32's is 1.

  void (*multiply)(const Product&);
  // Packs all of a [depth][columns], or of the transpose of a [columns][depth].
  void (*pack)(const float* source, bool transposed, int64_t depth, int64_t columns, float* packed);

  // The next two are null for int8, whose scales depend on a whole column.
  // Writes row `index` of a packed [depth][columns]. Rows must be written in order.
  void (*pack_row)(const float* row, int64_t index, int64_t depth, int64_t columns, float* packed);
  // Writes the transpose of `source`, [count][depth], to a packed [depth][columns], from column
  // `first` on. `first` and `columns` are whole vectors.
  void (*pack_transposed)(const float* source, int64_t count, int64_t first, int64_t depth,
                          int64_t columns, float* packed);

  // Only float32 can read weights as they lie, here or by a `b_stride`. Null for the others.
  void (*multiply_unpacked)(const UnpackedProduct&);
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_PRODUCTS_H_
