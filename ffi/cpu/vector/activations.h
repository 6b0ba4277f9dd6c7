// The sigmoid and tanh, to a few units in the last place. Both saturate exactly and keep NaN.

#ifndef JAX_RNN_CPU_VECTOR_ACTIVATIONS_H_
#define JAX_RNN_CPU_VECTOR_ACTIVATIONS_H_

#include "vector.h"

namespace jax_rnn {
namespace {

// exp(x) = scale * (1 + r * slope), where scale is a power of two and |r| <= ln(2) / 2.
struct Exponential {
  Vec scale, r, slope;
};

// A minimax fit to (exp(r) - 1) / r, with a relative error of 1.4e-8.
JAX_RNN_INLINE Vec ExponentialSlope(Vec r) {
  Vec slope = r * 0.00138825101f + 0.00836658034f;
  slope = slope * r + 0.0416672018f;
  slope = slope * r + 0.166665432f;
  slope = slope * r + 0.499999981f;
  return slope * r + 1.0f;
}

// For x from -87 to 89. At the top, scale is infinite.
JAX_RNN_INLINE Exponential SplitExponential(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr float kRounder = 12582912.0f + 127.0f;
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec r = x - (rounded - kRounder) * 0.693147181f;
  return {(Vec)((Bits)rounded << 23), r, ExponentialSlope(r)};
}

JAX_RNN_INLINE Vec Sigmoid(Vec x) {
  const Exponential e = SplitExponential(Clamp(-x, -87.0f, 89.0f));
  return 1.0f / (e.scale * (e.r * e.slope + 1.0f) + 1.0f);
}

// Through exp(2x) - 1, which keeps its relative accuracy near zero.
JAX_RNN_INLINE Vec Tanh(Vec x) {
  const Exponential e = SplitExponential(Clamp(x + x, -20.0f, 20.0f));
  const Vec less_one = (e.scale * e.r) * e.slope + (e.scale - 1.0f);
  return less_one / (less_one + 2.0f);
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_ACTIVATIONS_H_
