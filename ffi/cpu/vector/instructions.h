// The interpreter's instructions, other than its products. Each covers a window of rows.

#ifndef JAX_RNN_CPU_VECTOR_INSTRUCTIONS_H_
#define JAX_RNN_CPU_VECTOR_INSTRUCTIONS_H_

#include "../interpreter/program.h"
#include "../interpreter/routine.h"
#include "functions.h"
#include "indexing.h"
#include "integers.h"
#include "kernels.h"
#include "vector.h"

namespace jax_rnn {
namespace {

// The elementwise operation of each number.
template <int Number>
struct Elementwise;

constexpr int kFirstCounter = __COUNTER__ + 1;
#define JAX_RNN_DEFINE(name, operands, result)                                            \
  template <>                                                                             \
  struct Elementwise<__COUNTER__ - kFirstCounter> {                                       \
    static constexpr int kOperands = operands;                                            \
    static JAX_RNN_INLINE Vec Apply([[maybe_unused]] Vec a, [[maybe_unused]] Vec b,       \
                                    [[maybe_unused]] Vec c, [[maybe_unused]] int64_t n) { \
      return result;                                                                      \
    }                                                                                     \
  };
JAX_RNN_ELEMENTWISE(JAX_RNN_DEFINE)
#undef JAX_RNN_DEFINE

template <int Number>
struct OnIntegers;

constexpr int kFirstIntegerCounter = __COUNTER__ + 1;
#define JAX_RNN_DEFINE(name, operands, result)                           \
  template <>                                                            \
  struct OnIntegers<__COUNTER__ - kFirstIntegerCounter> {                \
    static constexpr int kOperands = operands;                           \
    static JAX_RNN_INLINE Vec Apply(Vec x, Vec y, Vec z, int64_t n) {    \
      [[maybe_unused]] const Bits a = (Bits)x, b = (Bits)y, c = (Bits)z; \
      [[maybe_unused]] const IntegerType t(n);                           \
      return (Vec)(result);                                              \
    }                                                                    \
  };
JAX_RNN_ON_INTEGERS(JAX_RNN_DEFINE)
#undef JAX_RNN_DEFINE

template <int First, int Second>
struct Fused {
  static constexpr int kOperands = 3;
  static JAX_RNN_INLINE Vec Apply(Vec a, Vec b, Vec c, int64_t) {
    const Vec x = First == 0 ? a + b : First == 1 ? a - b : a * b;
    return Second == 0 ? x + c : Second == 1 ? x - c : Second == 2 ? x * c : c - x;
  }
};

template <class Operation, bool Repeats>
void Map(const Routine& in, const Window& window) {
  constexpr int kCount = Operation::kOperands;
  // Stores could otherwise change the routine, for all the compiler knows.
  const int64_t width = in.width, extra = in.extra, to_stride = in.to.stride;
  const int64_t whole = in.may_overrun ? width : width / kLanes * kLanes;
  float* to = FirstRow(in.to, window);
  const float* from[3] = {};
  int64_t stride[3] = {};
  bool repeated[3] = {};
  JAX_RNN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    from[i] = FirstRow(in.from[i], window);
    stride[i] = in.from[i].stride;
    repeated[i] = Repeats && in.from[i].repeated;
  }
  auto compute = [&](int64_t column) __attribute__((always_inline)) {
    Vec value[3] = {};
    JAX_RNN_UNROLL
    for (int i = 0; i < kCount; ++i)
      value[i] = repeated[i] ? Repeated(from[i]) : Load(from[i] + column);
    return Operation::Apply(value[0], value[1], value[2], extra);
  };
  for (int64_t rows = window.rows; rows > 0; --rows, to += to_stride) {
    int64_t column = 0;
    for (; column < whole; column += kLanes) Store(to + column, compute(column));
    if (column < width) StorePart(to + column, compute(column), width - column);
    JAX_RNN_UNROLL
    for (int i = 0; i < kCount; ++i) from[i] += stride[i];
  }
}

template <bool Stores>
void Transfer(const Routine& in, const Window& window) {
  const Address& address = Stores ? in.from[0] : in.to;
  const int64_t width = in.width, stride = address.stride, ahead = in.ahead;
  const int64_t* const positions = in.positions + window.first[kBlock];
  float* own = FirstRow(address, window);
  for (int64_t r = 0; r < window.rows; ++r, own += stride) {
    float* const outside = in.array + positions[r] * in.array_stride;
    const float* const from = Stores ? own : outside;
    float* const to = Stores ? outside : own;
    ForEachVector(width, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
      if (column % kLineFloats == 0) Prefetch(outside, ahead + column);
      Store(to + column, Load(from + column, lanes), lanes);
    });
  }
}

void Permute(const Routine& in, const Window& window) {
  float* to = FirstRow(in.to, window);
  const float* from = FirstRow(in.from[0], window);
  for (int64_t r = 0; r < window.rows; ++r, to += in.to.stride, from += in.from[0].stride) {
    for (int64_t column = 0; column < in.width; ++column) to[column] = from[in.table[column]];
  }
}

template <int Kind>
JAX_RNN_INLINE Vec Combine(Vec a, Vec b) {
  return Kind == kReduceSum ? a + b : Kind == kReduceMax ? Max(a, b) : Min(a, b);
}

template <int Kind>
void Reduce(const Routine& in, const Window& window) {
  const int64_t count = in.extra;
  const float scale = Kind == kReduceSum ? in.scale : 1;
  const Vec neutral = Broadcast(Kind == kReduceSum   ? 0
                                : Kind == kReduceMax ? -kInfinity
                                                     : kInfinity);
  const Mask in_tail =
      LaneNumbers(std::make_integer_sequence<int, kLanes>()) < float(count % kLanes);
  for (int64_t r = 0; r < window.rows; ++r) {
    float* const to = FirstRow(in.to, window) + r * in.to.stride;
    const float* const a = FirstRow(in.from[0], window) + r * in.from[0].stride;
    const float* const b = FirstRow(in.from[1], window) + r * in.from[1].stride;
    auto term = [&](int64_t at) { return b ? Load(a + at) * Load(b + at) : Load(a + at); };
    for (int64_t part = 0; part < in.width; ++part) {
      Vec total[4] = {neutral, neutral, neutral, neutral};
      int64_t at = part * count;
      const int64_t end = at + count;
      for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
        JAX_RNN_UNROLL
        for (int i = 0; i < 4; ++i) total[i] = Combine<Kind>(total[i], term(at + i * kLanes));
      }
      for (; at + kLanes <= end; at += kLanes) total[0] = Combine<Kind>(total[0], term(at));
      if (at < end) total[1] = Combine<Kind>(total[1], in_tail ? term(at) : neutral);
      const Vec lanes =
          Combine<Kind>(Combine<Kind>(total[0], total[1]), Combine<Kind>(total[2], total[3]));
      const Vec all = scale * FoldLanes(lanes, [](Vec x, Vec y) { return Combine<Kind>(x, y); });
      // The next instruction loads a whole vector, which would wait for a narrower store to land.
      in.width == 1 && in.may_overrun ? Store(to, all) : void(to[part] = all[0]);
    }
  }
}

template <int Kind>
void Fold(const Routine& in, const Window& window) {
  const int64_t width = in.width, count = in.extra;
  for (int64_t r = 0; r < window.rows; ++r) {
    float* const to = FirstRow(in.to, window) + r * in.to.stride;
    const float* const a = FirstRow(in.from[0], window) + r * in.from[0].stride;
    const float* const b = FirstRow(in.from[1], window) + r * in.from[1].stride;
    auto term = [&](int64_t at) { return b ? Load(a + at) * Load(b + at) : Load(a + at); };
    ForEachVector(width, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
      Vec total = term(column);
      for (int64_t part = 1; part < count; ++part)
        total = Combine<Kind>(total, term(part * width + column));
      Store(to + column, total, lanes);
    });
  }
}

template <int Kind, bool Folds>
void ReduceIntegers(const Routine& in, const Window& window) {
  const IntegerType type(in.offset);
  const int64_t count = in.extra, between_terms = Folds ? in.width : 1;
  for (int64_t r = 0; r < window.rows; ++r) {
    for (int64_t part = 0; part < in.width; ++part) {
      const float* const a = RowOf(in.from[0], window, r) + part * (Folds ? 1 : count);
      Bits total = (Bits)Repeated(a);
      for (int64_t i = 1; i < count; ++i) {
        const Bits term = (Bits)Repeated(a + i * between_terms);
        total = Kind == kReduceSum   ? total + term
                : Kind == kReduceMax ? type.Max(total, term)
                                     : type.Min(total, term);
      }
      SetInteger(RowOf(in.to, window, r) + part, type.Wrap(total)[0]);
    }
  }
}

void RunningSum(const Routine& in, const Window& window) {
  const int64_t length = in.extra, turn = in.offset ? -1 : 1;
  for (int64_t r = 0; r < window.rows; ++r) {
    const float* const a = RowOf(in.from[0], window, r);
    float* const to = RowOf(in.to, window, r);
    for (int64_t first = 0; first < in.width; first += length) {
      float sum = 0;
      for (int64_t i = 0, at = in.offset ? first + length - 1 : first; i < length; ++i, at += turn)
        to[at] = sum += a[at];
    }
  }
}

void AddUp(const Routine& in, const Window& window) {
  const float *const a = FirstRow(in.from[0], window), *const b = FirstRow(in.from[1], window);
  const int64_t rows = window.rows, a_stride = in.from[0].stride, b_stride = in.from[1].stride;
  float* const total = in.array;
  ForEachVector(in.width, [&](int64_t column, int64_t lanes) __attribute__((always_inline)) {
    Vec sum = {};
    for (int64_t r = 0; r < rows; ++r) {
      const Vec term = Load(a + r * a_stride + column);
      sum += b ? term * Load(b + r * b_stride + column) : term;
    }
    Store(total + column, sum + Load(total + column, lanes), lanes);
  });
}

template <bool Repeats, int... Number, int... Pair>
RoutineFunction MapFor(int index, std::integer_sequence<int, Number...>,
                       std::integer_sequence<int, Pair...>) {
  static constexpr RoutineFunction table[] = {Map<Elementwise<Number>, Repeats>...,
                                              Map<Fused<Pair / 4, Pair % 4>, Repeats>...};
  return table[index];
}

template <int... Number>
RoutineFunction IntegerMapFor(int index, std::integer_sequence<int, Number...>) {
  static constexpr RoutineFunction table[] = {Map<OnIntegers<Number>, true>...};
  return table[index];
}

RoutineFunction RoutineFor(int op, int extra, int offset, bool repeats) {
  if (op >= kFirstOnIntegers)
    return IntegerMapFor(op - kFirstOnIntegers,
                         std::make_integer_sequence<int, kOnIntegersCount>());
  if (op <= kFused) {
    const int index = op == kFused ? op + 4 * extra + offset : op;
    const auto numbers = std::make_integer_sequence<int, kElementwiseCount>();
    const auto pairs = std::make_integer_sequence<int, 12>();
    return repeats ? MapFor<true>(index, numbers, pairs) : MapFor<false>(index, numbers, pairs);
  }
  static constexpr RoutineFunction others[] = {// In the order of Op.
                                               Transfer<false>,
                                               Transfer<true>,
                                               Permute,
                                               Reduce<kReduceSum>,
                                               Reduce<kReduceMax>,
                                               Reduce<kReduceMin>,
                                               Fold<kReduceSum>,
                                               Fold<kReduceMax>,
                                               Fold<kReduceMin>,
                                               AddUp};
  static constexpr RoutineFunction later[] = {// Those after the products.
                                              FindExtreme<true>,
                                              FindExtreme<false>,
                                              FindLargest,
                                              RunningSum,
                                              ReduceIntegers<kReduceSum, false>,
                                              ReduceIntegers<kReduceMax, false>,
                                              ReduceIntegers<kReduceMin, false>,
                                              ReduceIntegers<kReduceSum, true>,
                                              ReduceIntegers<kReduceMax, true>,
                                              ReduceIntegers<kReduceMin, true>,
                                              Take,
                                              Lookup,
                                              Put<kPut>,
                                              Put<kAddAt>,
                                              Put<kIntegerAddAt>,
                                              SumByIndex};
  return op < kArgMax ? others[op - kLoad] : later[op - kArgMax];
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_VECTOR_INSTRUCTIONS_H_
