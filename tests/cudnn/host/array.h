// Memory of one of cuDNN's four types, read and written as doubles.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

using Vector = std::vector<double>;

enum Type { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat16 = 9 };

inline size_t Bytes(int type) { return type == kDouble ? 8 : type == kFloat ? 4 : 2; }

// The two 16-bit formats differ only in where the exponent ends.
struct Format {
  explicit Format(int type)
      : digits(type == kHalf ? 10 : 7), top(0x7fff >> digits), bias(top / 2) {}

  double Decode(uint16_t bits) const {
    const int exponent = (bits >> digits) & top, fraction = bits & ((1 << digits) - 1);
    double size = fraction ? NAN : INFINITY;
    if (exponent == 0) {
      size = std::ldexp(fraction, 1 - bias - digits);
    } else if (exponent < top) {
      size = std::ldexp(fraction + (1 << digits), exponent - bias - digits);
    }
    return bits >> 15 ? -size : size;
  }

  uint16_t Encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int sign = std::signbit(value) << 15;
    const double size = std::fabs(value);
    if (size >= std::ldexp(2, bias)) return sign | top << digits;
    const int exponent = size < std::ldexp(1, 1 - bias) ? 1 - bias : std::ilogb(size);
    // The leading 1, and any carry from rounding, add to the exponent's field.
    const int significand = static_cast<int>(std::nearbyint(std::ldexp(size, digits - exponent)));
    return sign | (((exponent + bias - 1) << digits) + significand);
  }

  int digits, top, bias;
};

// A null array reads as zeros and discards what is written, like cuDNN's optional states.
class Array {
 public:
  Array(const void* data, int type) : data_(const_cast<void*>(data)), type_(type) {}

  Vector Read(size_t start, size_t count) const {
    Vector values(count);
    for (size_t i = 0; data_ && i < count; ++i) {
      values[i] = type_ == kDouble  ? At<double>(start + i)
                  : type_ == kFloat ? At<float>(start + i)
                                    : Format(type_).Decode(At<uint16_t>(start + i));
    }
    return values;
  }

  void Write(size_t start, const Vector& values) const {
    for (size_t i = 0; data_ && i < values.size(); ++i) {
      if (type_ == kDouble) {
        At<double>(start + i) = values[i];
      } else if (type_ == kFloat) {
        At<float>(start + i) = static_cast<float>(values[i]);
      } else {
        At<uint16_t>(start + i) = Format(type_).Encode(values[i]);
      }
    }
  }

 private:
  template <class T>
  T& At(size_t index) const {
    return static_cast<T*>(data_)[index];
  }

  void* data_;
  int type_;
};

inline double Round(double value, int type) {
  if (type == kDouble) return value;
  if (type == kFloat) return static_cast<float>(value);
  return Format(type).Decode(Format(type).Encode(value));
}
