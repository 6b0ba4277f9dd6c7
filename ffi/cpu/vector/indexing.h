// The interpreter's instructions that find indices or follow them. An index is data, which no check
// of a program can see, so each is read once and brought into range where it is used.

#ifndef JAX_RNN_CPU_VECTOR_INDEXING_H_
#define JAX_RNN_CPU_VECTOR_INDEXING_H_

#include "../interpreter/program.h"
#include "../interpreter/routine.h"
#include "functions.h"
#include "integers.h"
#include "vector.h"

namespace jax_rnn {
namespace {

JAX_RNN_INLINE float* FirstRow(const Address& address, const Window& window) {
  return address.data + window.first[address.kind] * address.stride;
}

JAX_RNN_INLINE float* RowOf(const Address& address, const Window& window, int64_t row) {
  return FirstRow(address, window) + row * address.stride;
}

template <int... Lane>
JAX_RNN_INLINE Vec LaneNumbers(std::integer_sequence<int, Lane...>) {
  return Vec{Lane...};
}

template <bool Largest>
void FindExtreme(const Routine& in, const Window& window) {
  const int64_t count = in.extra;
  const Vec lanes = LaneNumbers(std::make_integer_sequence<int, kLanes>());
  auto lesser = [](Vec a, Vec b) { return a < b ? a : b; };
  for (int64_t r = 0; r < window.rows; ++r) {
    for (int64_t part = 0; part < in.width; ++part) {
      const float* const a = RowOf(in.from[0], window, r) + part * count;
      auto value = [&](int64_t at) {
        return lanes < float(count - at) ? (Largest ? -Load(a + at) : Load(a + at))
                                         : Broadcast(kInfinity);
      };
      Vec least = value(0), first = Broadcast(count - 1);
      for (int64_t at = kLanes; at < count; at += kLanes) least = Min(value(at), least);
      least = FoldLanes(least, [](Vec x, Vec y) { return Min(x, y); });
      for (int64_t at = 0; at < count; at += kLanes) {
        const Vec x = value(at);
        first = (x == least) | (x != x) ? lesser(first, lanes + float(at)) : first;
      }
      SetInteger(RowOf(in.to, window, r) + part, FoldLanes(first, lesser)[0]);
    }
  }
}

// `How` is kPut, kAddAt or kIntegerAddAt.
template <int How>
JAX_RNN_INLINE void WriteEntry(float* to, const float* from, int64_t size) {
  if (size == 1) {
    if (How == kAddAt) return void(*to += *from);
    return SetInteger(to, uint32_t(IntegerAt(from)) + (How == kPut ? 0 : IntegerAt(to)));
  }
  ForEachVector(size, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    Vec value = Load(from + at, lanes);
    if (How == kAddAt) value += Load(to + at, lanes);
    if (How == kIntegerAddAt) value = (Vec)((Bits)value + (Bits)Load(to + at, lanes));
    Store(to + at, value, lanes);
  });
}

template <bool FromArray>
void Take(const Routine& in, const Window& window) {
  const int64_t size = in.extra, count = in.width / size;
  const int64_t last = (FromArray ? in.array_stride / size : in.offset) - 1;
  for (int64_t r = 0; r < window.rows; ++r) {
    const float* const indices = RowOf(in.from[0], window, r);
    const float* const entries = FromArray ? in.array : RowOf(in.from[1], window, r);
    float* const to = RowOf(in.to, window, r);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = IntegerAt(indices + i);
      WriteEntry<kPut>(to + i * size, entries + (index < 0 ? 0 : Least(index, last)) * size, size);
    }
  }
}

// Writes `count` entries among the `entries` at `to`.
template <int How>
JAX_RNN_INLINE void WriteEntries(const Routine& in, const Window& window, int64_t row,
                                 int64_t count, float* to, int64_t entries) {
  const int64_t size = in.extra;
  const float* const indices = RowOf(in.from[0], window, row);
  const float* const from = RowOf(in.from[1], window, row);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = IntegerAt(indices + i);
    if (index >= 0 && index < entries) WriteEntry<How>(to + index * size, from + i * size, size);
  }
}

template <int How>
void Put(const Routine& in, const Window& window) {
  for (int64_t r = 0; r < window.rows; ++r) {
    float* const to = RowOf(in.to, window, r);
    WriteEntry<kPut>(to, RowOf(in.from[2], window, r), in.width);
    WriteEntries<How>(in, window, r, in.offset, to, in.width / in.extra);
  }
}

void SumByIndex(const Routine& in, const Window& window) {
  for (int64_t r = 0; r < window.rows; ++r)
    WriteEntries<kAddAt>(in, window, r, in.width / in.extra, in.array, in.array_stride / in.extra);
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_INDEXING_H_
