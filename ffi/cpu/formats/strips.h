// Packs a matrix of floats into strips, during a call.
//
// A format whose word depends on no other has, beside what tiles.h asks for:
//   Words  A vector of words from `count` floats that follow one another in depth.
//   Join   Puts a vector of floats into the `place`-th part of some words, after the earlier parts.

#ifndef JAX_RNN_CPU_FORMATS_STRIPS_H_
#define JAX_RNN_CPU_FORMATS_STRIPS_H_

#include "tiles.h"

namespace jax_rnn {
namespace {

// Where a vector of columns begins in a packed matrix, and the distance to its next row.
struct Place {
  int64_t offset, stride;
};

JAX_RNN_INLINE Place PlaceOf(int64_t column, int64_t words, int64_t columns) {
  const int64_t first = column / kStrip * kStrip;
  return {first * words + column - first, Least(kStrip, VectorsFor(columns) * kLanes - first)};
}

template <class Format>
void PackRow(const float* row, int64_t index, int64_t depth, int64_t columns, float* packed) {
  const int64_t words = CeilDivide(depth, Format::kValues), word = index / Format::kValues;
  const int place = index % Format::kValues;
  int64_t column = 0;
  for (; column + kStrip <= columns; column += kStrip) {
    float* to = packed + column * words + word * kStrip;
    JAX_RNN_UNROLL
    for (int v = 0; v < kStrip; v += kLanes) Format::Join(to + v, place, Load(row + column + v));
  }
  for (; column < columns; column += kLanes) {
    const Place at = PlaceOf(column, words, columns);
    const Vec values = Load(row + column, Least(kLanes, columns - column));
    Format::Join(packed + at.offset + word * at.stride, place, values);
  }
}

template <class Format>
void PackTransposed(const float* source, int64_t count, int64_t first, int64_t depth,
                    int64_t columns, float* packed) {
  constexpr int kValues = Format::kValues;
  const int64_t words = CeilDivide(depth, kValues);
  ForEachVector(count, [&](int64_t column, int64_t width) __attribute__((always_inline)) {
    const Place place = PlaceOf(first + column, words, columns);
    ForEachVector(words, [&](int64_t word, int64_t height) __attribute__((always_inline)) {
      const int64_t k = word * kValues;
      const int64_t floats = kValues == 1 ? height : Least(height * kValues, depth - k);
      Vec square[kLanes];
      JAX_RNN_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        square[j] = j < width ? Format::Words(source + (column + j) * depth + k, floats) : Vec{};
      }
      // The next vector's rows, as one run: the processor follows so many short ones badly.
      JAX_RNN_UNROLL
      for (int line = 0; line < kValues * kLanes * kLanes; line += kLineFloats) {
        Prefetch(source, (column + kLanes) * depth + k * kLanes + line);
      }
      Transpose(square);
      JAX_RNN_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        if (j < height) Store(packed + place.offset + (word + j) * place.stride, square[j]);
      }
    });
  });
}

template <class Format>
void Pack(const float* source, bool transposed, int64_t depth, int64_t columns, float* packed) {
  if (transposed) {
    return PackTransposed<Format>(source, columns, 0, depth, InWhole(kLanes, columns), packed);
  }
  for (int64_t k = 0; k < depth; ++k) {
    PackRow<Format>(source + k * columns, k, depth, columns, packed);
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_STRIPS_H_
