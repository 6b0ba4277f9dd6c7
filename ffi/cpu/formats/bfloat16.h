// Products of factors that are rounded to bfloat16, with sums in float32.
//
// Such a product is exact in float32. So the three forms here differ only in the order of the sum.

#ifndef JAX_RNN_CPU_FORMATS_BFLOAT16_H_
#define JAX_RNN_CPU_FORMATS_BFLOAT16_H_

#include "float32.h"
#include "tiles.h"

namespace jax_rnn {
namespace {

// Narrows `rows` rows of a into words of the format's own. A last odd step of depth gets a zero.
template <class Format>
Factors NarrowFloats(const Product& p, const float* a, int64_t rows) {
  constexpr int kValues = Format::kValues;
  const int64_t depth = p.depth, a_stride = p.a_row_stride;
  float* const spare = p.spare;
  if (p.a_depth_stride != 1) {  // The rows follow one another, and stay so.
    const int64_t stride = SpreadStride(rows);
    for (int64_t k = 0; k < depth; ++k, a += p.a_depth_stride) {
      ForEachVector(rows, [&](int64_t r, int64_t lanes) __attribute__((always_inline)) {
        Format::Join(spare + k / kValues * stride + r, k % kValues, Load(a + r, lanes));
      });
    }
    return {spare, 1, stride};
  }
  const int64_t stride = SpreadStride(CeilDivide(depth, kValues));
  for (int64_t r = 0; r < rows; ++r, a += a_stride) {
    float* to = spare + r * stride;
    int64_t k = 0;
    for (; k + kValues * kLanes <= depth; k += kValues * kLanes, to += kLanes) {
      Store(to, Format::Words(a + k, kValues * kLanes));
    }
    if (k < depth) Store(to, Format::Words(a + k, depth - k));
  }
  return {spare, stride, 1};
}

// Without the instruction, for weights that are packed during the call: they stay floats.
struct RoundedFloats {
  using Arithmetic = FloatArithmetic;
  static constexpr int kValues = 1;

  static JAX_RNN_INLINE Factors Narrow(const Product& p, const float* a, int64_t rows, RowCode*) {
    return NarrowFloats<RoundedFloats>(p, a, rows);
  }
  static JAX_RNN_INLINE Vec Words(const float* from, int64_t count) {
    return RoundToBfloat16(Load(from, count));
  }
  static JAX_RNN_INLINE void Join(float* words, int, Vec values) {
    Store(words, RoundToBfloat16(values));
  }
};

// Without the instruction, for panels: each half of a word is widened as it is read.
struct WidenedPairs {
  struct Arithmetic : FloatArithmetic {
    static constexpr int kPasses = 2;
    static constexpr int Rows(int) { return 6; }
    static JAX_RNN_INLINE Vec Weight(Vec words, int pass) {
      return (Vec)(pass == 0 ? (Bits)words << 16 : (Bits)words & kHighHalf);
    }
  };
  static constexpr int kValues = 2;

  static JAX_RNN_INLINE Factors Narrow(const Product& p, const float* a, int64_t rows, RowCode*) {
    return NarrowFloats<RoundedFloats>(p, a, rows);
  }
};

#if defined(JAX_RNN_WITH_AVX512_BF16)
constexpr int EvenLane(int lane) { return 2 * lane; }
constexpr int OddLane(int lane) { return 2 * lane + 1; }

// With the instruction, which adds to each lane the products of both halves of two words.
struct Pairs {
  struct Arithmetic : FloatArithmetic {
    static constexpr int Rows(int) { return 6; }
    static JAX_RNN_INLINE Vec Add(Vec sum, Vec weight, Vec factor) {
      return _mm512_dpbf16_ps(sum, (__m512bh)weight, (__m512bh)factor);
    }
  };
  static constexpr int kValues = 2;

  static JAX_RNN_INLINE Factors Narrow(const Product& p, const float* a, int64_t rows, RowCode*) {
    return NarrowFloats<Pairs>(p, a, rows);
  }
  static JAX_RNN_INLINE Vec Words(const float* from, int64_t count) {
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
    const Vec first = Load(from, Least(count, kLanes));
    const Vec second = count > kLanes ? Load(from + kLanes, count - kLanes) : Vec{};
    return (Vec)((Bits)RoundToBfloat16(Shuffle<EvenLane>(first, second, kEach)) >> 16 |
                 (Bits)RoundToBfloat16(Shuffle<OddLane>(first, second, kEach)));
  }
  static JAX_RNN_INLINE void Join(float* words, int place, Vec values) {
    const Bits high = (Bits)RoundToBfloat16(values);
    Store(words, (Vec)(place == 0 ? high >> 16 : (Bits)Load(words) | high));
  }
};
#endif

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_BFLOAT16_H_
