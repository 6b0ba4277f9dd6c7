// XLA's rules for integers, where C++ has none. In a register every integer has 32 bits.

template <class Stored>
constexpr int kBits = 8 * sizeof(Stored);

template <class Stored>
DEVICE u32 own_bits(u32 value) {
  return value & (~0u >> (32 - kBits<Stored>));
}

DEVICE u32 quotient(u32 a, u32 b) { return b ? a / b : ~0u; }
DEVICE int quotient(int a, int b) { return b == 0 ? -1 : b == -1 ? int(-u32(a)) : a / b; }
DEVICE u32 remainder_of(u32 a, u32 b) { return b ? a % b : a; }
DEVICE int remainder_of(int a, int b) { return b == 0 ? a : b == -1 ? 0 : a % b; }

template <class Stored>
DEVICE u32 shift_left(u32 value, u32 count) {
  return count < kBits<Stored> ? value << count : 0;
}

template <class Stored>
DEVICE u32 shift_right_logical(u32 value, u32 count) {
  return count < kBits<Stored> ? own_bits<Stored>(value) >> count : 0;
}

template <class Stored>
DEVICE u32 shift_right_arithmetic(u32 value, u32 count) {
  constexpr int kUnused = 32 - kBits<Stored>;
  return int(value << kUnused) >> (count < kBits<Stored> ? count + kUnused : 31);
}

template <class T, i64 kLeast, i64 kMost>
DEVICE T saturated(float value) {
  if (value != value) return 0;
  return value <= float(kLeast) ? T(kLeast) : value >= float(kMost) ? T(kMost) : T(value);
}
