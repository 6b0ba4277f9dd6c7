// Products with a weight matrix as it lies, [columns][depth], for calls too short to repay packing.

#ifndef JAX_RNN_CPU_VECTOR_UNPACKED_H_
#define JAX_RNN_CPU_VECTOR_UNPACKED_H_

#include "kernels.h"
#include "products.h"
#include "vector.h"

namespace jax_rnn {
namespace {

// Calls `body(column)` for each vector of columns, in the product's order.
template <class Body>
JAX_RNN_INLINE void ForEachColumnVector(const Product& p, Body body) {
  const int64_t vectors = VectorsFor(p.columns);
  for (int64_t index = 0; index < vectors; ++index) {
    body((p.descending ? vectors - 1 - index : index) * kLanes);
  }
}

constexpr int DotColumns(int rows) { return kLanes / (rows == 3 ? 4 : rows); }

// One vector of dot products: the Rows rows of a with DotColumns(Rows) rows of b.
template <int Rows>
JAX_RNN_INLINE void DotTile(const Product& p, int64_t column) {
  constexpr int Columns = DotColumns(Rows);
  const float* b = p.b + column * p.b_stride;
  auto add_up = [&](int64_t columns) __attribute__((always_inline)) {
    Vec sum[kLanes] = {};
    ForEachVector(p.depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
      JAX_RNN_UNROLL
      for (int j = 0; j < Columns; ++j) {
        if (j >= columns) continue;
        const Vec weight = Load(b + j * p.b_stride + k, lanes);
        JAX_RNN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sum[r * Columns + j] += weight * Load(p.a + r * p.a_row_stride + k, lanes);
        }
      }
    });
    return SumEach<kLanes>(sum);
  };
  const Vec totals = column + Columns <= p.columns ? add_up(Columns) : add_up(p.columns - column);
  JAX_RNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float part[Columns];
    const float* start = p.start + r * p.start_stride + column;
    for (int j = 0; j < Columns; ++j) part[j] = start[j] + totals[r * Columns + j];
    __builtin_memcpy(p.c + r * p.c_stride + column, part, sizeof part);
  }
}

// For up to four rows: vectors run along the depth.
template <int Rows>
void MultiplyByDots(const Product p) {
  ForEachColumnVector(p, [&](int64_t column) __attribute__((always_inline)) {
    for (int j = 0; j < kLanes; j += DotColumns(Rows)) DotTile<Rows>(p, column + j);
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

// Lays out each tile of a as [depth / 4][rows][4], filled up with zeros.
void PackQuads(const Product p, float* packed) {
  ForEachQuadTile(p.rows, [&](int64_t first, int vectors) {
    for (int v = 0; v < vectors; ++v) {
      const int64_t row = first + v * kQuads;
      float* const to = packed + first * InWholeQuads(p.depth) + v * kLanes;
      ForEachVector(p.depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
        Vec square[kQuads];
        JAX_RNN_UNROLL
        for (int r = 0; r < kQuads; ++r) {
          square[r] = row + r < p.rows ? Load(p.a + (row + r) * p.a_row_stride + k, lanes) : Vec{};
        }
        Transpose(square);
        JAX_RNN_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          if (4 * q < lanes) Store(to + (k / 4 + q) * vectors * kLanes, square[q]);
        }
      });
    }
  });
}

// One vector of columns for one tile, whose packed rows are `a`.
template <int Vectors>
void QuadTile(const Product& product, const float* a, int64_t row, int64_t column) {
  const Product p = product;  // Stores through c could otherwise change it, for all we know.
  const int64_t ahead = (p.descending ? -kLanes : kLanes) * p.b_stride;
  Vec totals[Vectors][kQuads];
  for (int first = 0; first < kLanes; first += 4) {
    const float* b[4];
    JAX_RNN_UNROLL
    for (int j = 0; j < 4; ++j) {
      b[j] = p.b + Least(column + first + j, p.columns - 1) * p.b_stride;  // Padding repeats one.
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
    for (; k + 4 <= p.depth; k += 4) add_quad(k, 4);
    if (k < p.depth) add_quad(k, p.depth - k);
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
      Store(p.c + r * p.c_stride + column,
            Load(p.start + r * p.start_stride + column) + totals[v][q]);
    }
  }
}

template <int... Index>
void MultiplyByQuads(const Product& p, const float* packed, std::integer_sequence<int, Index...>) {
  static constexpr decltype(&QuadTile<1>) table[] = {QuadTile<Index + 1>...};
  ForEachColumnVector(p, [&](int64_t column) {
    ForEachQuadTile(p.rows, [&](int64_t row, int vectors) {
      table[vectors - 1](p, packed + row * InWholeQuads(p.depth), row, column);
    });
  });
}

void MultiplyUnpacked(const Product& product, const Blocks& blocks, float* spare) {
  static constexpr void (*by_dots[])(Product) = {MultiplyByDots<1>, MultiplyByDots<2>,
                                                 MultiplyByDots<3>, MultiplyByDots<4>};
  const bool by_quads = product.rows > 4;
  if (by_quads) PackQuads(product, spare);
  for (int64_t index = 0; index < blocks.count; ++index) {
    const int64_t block = product.descending ? blocks.count - 1 - index : index;
    Product p = product;
    p.b += block * blocks.b_stride;
    p.start += block * blocks.c_stride;
    p.c += block * blocks.c_stride;
    if (by_quads) {
      MultiplyByQuads(p, spare, std::make_integer_sequence<int, kMostQuadVectors>());
    } else {
      by_dots[p.rows - 1](p);
    }
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_UNPACKED_H_
