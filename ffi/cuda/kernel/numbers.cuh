// The types of arrays, and the functions of numbers that CUDA lacks or defines otherwise than JAX.
// In a register a half type is a float, which is rounded after each operation.

struct BFloat16 {
  unsigned short bits;
};

struct Float16 {
  unsigned short bits;
};

struct Boolean {
  unsigned char bits;
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(BFloat16 value) { return bits_to_float(u32{value.bits} << 16); }
DEVICE float widen(Float16 value) { return from_float16(value.bits); }
DEVICE bool widen(Boolean value) { return value.bits; }
DEVICE int widen(int value) { return value; }
DEVICE u32 widen(u32 value) { return value; }

template <class Stored, class T>
DEVICE Stored narrow(T value) {
  return Stored(value);
}

template <>
DEVICE Boolean narrow<Boolean>(bool value) {
  return {value};
}

template <>
DEVICE BFloat16 narrow<BFloat16>(float value) {
  return {static_cast<unsigned short>(to_bfloat16_pair(value, 0))};
}

template <>
DEVICE Float16 narrow<Float16>(float value) {
  return {static_cast<unsigned short>(to_float16_pair(value, 0))};
}

// Any value travels between threads as a word.
template <class T>
DEVICE u32 to_word(T value) {
  return value;
}

DEVICE u32 to_word(float value) { return float_to_bits(value); }

template <class T>
DEVICE T from_word(u32 word) {
  return word;
}

template <>
DEVICE float from_word<float>(u32 word) {
  return bits_to_float(word);
}

template <class T>
DEVICE T from_lane(T value, int lane) {
  return from_word<T>(word_from_lane(to_word(value), lane));
}

// Unlike `fmaxf`, these keep a NaN.
template <class T>
DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
DEVICE T sign(T value) {
  return value > 0 ? T(1) : value < 0 ? T(-1) : value;
}

template <int kExponent, class T>
DEVICE T power(T base) {
  if constexpr (kExponent < 0) {
    return 1 / power<-kExponent>(base);
  } else if constexpr (kExponent < 2) {
    return kExponent ? base : T(1);
  } else if constexpr (kExponent % 2) {
    return base * power<kExponent / 2>(base * base);
  } else {
    return power<kExponent / 2>(base * base);
  }
}

template <int kExponentBits, int kMantissaBits>
DEVICE float reduce_precision(float value) {
  u32 word = float_to_bits(value);
  if constexpr (kMantissaBits < 23) {  // To the nearest, and ties to even.
    constexpr u32 kLast = 1u << (23 - kMantissaBits);
    word = (word + kLast / 2 - 1 + ((word & kLast) != 0)) & ~(kLast - 1);
  }
  if constexpr (kExponentBits < 8) {
    constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
    const int exponent = static_cast<int>(word >> 23 & 255) - 127;
    if (exponent > kBias) word = (word & 0x80000000) | 0x7f800000;
    if (exponent <= -kBias) word &= 0x80000000;
  }
  return value != value ? value : bits_to_float(word);
}

template <class T>
DEVICE T wrapping_sum(T a, T b) {
  return u32(a) + u32(b);
}

DEVICE float wrapping_sum(float a, float b) { return a + b; }

enum Reduction { kSum, kMax, kMin };

template <Reduction kKind, class T>
DEVICE T combine(T a, T b) {
  return kKind == kSum ? wrapping_sum(a, b) : kKind == kMax ? maximum(a, b) : minimum(a, b);
}
