// Products in int8, with exact sums in 32 bits. jax_rnn/_base/rounding.py defines the rounding.
//
// Each row of a and each column of b is scaled so that its largest value is 127. One that is not
// finite becomes zeros with a scale of NaN. The sums may wrap around on the way, but not at the
// end.

#ifndef JAX_RNN_CPU_FORMATS_INT8_H_
#define JAX_RNN_CPU_FORMATS_INT8_H_

#include "byte_dots.h"
#include "strips.h"
#include "tiles.h"

namespace jax_rnn {
namespace {

// Writes one byte for each lane. GCC would convert the lanes one by one.
JAX_RNN_INLINE void StoreBytes(void* to, Ints values) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)values);
#elif defined(__AVX2__)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                         _mm256_extracti128_si256((__m256i)values, 1));
  const __m128i bytes = _mm_packs_epi16(halves, halves);
#elif defined(__aarch64__)
  const int16x4_t halves = vmovn_s32((int32x4_t)values);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(values, Bytes);
#endif
  __builtin_memcpy(to, &bytes, kLanes);
}

// As integers, sizes keep their order, and NaN comes last.
JAX_RNN_INLINE Ints LargerSize(Ints size, Vec x) {
  const Ints other = (Ints)x & 0x7fffffff;
  return other > size ? other : size;
}

// The way from floats to integers and back, in each lane, given the largest size there.
class Scaling {
 public:
  JAX_RNN_INLINE explicit Scaling(Ints size) : finite_(size < 0x7f800000) {
    const Vec largest = Clamp((Vec)size, 0x1p-100f, __builtin_inff());
    inverse_ = 127.0f / largest;
    scale_ = finite_ ? largest / 127.0f : Broadcast(__builtin_nanf(""));
  }

  JAX_RNN_INLINE Vec scale() const { return scale_; }

  JAX_RNN_INLINE Ints Round(Vec x) const {
    constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 rounds to an even integer.
    // The clamp keeps the compiler from fusing the product with the sum, which would skip a
    // rounding.
    const Vec scaled = Clamp(x * inverse_, -127.0f, 127.0f);
    return (Ints)((Bits)(scaled + kRounder) - (Bits)Broadcast(kRounder)) & finite_;
  }

 private:
  Ints finite_;
  Vec inverse_, scale_;
};

#if defined(JAX_RNN_PAIRS_SATURATE)
// Halves each of the few words that could saturate, and lists what is left of it as a *remainder*:
// its place in depth, then the word. Both halves are safe. Returns how many there are.
JAX_RNN_INLINE int64_t SplitLargeWords(float* words, int64_t count, float* remainders) {
  int64_t found = 0;
  for (int64_t first = 0; first < count; first += kLanes) {
    for (uint32_t large = LargeWords((Bits)Load(words + first)); large; large &= large - 1) {
      typedef int8_t Word __attribute__((vector_size(4)));
      const int32_t place = first + __builtin_ctz(large);
      uint32_t whole;
      __builtin_memcpy(&whole, words + place, 4);
      const uint32_t half = (whole >> 1 & 0x7f7f7f7fu) | (whole & 0x80808080u);
      const Word rest = (Word)whole - (Word)half;
      __builtin_memcpy(words + place, &half, 4);
      __builtin_memcpy(remainders + 2 * found, &place, 4);
      __builtin_memcpy(remainders + 2 * found++ + 1, &rest, 4);
    }
  }
  return found;
}
#endif

// `words` has room for the row in whole cache lines, and then for its remainders.
template <bool Balanced>
JAX_RNN_INLINE RowCode QuantizeRow(const float* row, const float* balance, int64_t depth,
                                   float* words) {
  auto features = [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
    return Balanced ? Load(row + k, lanes) * Load(balance + k, lanes) : Load(row + k, lanes);
  };
  Ints size = {}, total = {};
  ForEachVector(depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
    size = LargerSize(size, features(k, lanes));
  });
  const Scaling scaling(FoldLanes(size, [](Ints a, Ints b) { return a > b ? a : b; }));
  const int64_t count = CeilDivide(depth, 4);
  Store(words + (count - 1) / kLanes * kLanes, Vec{});
  ForEachVector(depth, [&](int64_t k, int64_t lanes) __attribute__((always_inline)) {
    const Ints values = scaling.Round(features(k, lanes));
    StoreBytes(words + k / 4, values);
    total += values;
  });
  const uint32_t excess = kExcess * FoldLanes(total, [](Ints a, Ints b) { return a + b; })[0];
  float* const remainders = words + InWhole(kLineFloats, count);
#if defined(JAX_RNN_PAIRS_SATURATE)
  return {scaling.scale()[0], excess, SplitLargeWords(words, count, remainders), remainders};
#else
  return {scaling.scale()[0], excess, 0, remainders};
#endif
}

struct Int8 {
  struct Arithmetic {
    using Sum = Bits;
    static constexpr int kPasses = 1;
    static constexpr bool kIsScaled = true;

    // Without a dot product, the partial products need registers too.
    static constexpr int Rows(int) { return kRegisters == 16 && kByteDotCost > 0.25 ? 5 : 6; }
    static JAX_RNN_INLINE Bits Weight(Vec words, int) { return AsWeights((Bits)words); }
    static JAX_RNN_INLINE Bits Add(Bits sum, Bits weight, Bits factor) {
      return AddDots(sum, weight, factor);
    }

    template <int Vectors>
    static JAX_RNN_INLINE void Finish(const Tile& tile, const RowCode& code,
                                      Bits (&sums)[Vectors]) {
#if defined(JAX_RNN_PAIRS_SATURATE)
      for (int64_t index = 0; index < code.remainder_count; ++index) {
        int32_t place;
        __builtin_memcpy(&place, code.remainders + 2 * index, 4);
        const Bits factor = BroadcastWord(code.remainders + 2 * index + 1);
        JAX_RNN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec words = LoadWords(tile.b + place * tile.b_stride, tile.b_panel_stride, v);
          sums[v] = AddDots(sums[v], Weight(words, 0), factor);
        }
      }
#endif
      JAX_RNN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec exact = __builtin_convertvector((Ints)(sums[v] - code.excess), Vec);
        sums[v] = (Bits)(exact * code.scale * Load(tile.scales + v * kLanes));
      }
    }
  };
  static constexpr int kValues = 4;

  // The depth of a is contiguous.
  static Factors Narrow(const Product& p, const float* a, int64_t rows, RowCode* codes) {
    const int64_t stride = SpreadStride(3 * InWhole(kLineFloats, CeilDivide(p.depth, kValues)));
    const float* const balance = p.panels ? p.panels->balance : nullptr;
    for (int64_t r = 0; r < rows; ++r) {
      const float* const row = a + r * p.a_row_stride;
      float* const words = p.spare + r * stride;
      codes[r] = balance ? QuantizeRow<true>(row, balance, p.depth, words)
                         : QuantizeRow<false>(row, nullptr, p.depth, words);
    }
    return {p.spare, stride, 1};
  }
};

void PackInt8(const float* source, bool transposed, int64_t depth, int64_t columns, float* packed) {
  const int64_t words = CeilDivide(depth, 4);
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t width = Least(kLanes, columns - column);
    auto row = [&](int64_t k) {
      if (!transposed) return Load(source + k * columns + column, width);
      Vec values = {};
      for (int j = 0; j < width; ++j) values[j] = source[(column + j) * depth + k];
      return values;
    };
    Ints size = {};
    for (int64_t k = 0; k < depth; ++k) size = LargerSize(size, row(k));
    const Scaling scaling(size);
    Store(packed + words * InWhole(kLanes, columns) + column, scaling.scale());
    const Place place = PlaceOf(column, words, columns);
    for (int64_t word = 0; word < words; ++word) {
      Bits bytes = {};
      for (int64_t k = 4 * word; k < Least(4 * word + 4, depth); ++k) {
        bytes |= ((Bits)scaling.Round(row(k)) & 0xffu) << static_cast<uint32_t>(k % 4 * 8);
      }
      Store(packed + place.offset + word * place.stride, (Vec)(bytes ^ 0x80808080u));
    }
  }
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_FORMATS_INT8_H_
