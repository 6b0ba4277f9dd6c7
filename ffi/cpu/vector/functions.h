// Elementwise functions for the interpreter, to a few units in the last place. NaN stays NaN,
// infinities give what the C library gives, and denormals count as zero.

#ifndef JAX_RNN_CPU_VECTOR_FUNCTIONS_H_
#define JAX_RNN_CPU_VECTOR_FUNCTIONS_H_

#include <math.h>

#include "activations.h"
#include "vector.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jax_rnn {
namespace {

typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr uint32_t kSignBit = 0x80000000u;
// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
constexpr float kIntegerShift = 12582912.0f;

JAX_RNN_INLINE Vec Truth(Mask mask) { return (Vec)(mask & (Mask)Broadcast(1)); }
JAX_RNN_INLINE Vec Abs(Vec x) { return (Vec)((Bits)x & ~kSignBit); }
JAX_RNN_INLINE Vec WithSign(Vec size, Vec sign) {
  return (Vec)((Bits)size | ((Bits)sign & kSignBit));
}
JAX_RNN_INLINE Vec Max(Vec a, Vec b) { return a != a ? a : a > b ? a : b; }
JAX_RNN_INLINE Vec Min(Vec a, Vec b) { return a != a ? a : a < b ? a : b; }

JAX_RNN_INLINE bool Any(Mask mask) {
  int32_t any = 0;
  JAX_RNN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) any |= mask[lane];
  return any != 0;
}

// For what is too rare to deserve vector code.
template <class Function, class... More>
JAX_RNN_INLINE Vec EachLane(Function function, Vec x, More... more) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane], more[lane]...);
  return x;
}

// The coefficients start with the highest power's.
template <class... Floats>
JAX_RNN_INLINE Vec Polynomial(Vec x, float highest, Floats... lower) {
  Vec sum = Broadcast(highest);
  ((sum = sum * x + lower), ...);
  return sum;
}

JAX_RNN_INLINE Vec Sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return (Vec)vsqrtq_f32((float32x4_t)x);
#else
  return EachLane(sqrtf, x);
#endif
}

JAX_RNN_INLINE Vec RoundToEven(Vec x) {
  constexpr float kWhole = 8388608.0f;  // From here on, all floats are integers.
  return Abs(x) < kWhole ? WithSign((Abs(x) + kWhole) - kWhole, x) : x;
}

JAX_RNN_INLINE Vec Floor(Vec x) {
  const Vec nearest = RoundToEven(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

JAX_RNN_INLINE Vec RoundAway(Vec x) {
  const Vec below = Floor(Abs(x));
  return WithSign(below + Truth(Abs(x) - below >= 0.5f), x);
}

// As XLA's, where `format` is 256 times the bits of the exponent, plus those of the mantissa.
JAX_RNN_INLINE Vec ReducePrecision(Vec x, int64_t format) {
  const int64_t exponent = format >> 8, dropped = 23 - (format & 255);
  Bits bits = (Bits)x;
  if (dropped > 0) {
    const uint32_t last = 1u << dropped;
    bits = (bits + (last / 2 - 1) + (bits >> static_cast<uint32_t>(dropped) & 1)) & ~(last - 1);
  }
  if (exponent > 0 && exponent < 8) {
    const uint32_t reach = (1u << (exponent - 1)) - 1;
    const Bits power = bits >> 23 & 255, sign = bits & kSignBit;
    bits = power > 127 + reach ? sign | 0x7f800000u : power <= 127 - reach ? sign : bits;
  }
  return x == x ? (Vec)bits : x;
}

// exp(x) = 2^n * (1 + fraction), with the power in two factors so that neither overflows.
struct WideExponential {
  Vec first, second, fraction;
};

JAX_RNN_INLINE WideExponential SplitWide(Vec x) {
  x = Clamp(x, -104.0f, 89.0f);
  const Vec shifted = x * 1.44269504f + kIntegerShift, n = shifted - kIntegerShift;
  // The first part of ln 2 has so few bits that its product is exact.
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  const Bits whole = (Bits)shifted - (Bits)Broadcast(kIntegerShift),
             half = (Bits)((Mask)whole >> 1);
  return {(Vec)((half + 127) << 23), (Vec)((whole - half + 127) << 23), r * ExponentialSlope(r)};
}

JAX_RNN_INLINE Vec Exp(Vec x) {
  const WideExponential e = SplitWide(x);
  return (e.fraction * e.first + e.first) * e.second;
}

JAX_RNN_INLINE Vec Expm1(Vec x) {
  const WideExponential e = SplitWide(x);
  const Vec scale = e.first * e.second;
  return x < 80.0f ? scale * e.fraction + (scale - 1.0f)
                   : (e.fraction * e.first + e.first) * e.second;
}

JAX_RNN_INLINE Vec Log(Vec x) {
  // x = 2^n * m, with m within a factor of sqrt(2) of 1.
  const Mask n = (Mask)((Bits)x - 0x3f3504f3u) >> 23;
  const Vec m = (Vec)((Bits)x - ((Bits)n << 23)), s = (m - 1.0f) / (m + 1.0f);
  const Vec series = s * Polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  const Vec usual = __builtin_convertvector(n, Vec) * 0.693147181f + series;
  const Vec unusual = x == 0.0f ? Broadcast(-kInfinity) : Broadcast(__builtin_nanf(""));
  return x > 0.0f ? (x < kInfinity ? usual : x) : unusual;
}

// The quotient makes up for the rounding of the sum.
JAX_RNN_INLINE Vec Log1p(Vec x) {
  const Vec sum = x + 1.0f;
  return (sum == 1.0f) | (sum == kInfinity) ? x : Log(sum) * (x / (sum - 1.0f));
}

JAX_RNN_INLINE Vec IntegerPower(Vec x, int64_t exponent) {
  Vec result = Broadcast(1);
  for (int64_t left = exponent < 0 ? -exponent : exponent; left > 0; left /= 2, x *= x) {
    if (left % 2) result *= x;
  }
  return exponent < 0 ? 1.0f / result : result;
}

// A lane's result never depends on its neighbours.
JAX_RNN_INLINE Vec Power(Vec x, Vec y) {
  const Vec logarithm = y * Log(Abs(x)), size = Exp(logarithm);
  const Vec odd = Truth(RoundToEven(y * 0.5f) != y * 0.5f);
  const Vec signed_size = x < 0.0f ? size * (1.0f - 2.0f * odd) : size;
  // Further out, the logarithm's rounding would show.
  const Mask is_usual = (Abs(logarithm) < 8.0f) & ((x > 0.0f) | (RoundToEven(y) == y));
  Vec result = signed_size;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!is_usual[lane]) result[lane] = __builtin_powf(x[lane], y[lane]);
  }
  return result;
}

// sin(x + Quarters * pi / 2)
template <int Quarters>
JAX_RNN_INLINE Vec Sine(Vec x) {
  const Vec shifted = x * 0.636619772f + kIntegerShift, n = shifted - kIntegerShift;
  // Pi / 2 in parts whose products with n are exact.
  const Vec r = ((x - n * 1.5703125f) - n * 4.837512969970703125e-4f) - n * 7.54978995e-8f;
  const Vec square = r * r;
  const Vec sine =
      r + r * square * Polynomial(square, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6);
  const Vec cosine =
      Polynomial(square, -1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
  const Bits quarter = (Bits)shifted + Quarters;
  Vec result = (Vec)((Bits)((quarter & 1) != 0 ? cosine : sine) ^ ((quarter & 2) << 30));
  const Mask is_far = Abs(x) > 4096.0f;
  for (int lane = Any(is_far) ? 0 : kLanes; lane < kLanes; ++lane) {
    if (is_far[lane]) result[lane] = Quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  }
  return result;
}

JAX_RNN_INLINE Vec Erfc(Vec x) {
  const Vec size = Clamp(Abs(x), 0.0f, 10.1f), t = 1.0f / (1.0f + 0.5f * size);
  // A least-squares fit to erfc(x) exp(x^2) / t.
  const Vec fit = Polynomial(t - 0.5f, 0.0125993833f, -0.0687423182f, 0.0465941145f, 0.0976326058f,
                             -0.102999518f, -0.172046537f, 0.145745602f, 0.558943897f, 0.687160908f,
                             0.51079135f);
  const Vec tail = t * fit * Exp(-size * size);
  return x < 0.0f ? 2.0f - tail : tail;
}

JAX_RNN_INLINE Vec Erf(Vec x) {
  const Vec series = Polynomial(x * x, -1.0f / 1320, 1.0f / 216, -1.0f / 42, 0.1f, -1.0f / 3, 1.0f);
  return Abs(x) < 0.5f ? x * series * 1.12837917f : WithSign(1.0f - Erfc(Abs(x)), x);
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_FUNCTIONS_H_
