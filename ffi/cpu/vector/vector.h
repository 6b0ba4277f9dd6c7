// A vector of floats in the compiler's own notation, as wide as this build's instructions allow.
//
// Everything in this folder has internal linkage and calls no inline function of the standard
// library. Otherwise the linker could give one instruction set's copy to another.

#ifndef JAX_RNN_CPU_VECTOR_VECTOR_H_
#define JAX_RNN_CPU_VECTOR_VECTOR_H_

#include <cstdint>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define JAX_RNN_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define JAX_RNN_UNROLL _Pragma("GCC unroll 16")

namespace jax_rnn {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr int kLineFloats = 16;

constexpr int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t VectorsFor(int64_t floats) { return (floats + kLanes - 1) / kLanes; }

JAX_RNN_INLINE Vec Broadcast(float value) { return value - Vec{}; }
JAX_RNN_INLINE Vec Load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
JAX_RNN_INLINE void Store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

// These touch only the first `count` floats, from 1 to kLanes. Other lanes load as zero.
#if defined(__AVX512F__)
JAX_RNN_INLINE Vec LoadPart(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
JAX_RNN_INLINE void StorePart(float* to, Vec value, int64_t count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
}
#else
JAX_RNN_INLINE Vec LoadPart(const float* from, int64_t count) {
#if defined(__AVX2__)
  const __m256i lane = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_maskload_ps(from, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lane));
#else
  return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
#endif
}
// AVX2's masked store is slower than this on AMD's processors.
JAX_RNN_INLINE void StorePart(float* to, Vec value, int64_t count) {
  JAX_RNN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
}
#endif

JAX_RNN_INLINE Vec Load(const float* from, int64_t count) {
  return count == kLanes ? Load(from) : LoadPart(from, count);
}
JAX_RNN_INLINE void Store(float* to, Vec value, int64_t count) {
  count == kLanes ? Store(to, value) : StorePart(to, value, count);
}

// Starts to bring `at + offset`, which may lie outside any array, into the second cache.
JAX_RNN_INLINE void Prefetch(const float* at, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(at) + offset * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Calls `body(offset, count)` for each vector of `floats`, with a constant count for whole ones.
template <class Body>
JAX_RNN_INLINE void ForEachVector(int64_t floats, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= floats; offset += kLanes) body(offset, kLanes);
  if (offset < floats) body(offset, floats - offset);
}

// NaN stays NaN.
JAX_RNN_INLINE Vec Clamp(Vec x, float low, float high) {
  const Vec lows = Broadcast(low), highs = Broadcast(high);
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, lows, _mm512_maskz_min_ps(0xffff, highs, x));
#elif defined(__AVX2__)
  return _mm256_max_ps(lows, _mm256_min_ps(highs, x));
#elif defined(__SSE2__)
  return _mm_max_ps(lows, _mm_min_ps(highs, x));
#else
  return x < lows ? lows : x > highs ? highs : x;
#endif
}

template <int (*Source)(int), int... Lane>
JAX_RNN_INLINE Vec Shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, Bits{Source(Lane)...});
#endif
}

template <int Distance>
constexpr int LaneAcross(int lane) {
  return lane ^ Distance;
}

// Combines all lanes, into each.
template <int Distance = kLanes / 2, class Lanes, class Combine>
JAX_RNN_INLINE Lanes FoldLanes(Lanes x, Combine combine) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  x = combine(x, (Lanes)Shuffle<LaneAcross<Distance>>((Vec)x, (Vec)x, kEach));
  if constexpr (Distance > 1) return FoldLanes<Distance / 2>(x, combine);
  return x;
}

constexpr uint32_t kHighHalf = 0xffff0000u;

// To nearest even. NaN stays NaN, whichever of its bits are set.
JAX_RNN_INLINE Vec RoundToBfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return (Vec)((x == x ? bits + 0x7fffu + (bits >> 16 & 1) : bits | 0x400000u) & kHighHalf);
}

template <int Run, int Part, int Half>
constexpr int InterleavedLane(int lane) {
  const int run = lane % Part / Run;
  return lane / Part * Part + Half * Part / 2 + run / 2 * Run + lane % Run + run % 2 * kLanes;
}

// Within each Part lanes, takes runs of Run lanes from `a` and `b` in turn: from their first
// halves if Half is 0, and their second if it is 1.
template <int Half, int Run = 1, int Part = kLanes>
JAX_RNN_INLINE Vec Interleave(Vec a, Vec b) {
  return Shuffle<InterleavedLane<Run, Part, Half>>(a, b, std::make_integer_sequence<int, kLanes>());
}

// With fewer vectors than lanes, the elements are runs of lanes.
template <int Size>
JAX_RNN_INLINE void Transpose(Vec (&square)[Size]) {
  if constexpr (Size > 1) {
    JAX_RNN_UNROLL
    for (int round = 0; round < __builtin_ctz(Size); ++round) {
      Vec mixed[Size];
      JAX_RNN_UNROLL
      for (int i = 0; i < Size / 2; ++i) {
        mixed[2 * i] = Interleave<0, kLanes / Size>(square[i], square[i + Size / 2]);
        mixed[2 * i + 1] = Interleave<1, kLanes / Size>(square[i], square[i + Size / 2]);
      }
      JAX_RNN_UNROLL
      for (int i = 0; i < Size; ++i) square[i] = mixed[i];
    }
  }
}

// Lane i of each Size lanes of the result is the sum of those Size lanes of vectors[i].
template <int Size, int Half = Size / 2>
JAX_RNN_INLINE Vec SumEach(Vec* vectors) {
  JAX_RNN_UNROLL
  for (int i = 0; i < Half; ++i) {
    const Vec a = vectors[i], b = vectors[i + Half];
    vectors[i] = Interleave<0, 1, Size>(a, b) + Interleave<1, 1, Size>(a, b);
  }
  if constexpr (Half > 1) return SumEach<Size, Half / 2>(vectors);
  return vectors[0];
}

// A quad is four floats.
constexpr int kQuads = kLanes / 4;
constexpr int LaneInQuad(int lane) { return lane % 4; }

// The quad at `from`, all along a vector. It reads only `count` floats; the others are zero.
JAX_RNN_INLINE Vec BroadcastQuad(const float* from, int64_t count) {
#if defined(__AVX512F__)
  if (count == 4) return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#elif defined(__AVX2__)
  if (count == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
  const Vec quad = Load(from, count);
  return Shuffle<LaneInQuad>(quad, quad, std::make_integer_sequence<int, kLanes>());
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_VECTOR_H_
