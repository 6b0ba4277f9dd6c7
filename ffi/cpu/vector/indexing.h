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

// The best places so far among some floats, in a heap with the worst on top.
class BestPlaces {
 public:
  BestPlaces(const float* values, int64_t length, float* heap)
      : values_(values), last_(length - 1), heap_(heap) {}

  // As XLA's `top_k`: floats are in the order of their bits, and of equal ones the earlier wins.
  JAX_RNN_INLINE int64_t Rank(int64_t place) const {
    const int32_t bits = IntegerAt(values_ + place);
    return (bits ^ (bits >> 31 & 0x7fffffff)) * (int64_t{1} << 32) - place;
  }
  JAX_RNN_INLINE int64_t At(int64_t node) const {
    return Least(uint32_t(IntegerAt(heap_ + node)), last_);
  }

  // Puts `place` at `node`, and lets it sink among the first `size`.
  void Sink(int64_t place, int64_t node, int64_t size) const {
    const int64_t rank = Rank(place);
    for (int64_t child; (child = 2 * node + 1) < size; node = child) {
      child += child + 1 < size && Rank(At(child + 1)) < Rank(At(child));
      if (rank <= Rank(At(child))) break;
      SetInteger(heap_ + node, At(child));
    }
    SetInteger(heap_ + node, place);
  }

 private:
  const float* values_;
  int64_t last_;
  float* heap_;
};

void FindLargest(const Routine& in, const Window& window) {
  const int64_t length = in.extra, parts = in.offset, count = in.width / parts;
  for (int64_t r = 0; r < window.rows; ++r) {
    for (int64_t part = 0; part < parts; ++part) {
      float* const to = RowOf(in.to, window, r) + part * count;
      const BestPlaces best(RowOf(in.from[0], window, r) + part * length, length, to);
      for (int64_t place = count - 1; place >= 0; --place) best.Sink(place, place, count);
      for (int64_t place = count; place < length; ++place) {
        if (best.Rank(place) > best.Rank(best.At(0))) best.Sink(place, 0, count);
      }
      for (int64_t size = count - 1; size > 0; --size) {
        const int64_t worst = best.At(0);
        best.Sink(best.At(size), 0, size);
        SetInteger(to + size, worst);
      }
    }
  }
}

// `How` is kPut, kAddAt or kIntegerAddAt.
template <int How>
JAX_RNN_INLINE void WriteColumn(float* to, const float* from) {
  if (How == kAddAt) return void(*to += *from);
  SetInteger(to, uint32_t(IntegerAt(from)) + (How == kPut ? 0 : IntegerAt(to)));
}

template <int How>
JAX_RNN_INLINE void WriteEntry(float* to, const float* from, int64_t size) {
  ForEachVector(size, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    Vec value = Load(from + at, lanes);
    if (How == kAddAt) value += Load(to + at, lanes);
    if (How == kIntegerAddAt) value = (Vec)((Bits)value + (Bits)Load(to + at, lanes));
    Store(to + at, value, lanes);
  });
}

// Entries on their way between the `count` of a list and the `entries` of an array.
struct Traffic {
  int64_t count, entries, size;
  const float *indices, *from;
  float* to;
  int64_t indices_stride, from_stride, to_stride;  // Between rows.
};

// Moves `Rows` rows that share their indices, so that each is read and checked once for them all.
template <int How, bool Reads, int Rows, bool IsOneColumn>
JAX_RNN_INLINE void MoveRows(const Traffic t, int64_t row) {
  const float* const indices = t.indices + row * t.indices_stride;
  const float* const from = t.from + row * t.from_stride;
  float* const to = t.to + row * t.to_stride;
  for (int64_t i = 0; i < t.count; ++i) {
    int64_t index = IntegerAt(indices + i);
    if (__builtin_expect(uint64_t(index) >= uint64_t(t.entries), false)) {
      if (!Reads) continue;
      index = index < 0 ? 0 : t.entries - 1;
    }
    const int64_t source = Reads ? index : i, target = Reads ? i : index;
    JAX_RNN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (IsOneColumn) {
        WriteColumn<How>(to + r * t.to_stride + target, from + r * t.from_stride + source);
      } else {
        WriteEntry<How>(to + r * t.to_stride + target * t.size,
                        from + r * t.from_stride + source * t.size, t.size);
      }
    }
  }
}

template <int How, bool Reads>
void Move(const Traffic& t, int64_t rows) {
  int64_t row = 0;
  if (t.size == 1 && t.indices_stride == 0) {
    for (; row + 4 <= rows; row += 4) MoveRows<How, Reads, 4, true>(t, row);
    for (; row + 2 <= rows; row += 2) MoveRows<How, Reads, 2, true>(t, row);
  }
  for (; row < rows; ++row)
    t.size == 1 ? MoveRows<How, Reads, 1, true>(t, row) : MoveRows<How, Reads, 1, false>(t, row);
}

void Take(const Routine& in, const Window& window) {
  const auto& [a, b, c] = in.from;
  Move<kPut, true>({in.width / in.extra, in.offset, in.extra, FirstRow(a, window),
                    FirstRow(b, window), FirstRow(in.to, window), a.stride, b.stride, in.to.stride},
                   window.rows);
}

void Lookup(const Routine& in, const Window& window) {
  const Address& a = in.from[0];
  Move<kPut, true>({in.width / in.extra, in.array_stride / in.extra, in.extra, FirstRow(a, window),
                    in.array, FirstRow(in.to, window), a.stride, 0, in.to.stride},
                   window.rows);
}

template <int How>
void Put(const Routine& in, const Window& window) {
  const auto& [a, b, c] = in.from;
  for (int64_t r = 0; r < window.rows; ++r)
    WriteEntry<kPut>(RowOf(in.to, window, r), RowOf(c, window, r), in.width);
  Move<How, false>({in.offset, in.width / in.extra, in.extra, FirstRow(a, window),
                    FirstRow(b, window), FirstRow(in.to, window), a.stride, b.stride, in.to.stride},
                   window.rows);
}

void SumByIndex(const Routine& in, const Window& window) {
  const auto& [a, b, c] = in.from;
  Move<kAddAt, false>({in.width / in.extra, in.array_stride / in.extra, in.extra,
                       FirstRow(a, window), FirstRow(b, window), in.array, a.stride, b.stride, 0},
                      window.rows);
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_INDEXING_H_
