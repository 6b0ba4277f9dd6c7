// Products in float32.

#ifndef JAX_RNN_CPU_FORMATS_FLOAT32_H_
#define JAX_RNN_CPU_FORMATS_FLOAT32_H_

#include "tiles.h"

namespace jax_rnn {
namespace {

struct FloatArithmetic {
  using Sum = Vec;
  static constexpr int kPasses = 1;         // How many words of a go with one word of b.
  static constexpr bool kIsScaled = false;  // If so, `Finish` turns a row's sums into floats.

  // A tile's most rows. Narrower strips take more, until addressing them runs out of registers.
  static constexpr int Rows(int vectors) { return vectors == kStripVectors ? 6 : 8; }
  static JAX_RNN_INLINE Vec Weight(Vec words, int /*pass*/) { return words; }
  static JAX_RNN_INLINE Vec Add(Vec sum, Vec weight, Vec factor) { return sum + factor * weight; }
};

struct Float32 {
  using Arithmetic = FloatArithmetic;
  static constexpr int kValues = 1;

  static JAX_RNN_INLINE Factors Narrow(const Product& p, const float* a, int64_t, RowCode*) {
    return {a, p.a_row_stride, p.a_depth_stride};
  }
  static JAX_RNN_INLINE Vec Words(const float* from, int64_t count) { return Load(from, count); }
  static JAX_RNN_INLINE void Join(float* words, int, Vec values) { Store(words, values); }
};

// For a b that is read where it lies, whose whole strip would touch a new page every row or two.
template <class Format>
void MultiplyInBands(Product p) {
  constexpr int64_t kBand = 64;
  for (; p.depth > kBand; p.depth -= kBand) {
    Product band = p;
    band.depth = kBand;
    MultiplyInStrips<Format>(band);
    p.a += kBand * p.a_depth_stride;
    p.b += kBand * p.b_stride;
    p.start = p.c;
    p.start_stride = p.c_stride;
  }
  MultiplyInStrips<Format>(p);
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_FLOAT32_H_
