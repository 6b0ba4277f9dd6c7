// The one step of an int8 product that differs from processor to processor.
//
// AddDots adds to each lane the four products of that lane's bytes. The factors are signed. The
// weights are what AsWeights made of the stored bytes, and stand for their value plus kExcess.

#ifndef JAX_RNN_CPU_FORMATS_BYTE_DOTS_H_
#define JAX_RNN_CPU_FORMATS_BYTE_DOTS_H_

#include "../vector/vector.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jax_rnn {
namespace {

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

#if defined(__aarch64__)
constexpr uint32_t kExcess = 0;
JAX_RNN_INLINE Bits AsWeights(Bits stored) { return stored ^ 0x80808080u; }
#else
constexpr uint32_t kExcess = 128;
JAX_RNN_INLINE Bits AsWeights(Bits stored) { return stored; }
#endif

#if defined(JAX_RNN_WITH_AVX512_VNNI)
constexpr char kByteDots[] = "int8 with AVX-512 VNNI dot products";
constexpr double kByteDotCost = 0.25;
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
  return (Bits)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)factors);
}

#elif defined(JAX_RNN_WITH_AVX2_VNNI)
constexpr char kByteDots[] = "int8 with AVX-VNNI dot products";
constexpr double kByteDotCost = 0.25;
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
  return (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)factors);
}

#elif defined(JAX_RNN_WITH_NEON_DOT)
constexpr char kByteDots[] = "int8 with NEON dot products";
constexpr double kByteDotCost = 0.25;
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
  return (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)factors);
}

#elif defined(__AVX2__)
// The multiplication of bytes adds each pair of products in 16 bits, and saturates. It is exact if
// the pair's factors add up to at most 128 in size, and int8.h sees to that.
#define JAX_RNN_PAIRS_SATURATE
constexpr char kByteDots[] = "int8 with 8-bit multiplications, as there is no VNNI";
constexpr double kByteDotCost = 0.75;
#if defined(__AVX512BW__)
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)factors);
  return sum + (Bits)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
// A bit for each word in which a pair could saturate.
JAX_RNN_INLINE uint32_t LargeWords(Bits factors) {
  const __m512i sums = _mm512_maddubs_epi16(_mm512_set1_epi8(1), (__m512i)factors);
  const __m512i over = _mm512_subs_epu16(_mm512_abs_epi16(sums), _mm512_set1_epi16(128));
  return _mm512_test_epi32_mask(over, over);
}
#else
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)factors);
  return sum + (Bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
JAX_RNN_INLINE uint32_t LargeWords(Bits factors) {
  const __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), (__m256i)factors);
  const __m256i over = _mm256_subs_epu16(_mm256_abs_epi16(sums), _mm256_set1_epi16(128));
  return _mm256_movemask_ps((__m256)((Bits)over != 0));
}
#endif

#else
constexpr char kByteDots[] = "int8 with widening multiplications, as there is no dot product";
constexpr double kByteDotCost = 1;
JAX_RNN_INLINE Bits AddDots(Bits sum, Bits weights, Bits factors) {
#if defined(__aarch64__)
  const int8x16_t w = (int8x16_t)weights, a = (int8x16_t)factors;
  const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(a)), high = vmull_high_s8(w, a);
  return (Bits)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));  // 2 * 127 * 127 fits.
#elif defined(__SSE2__)
  const __m128i w = (__m128i)weights, a = (__m128i)factors;
  const __m128i even =
      _mm_madd_epi16((__m128i)(weights & 0x00ff00ffu), _mm_srai_epi16(_mm_slli_epi16(a, 8), 8));
  return sum + (Bits)even + (Bits)_mm_madd_epi16(_mm_srli_epi16(w, 8), _mm_srai_epi16(a, 8));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += (weights << shift >> 24) * (Bits)((Ints)(factors << shift) >> 24);
  }
  return sum;
#endif
}
#endif

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_BYTE_DOTS_H_
