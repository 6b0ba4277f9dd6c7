// Products with a weight matrix as it lies, [columns][depth], for calls too short to repay packing.

#ifndef JAX_RNN_CPU_FORMATS_UNPACKED_H_
#define JAX_RNN_CPU_FORMATS_UNPACKED_H_

#include "float32.h"
#include "strips.h"

namespace jax_rnn {
namespace {

// One vector of one gate's units.
struct Columns {
  int64_t weight_row;  // Its first row of b.
  int64_t left;        // The slice's units from there on.
  int64_t column;      // Its place in a row of start and of c.
};

// Calls `body(columns)` for each, in the product's order.
template <class Body>
JAX_RNN_INLINE void ForEachColumnVector(const UnpackedProduct& p, Body body) {
  for (int64_t g = 0; g < p.gates; ++g) {
    const int64_t gate = p.descending ? p.gates - 1 - g : g;
    for (int64_t u = 0; u < p.padded; u += kLanes) {
      const int64_t unit = p.descending ? p.padded - kLanes - u : u;
      body(Columns{gate * p.hidden + unit, p.units - unit, gate * p.padded + unit});
    }
  }
}

constexpr int DotColumns(int rows) { return kLanes / (rows == 3 ? 4 : rows); }

// One vector of dot products: the Rows rows of a with DotColumns(Rows) columns from `first` on.
template <int Rows>
JAX_RNN_INLINE void DotTile(const UnpackedProduct& p, const Columns& columns, int first) {
  constexpr int Count = DotColumns(Rows);
  auto add_up = [&](int64_t count) __attribute__((always_inline)) {
    Vec sum[kLanes] = {};
    for (const Term* term = p.terms; term < p.terms + p.term_count; ++term) {
      const int64_t depth = term->depth, a_stride = term->a_stride;
      const float *a = term->a, *b = term->b + (columns.weight_row + first) * depth;
      ForEachVector(depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
        const float* at = b + k;
        JAX_RNN_UNROLL
        for (int j = 0; j < Count; ++j, at += depth) {
          if (j >= count) continue;
          if (j % 4 == 0) asm("" : "+r"(at));  // Or the compiler spills a pointer for each column.
          const Vec weight = Load(at, lanes);
          JAX_RNN_UNROLL
          for (int r = 0; r < Rows; ++r) {
            sum[r * Count + j] += weight * Load(a + r * a_stride + k, lanes);
          }
        }
      });
    }
    return SumEach<kLanes>(sum);
  };
  const int64_t left = columns.left - first, column = columns.column + first;
  const Vec totals = left >= Count ? add_up(Count) : add_up(left);
  JAX_RNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float part[Count];
    const float* start = p.start + r * p.start_stride + column;
    for (int j = 0; j < Count; ++j) part[j] = start[j] + totals[r * Count + j];
    __builtin_memcpy(p.c + r * p.c_stride + column, part, sizeof part);
  }
}

// For up to four rows: vectors run along the depth.
template <int Rows>
void MultiplyByDots(const UnpackedProduct& product) {
  const UnpackedProduct p = product;  // Stores through c could change it, for all we know.
  ForEachColumnVector(p, [&](const Columns& columns) __attribute__((always_inline)) {
    for (int first = 0; first < kLanes; first += DotColumns(Rows)) DotTile<Rows>(p, columns, first);
  });
}

// With more rows, adding up each dot product's lanes would cost as much as the products. So a
// vector holds one quad of depth from each of kQuads rows, and only four lanes are added up.

// A tile holds four sums and one factor for each of its vectors of rows, and one weight.
constexpr int kMostQuadVectors = (kRegisters - 1) / 5;

// Calls `body(row, vectors)` for each tile.
template <class Body>
JAX_RNN_INLINE void ForEachQuadTile(int64_t rows, Body body) {
  ForEachTile((rows + kQuads - 1) / kQuads, kMostQuadVectors,
              [&](int, int first, int vectors) { body(first * kQuads, vectors); });
}

constexpr int64_t InWholeQuads(int64_t floats) { return (floats + 3) / 4 * 4; }

// Lays out one tile of a term's a as [depth / 4][rows][4], filled up with zeros.
void PackQuads(const Term term, int64_t first_row, int64_t rows, int vectors, float* packed) {
  for (int v = 0; v < vectors; ++v) {
    const int64_t row = first_row + v * kQuads;
    ForEachVector(term.depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
      Vec square[kQuads];
      JAX_RNN_UNROLL
      for (int r = 0; r < kQuads; ++r) {
        square[r] = row + r < rows ? Load(term.a + (row + r) * term.a_stride + k, lanes) : Vec{};
      }
      Transpose(square);
      JAX_RNN_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        if (4 * q < lanes) Store(packed + ((k / 4 + q) * vectors + v) * kLanes, square[q]);
      }
    });
  }
}

// One vector of columns for one tile of the first term, whose packed rows are `a`.
template <int Vectors>
void QuadTile(const UnpackedProduct& product, const float* a, int64_t row, Columns columns) {
  const UnpackedProduct p = product;
  const int64_t depth = p.terms->depth, ahead = (p.descending ? -kLanes : kLanes) * depth;
  Vec totals[Vectors][kQuads];
  for (int first = 0; first < kLanes; first += 4) {
    const float* b[4];
    JAX_RNN_UNROLL
    for (int j = 0; j < 4; ++j) {  // Padding repeats the last column.
      b[j] = p.terms->b + (columns.weight_row + Least(first + j, columns.left - 1)) * depth;
    }
    Vec sum[Vectors][4] = {};
    auto add_quad = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      Vec factor[Vectors];
      JAX_RNN_UNROLL
      for (int v = 0; v < Vectors; ++v) factor[v] = Load(a + k * Vectors * kQuads + v * kLanes);
      JAX_RNN_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Vec weight = BroadcastQuad(b[j] + k, count);
        JAX_RNN_UNROLL
        for (int v = 0; v < Vectors; ++v) sum[v][j] += factor[v] * weight;
      }
      Prefetch(b[0], ahead + 4 * k);  // The next vector's four columns, as one run.
    };
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) add_quad(k, 4);
    if (k < depth) add_quad(k, depth - k);
    JAX_RNN_UNROLL
    for (int v = 0; v < Vectors; ++v) totals[v][first / 4] = SumEach<4>(sum[v]);
  }
  JAX_RNN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    Transpose(totals[v]);
    JAX_RNN_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int64_t r = row + v * kQuads + q;
      if (r >= p.rows) return;
      Store(p.c + r * p.c_stride + columns.column,
            Load(p.start + r * p.start_stride + columns.column) + totals[v][q]);
    }
  }
}

template <int... Index>
void MultiplyByQuads(const UnpackedProduct& p, std::integer_sequence<int, Index...>) {
  static constexpr decltype(&QuadTile<1>) table[] = {QuadTile<Index + 1>...};
  const int64_t depth = InWholeQuads(p.terms->depth);
  ForEachQuadTile(p.rows, [&](int64_t row, int vectors) {
    PackQuads(*p.terms, row, p.rows, vectors, p.spare + row * depth);
  });
  ForEachColumnVector(p, [&](const Columns& columns) {
    ForEachQuadTile(p.rows, [&](int64_t row, int vectors) {
      table[vectors - 1](p, p.spare + row * depth, row, columns);
    });
  });
}

// So many rows repay packing, if it is one strip at a time, which never leaves the core's own
// cache.
constexpr int64_t kRowsForStrips = 96;
static_assert(kStrip <= kRowsForStrips + kLanes, "A strip must fit in the spare room.");

void MultiplyByStrips(const UnpackedProduct& p) {
  const Term& term = *p.terms;
  const int64_t columns = p.gates * p.padded;
  auto weights_at = [&](int64_t column) {
    return term.b + (column / p.padded * p.hidden + column % p.padded) * term.depth;
  };
  for (int64_t first = 0; first < columns; first += kStrip) {
    const int64_t width = Least(kStrip, columns - first);
    for (int64_t v = 0; v < width; v += kLanes) {
      const int64_t count = Least(kLanes, p.units - (first + v) % p.padded);
      PackTransposed<Float32>(weights_at(first + v), count, v, term.depth, width, p.spare);
    }
    const float* next = weights_at(first + width < columns ? first + width : first);
    MultiplyStrip<FloatArithmetic>(
        {term.depth, term.a, term.a_stride, 1, p.spare, width, kPanel, p.start + first,
         p.start_stride, p.c + first, p.c_stride, kLanes, reinterpret_cast<uintptr_t>(next)},
        p.rows, width / kLanes);
  }
}

void MultiplyUnpacked(const UnpackedProduct& product) {
  static constexpr decltype(&MultiplyByDots<1>) by_dots[] = {MultiplyByDots<1>, MultiplyByDots<2>,
                                                             MultiplyByDots<3>, MultiplyByDots<4>};
  // Short dot products share the adding up of their lanes. Long ones gain more from reading one
  // matrix at a time.
  constexpr int64_t kShortDepth = 16 * kLanes;
  int64_t depth = 0;
  for (int index = 0; index < product.term_count; ++index) depth += product.terms[index].depth;
  if (product.rows <= 4 && depth <= kShortDepth) return by_dots[product.rows - 1](product);

  UnpackedProduct p = product;
  p.term_count = 1;
  for (; p.terms < product.terms + product.term_count; ++p.terms) {
    if (p.rows <= 4) {
      by_dots[p.rows - 1](p);
    } else if (p.rows >= kRowsForStrips && p.terms->depth <= kDepthBlock) {
      MultiplyByStrips(p);
    } else {
      MultiplyByQuads(p, std::make_integer_sequence<int, kMostQuadVectors>());
    }
    p.start = p.c;
    p.start_stride = p.c_stride;
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_UNPACKED_H_
