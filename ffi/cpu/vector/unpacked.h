// Products with a weight matrix as it lies, [columns][depth], for calls too short to repay packing.

#ifndef JAX_RNN_CPU_VECTOR_UNPACKED_H_
#define JAX_RNN_CPU_VECTOR_UNPACKED_H_

#include "kernels.h"
#include "products.h"
#include "vector.h"

namespace jax_rnn {
namespace {

constexpr int DotColumns(int rows) { return kLanes / (rows == 3 ? 4 : rows); }

// One vector of dot products: Rows rows of a, from `row` on, with DotColumns(Rows) rows of b.
template <int Rows>
JAX_RNN_INLINE void DotTile(const Product& p, int64_t row, int64_t column) {
  constexpr int Columns = DotColumns(Rows);
  const float *a = p.a + row * p.a_row_stride, *b = p.b + column * p.b_stride;
  auto add_up = [&](int64_t columns) __attribute__((always_inline)) {
    Vec sum[kLanes] = {};
    ForEachVector(p.depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
      JAX_RNN_UNROLL
      for (int j = 0; j < Columns; ++j) {
        if (j >= columns) continue;
        const Vec weight = Load(b + j * p.b_stride + k, lanes);
        JAX_RNN_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sum[r * Columns + j] += weight * Load(a + r * p.a_row_stride + k, lanes);
        }
      }
    });
    return SumEach(sum);
  };
  const Vec totals = column + Columns <= p.columns ? add_up(Columns) : add_up(p.columns - column);
  JAX_RNN_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float part[Columns];
    const float* start = p.start + (row + r) * p.start_stride + column;
    for (int j = 0; j < Columns; ++j) part[j] = start[j] + totals[r * Columns + j];
    __builtin_memcpy(p.c + (row + r) * p.c_stride + column, part, sizeof part);
  }
}

template <int Rows>
JAX_RNN_INLINE void DotTiles(const Product& p, int64_t row, int64_t column) {
  for (int j = 0; j < kLanes; j += DotColumns(Rows)) DotTile<Rows>(p, row, column + j);
}

// Vectors run along the depth.
void MultiplyByDots(const Product p) {
  const int64_t vectors = VectorsFor(p.columns);
  for (int64_t index = 0; index < vectors; ++index) {
    const int64_t column = (p.descending ? vectors - 1 - index : index) * kLanes;
    int64_t row = 0;
    for (; row + 4 <= p.rows; row += 4) DotTiles<4>(p, row, column);
    if (p.rows - row == 3) DotTiles<3>(p, row, column);
    if (p.rows - row == 2) DotTiles<2>(p, row, column);
    if (p.rows - row == 1) DotTiles<1>(p, row, column);
  }
}

// Vectors run along the rows. The transposed product needs only `a` packed, and its result turned.
void MultiplyTurned(const Product p, const float* packed_a) {
  constexpr int kColumns = 48;  // Whole vectors, and whole tiles of either height.
  alignas(64) float turned[kColumns * kStrip];
  for (int64_t first = 0; first < p.columns; first += kColumns) {
    const int64_t columns = Least(kColumns, p.columns - first);
    for (int64_t row = 0; row < p.rows; row += kStrip) {
      const int64_t rows = Least(kStrip, p.rows - row);
      MultiplyInStrips({columns, VectorsFor(rows) * kLanes, p.depth, p.b + first * p.b_stride,
                        p.b_stride, 1, packed_a + row * p.depth, 0, nullptr, 0, turned, kStrip});
      for (int64_t j = 0; j < columns; j += kLanes) {
        for (int64_t r = 0; r < rows; r += kLanes) {
          Vec square[kLanes];
          JAX_RNN_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            square[i] = j + i < columns ? Load(turned + (j + i) * kStrip + r) : Vec{};
          }
          Transpose(square);
          JAX_RNN_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (r + i >= rows) continue;
            const Vec start = Load(p.start + (row + r + i) * p.start_stride + first + j);
            Store(p.c + (row + r + i) * p.c_stride + first + j, start + square[i]);
          }
        }
      }
    }
  }
}

void MultiplyUnpacked(const Product& product, const Blocks& blocks, float* spare) {
  const int64_t padded_rows = VectorsFor(product.rows) * kLanes;
  const bool turn = product.rows > kLanes / 2 + 2;  // Fewer rows would leave most lanes empty.
  if (turn) {
    PackTransposed(product.a, product.a_row_stride, product.rows, 0, product.depth, padded_rows,
                   spare);
  }
  for (int64_t index = 0; index < blocks.count; ++index) {
    const int64_t block = product.descending ? blocks.count - 1 - index : index;
    Product p = product;
    p.b += block * blocks.b_stride;
    p.start += block * blocks.c_stride;
    p.c += block * blocks.c_stride;
    turn ? MultiplyTurned(p, spare) : MultiplyByDots(p);
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_UNPACKED_H_
