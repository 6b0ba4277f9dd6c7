// Stands in for the dot product instructions of x86-64, on a processor that may lack them. Each
// follows the instruction's definition in Intel's manual, one lane at a time.

#include <immintrin.h>

#include <cstdint>

namespace {

// VPDPBUSD: the first factor's bytes are unsigned, the second's are signed, and the sum wraps.
template <class Vector>
Vector EmulatedByteDots(Vector sum, Vector first, Vector second) {
  uint32_t sums[sizeof sum / 4];
  uint8_t a[sizeof sum];
  int8_t b[sizeof sum];
  __builtin_memcpy(sums, &sum, sizeof sum);
  __builtin_memcpy(a, &first, sizeof sum);
  __builtin_memcpy(b, &second, sizeof sum);
  for (unsigned i = 0; i < sizeof sum; ++i) sums[i / 4] += static_cast<uint32_t>(a[i] * b[i]);
  __builtin_memcpy(&sum, sums, sizeof sum);
  return sum;
}

#if defined(__AVX512F__)
[[maybe_unused, gnu::noinline]] __m512i Dpbusd(__m512i sum, __m512i a, __m512i b) {
  return EmulatedByteDots(sum, a, b);
}

// VDPBF16PS: two fused multiply-adds, the odd pair first. It flushes denormals, as the kernel does.
[[maybe_unused, gnu::noinline]] __m512 Dpbf16(__m512 sum, __m512bh first, __m512bh second) {
  uint16_t a[32], b[32];
  __builtin_memcpy(a, &first, sizeof a);
  __builtin_memcpy(b, &second, sizeof b);
  auto widen = [](uint32_t half) {
    float value;
    half <<= 16;
    __builtin_memcpy(&value, &half, sizeof value);
    return value;
  };
  for (int i = 31; i >= 0; --i) sum[i / 2] = __builtin_fmaf(widen(a[i]), widen(b[i]), sum[i / 2]);
  return sum;
}
#else
[[maybe_unused, gnu::noinline]] __m256i Dpbusd(__m256i sum, __m256i a, __m256i b) {
  return EmulatedByteDots(sum, a, b);
}
#endif

}  // namespace

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 Dpbusd
#define _mm512_dpbusd_epi32 Dpbusd
#define _mm512_dpbf16_ps Dpbf16
