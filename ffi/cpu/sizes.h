// Arithmetic on sizes.

#ifndef JAX_RNN_CPU_SIZES_H_
#define JAX_RNN_CPU_SIZES_H_

#include <cstdint>

namespace jax_rnn {

constexpr int64_t CeilDivide(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t InWhole(int64_t unit, int64_t size) { return CeilDivide(size, unit) * unit; }

// A row stride of an odd number of cache lines, so that rows fall into different cache sets.
constexpr int64_t SpreadStride(int64_t floats) { return (CeilDivide(floats, 16) | 1) * 16; }

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_SIZES_H_
