// Integers for the interpreter, with XLA's rules. A narrow one fills its lane with zeros or its
// sign.

#ifndef JAX_RNN_CPU_VECTOR_INTEGERS_H_
#define JAX_RNN_CPU_VECTOR_INTEGERS_H_

#include "functions.h"
#include "vector.h"

namespace jax_rnn {
namespace {

// Slots hold floats, and no arithmetic on floats may touch an integer's bits.
JAX_RNN_INLINE int32_t IntegerAt(const float* at) {
  int32_t value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}
JAX_RNN_INLINE void SetInteger(float* at, uint32_t value) {
  __builtin_memcpy(at, &value, sizeof value);
}
JAX_RNN_INLINE Vec Repeated(const float* at) { return (Vec)(Mask{} + IntegerAt(at)); }

class IntegerType {
 public:
  // The low five bits of `code` are 32 less the type's bits. The next is set if it is unsigned.
  JAX_RNN_INLINE explicit IntegerType(int64_t code) : spare_(code & 31), is_unsigned_(code & 32) {}

  JAX_RNN_INLINE Bits Wrap(Bits x) const { return is_unsigned_ ? Unsigned(x) : Signed(x); }
  JAX_RNN_INLINE Mask Less(Bits a, Bits b) const {
    const uint32_t flip = is_unsigned_ ? kSignBit : 0;
    return (Mask)(a ^ flip) < (Mask)(b ^ flip);
  }
  JAX_RNN_INLINE Bits Max(Bits a, Bits b) const { return Less(a, b) ? b : a; }
  JAX_RNN_INLINE Bits Min(Bits a, Bits b) const { return Less(a, b) ? a : b; }
  JAX_RNN_INLINE Bits Size(Bits x) const { return IsNegative(x) ? -x : x; }
  JAX_RNN_INLINE Bits Sign(Bits x) const { return (Bits)IsNegative(x) | ((Bits)(x != 0) & 1); }

  // The floor of a quotient of 32-bit integers is exact in doubles.
  JAX_RNN_INLINE Bits Divide(Bits a, Bits b) const {
    typedef double Doubles __attribute__((vector_size(8 * kLanes)));
    const Bits divisor = b == 0 ? Bits{} + 1 : Size(b);
    const Bits size = __builtin_convertvector(
        __builtin_convertvector(Size(a), Doubles) / __builtin_convertvector(divisor, Doubles),
        Bits);
    return Wrap(b == 0 ? ~Bits{} : IsNegative(a ^ b) ? -size : size);
  }
  JAX_RNN_INLINE Bits Remainder(Bits a, Bits b) const { return Wrap(a - Divide(a, b) * b); }

  JAX_RNN_INLINE Bits ShiftLeft(Bits x, Bits count) const {
    return count < 32 ? Wrap(x << (count & 31)) : Bits{};
  }
  JAX_RNN_INLINE Bits ShiftInZeros(Bits x, Bits count) const {
    return count < 32 ? Wrap(Unsigned(x) >> (count & 31)) : Bits{};
  }
  JAX_RNN_INLINE Bits ShiftInSign(Bits x, Bits count) const {
    return Wrap((Bits)((Mask)Signed(x) >> (Mask)(count < 32 ? count : Bits{} + 31)));
  }

  JAX_RNN_INLINE Bits CountOnes(Bits x) const {
    x = Unsigned(x);
    x -= x >> 1 & 0x55555555u;
    x = (x & 0x33333333u) + (x >> 2 & 0x33333333u);
    return ((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
  }
  JAX_RNN_INLINE Bits CountLeadingZeros(Bits x) const {
    x = Unsigned(x);
    for (uint32_t distance = 1; distance < 32; distance *= 2) x |= x >> distance;
    return CountOnes(~x);
  }

  JAX_RNN_INLINE Vec ToFloat(Bits x) const {
    return is_unsigned_ ? __builtin_convertvector(x, Vec) : __builtin_convertvector((Mask)x, Vec);
  }
  // It truncates and saturates, and NaN gives 0.
  JAX_RNN_INLINE Bits FromFloat(Vec x) const {
    const uint32_t most = ~0u >> spare_ >> !is_unsigned_, least = is_unsigned_ ? 0 : ~most;
    const float above = most + 1.0, below = is_unsigned_ ? 0 : -above;
    const Bits size = __builtin_convertvector((x > below) & (x < above) ? Abs(x) : Vec{}, Bits);
    return x >= above ? Bits{} + most : x <= below ? Bits{} + least : x < 0.0f ? -size : size;
  }

 private:
  JAX_RNN_INLINE Bits Unsigned(Bits x) const { return x << spare_ >> spare_; }
  JAX_RNN_INLINE Bits Signed(Bits x) const {
    return (Bits)((Mask)(x << spare_) >> static_cast<int32_t>(spare_));
  }
  JAX_RNN_INLINE Mask IsNegative(Bits x) const { return Less(x, Bits{}); }

  uint32_t spare_;
  bool is_unsigned_;
};

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_INTEGERS_H_
