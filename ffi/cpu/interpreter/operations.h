// The interpreter's operations. Python reads their names, and where one is among the IR's
// operations, compiles that to it. So a new elementwise operation is one line here. Exported
// programs hold the numbers, so a new one comes last of all.

#ifndef JAX_RNN_CPU_INTERPRETER_OPERATIONS_H_
#define JAX_RNN_CPU_INTERPRETER_OPERATIONS_H_

// X(name, operands, result), where the result is an expression of the vectors a, b and c and of the
// integer n, in the functions of vector/functions.h. Booleans are 0 and 1.
// clang-format off
#define JAX_RNN_ELEMENTWISE(X)                                  \
  X(abs, 1, Abs(a))                                             \
  X(acos, 1, EachLane(acosf, a))                                \
  X(add, 2, a + b)                                              \
  X(and, 2, a * b)                                              \
  X(asin, 1, EachLane(asinf, a))                                \
  X(asinh, 1, EachLane(asinhf, a))                              \
  X(atan, 1, EachLane(atanf, a))                                \
  X(atan2, 2, EachLane(atan2f, a, b))                           \
  X(atanh, 1, 0.5f * (Log1p(a) - Log1p(-a)))                    \
  X(ceil, 1, -Floor(-a))                                        \
  X(clamp, 3, Min(Max(b, a), c))                                \
  X(copy, 1, a)                                                 \
  X(cos, 1, Sine<1>(a))                                         \
  X(cosh, 1, EachLane(coshf, a))                                \
  X(div, 2, a / b)                                              \
  X(eq, 2, Truth(a == b))                                       \
  X(erf, 1, Erf(a))                                             \
  X(erfc, 1, Erfc(a))                                           \
  X(exp, 1, Exp(a))                                             \
  X(exp2, 1, Exp(a * 0.693147181f))                             \
  X(expm1, 1, Expm1(a))                                         \
  X(fill, 0, (Vec)(Bits{} + static_cast<uint32_t>(n)))          \
  X(floor, 1, Floor(a))                                         \
  X(ge, 2, Truth(a >= b))                                       \
  X(gt, 2, Truth(a > b))                                        \
  X(integer_pow, 1, IntegerPower(a, n))                         \
  X(is_finite, 1, Truth(Abs(a) < kInfinity))                    \
  X(le, 2, Truth(a <= b))                                       \
  X(log, 1, n == 2 ? EachLane(log2f, a) : Log(a))               \
  X(log1p, 1, Log1p(a))                                         \
  X(logistic, 1, Sigmoid(a))                                    \
  X(logistic_of_sum, 2, Sigmoid(a + b))                         \
  X(lt, 2, Truth(a < b))                                        \
  X(max, 2, Max(a, b))                                          \
  X(min, 2, Min(a, b))                                          \
  X(mul, 2, a * b)                                              \
  X(ne, 2, Truth(a != b))                                       \
  X(neg, 1, -a)                                                 \
  X(nonzero, 1, Truth(a != 0.0f))                               \
  X(not, 1, 1.0f - a)                                           \
  X(one_minus_square, 1, (1.0f + a) * (1.0f - a))               \
  X(or, 2, Max(a, b))                                           \
  X(pow, 2, Power(a, b))                                        \
  X(rem, 2, EachLane(fmodf, a, b))                              \
  X(round, 1, RoundAway(a))                                     \
  X(round_to_bfloat16, 1, RoundToBfloat16(a))                   \
  X(round_to_even, 1, RoundToEven(a))                           \
  X(round_to_format, 1, ReducePrecision(a, n))                  \
  X(rsqrt, 1, 1.0f / Sqrt(a))                                   \
  X(rsqrt_of_sum, 2, 1.0f / Sqrt(a + b))                        \
  X(select_n, 3, a != 0.0f ? c : b)                             \
  X(sign, 1, Abs(a) > 0.0f ? WithSign(Broadcast(1), a) : a)     \
  X(sin, 1, Sine<0>(a))                                         \
  X(sinh, 1, EachLane(sinhf, a))                                \
  X(sqrt, 1, Sqrt(a))                                           \
  X(sub, 2, a - b)                                              \
  X(tan, 1, Sine<0>(a) / Sine<1>(a))                            \
  X(tanh, 1, Tanh(a))                                           \
  X(tanh_of_sum, 2, Tanh(a + b))                                \
  X(xor, 2, Truth(a != b))

// The same for integers, whose names Python reads with "int_" before them. a, b and c are bits, and
// t is the IntegerType of vector/integers.h that `extra` stands for.
#define JAX_RNN_ON_INTEGERS(X)                                  \
  X(abs, 1, t.Wrap(t.Size(a)))                                  \
  X(add, 2, t.Wrap(a + b))                                      \
  X(and, 2, a & b)                                              \
  X(clamp, 3, t.Min(t.Max(b, a), c))                            \
  X(clz, 1, t.CountLeadingZeros(a))                             \
  X(convert, 1, t.Wrap(a))                                      \
  X(div, 2, t.Divide(a, b))                                     \
  X(eq, 2, Truth(a == b))                                       \
  X(from_float, 1, t.FromFloat((Vec)a))                         \
  X(ge, 2, Truth(~t.Less(a, b)))                                \
  X(gt, 2, Truth(t.Less(b, a)))                                 \
  X(le, 2, Truth(~t.Less(b, a)))                                \
  X(lt, 2, Truth(t.Less(a, b)))                                 \
  X(max, 2, t.Max(a, b))                                        \
  X(min, 2, t.Min(a, b))                                        \
  X(mul, 2, t.Wrap(a * b))                                      \
  X(ne, 2, Truth(a != b))                                       \
  X(neg, 1, t.Wrap(-a))                                         \
  X(nonzero, 1, Truth(a != 0))                                  \
  X(not, 1, t.Wrap(~a))                                         \
  X(or, 2, a | b)                                               \
  X(population_count, 1, t.CountOnes(a))                        \
  X(rem, 2, t.Remainder(a, b))                                  \
  X(shift_left, 2, t.ShiftLeft(a, b))                           \
  X(shift_right_arithmetic, 2, t.ShiftInSign(a, b))             \
  X(shift_right_logical, 2, t.ShiftInZeros(a, b))               \
  X(sign, 1, t.Sign(a))                                         \
  X(sub, 2, t.Wrap(a - b))                                      \
  X(to_float, 1, t.ToFloat(a))                                  \
  X(xor, 2, a ^ b)
// clang-format on

namespace jax_rnn {

#define JAX_RNN_COUNT(name, operands, result) +1
constexpr int kElementwiseCount = 0 JAX_RNN_ELEMENTWISE(JAX_RNN_COUNT);
constexpr int kOnIntegersCount = 0 JAX_RNN_ON_INTEGERS(JAX_RNN_COUNT);
#undef JAX_RNN_COUNT

// The others, which follow those. `to` is the result, and a, b and c are the operands.
enum Op : int {
  // to = (a * b) * c, where `extra` and `offset` stand for the two stars: 0 adds, 1 subtracts and 2
  // multiplies. An `offset` of 3 subtracts from c.
  kFused = kElementwiseCount,
  kLoad,     // to = argument `array`, from column `offset` on.
  kStore,    // Result `array`, from column `offset` on, = a.
  kPermute,  // to[i] = a[tables[offset + i]], where a is `extra` wide.
  // to[i] reduces the i-th `extra` columns of a. The sum takes a times b, if there is a b, and
  // is multiplied by the float whose bits are `offset`.
  kReduceSum,
  kReduceMax,
  kReduceMin,
  // The same across `extra` parts: to[i] reduces the i-th column of each.
  kFoldSum,
  kFoldMax,
  kFoldMin,
  kAddUp,  // Adds each row of a, or of a times b, to the total `array`.
  // to = a matrix of `extra` rows, at `offset` in argument `array`, or its transpose there.
  kPack,
  kPackTransposed,
  kProduct,  // to = a b + c, where b is packed and a is `extra` wide. c may be absent.
  kOuter,    // Adds a's transpose times b, where a is `extra` wide, at `offset` in a total.
  // As those two for each of `offset` parts of a row, with one matrix or at the start of one total.
  kProductOfParts,
  kOuterOfParts,
  // As kProduct, with panels that lie at `offset` in argument `array`, in the order of Format. Only
  // int8 has a b: the scales, for whole panels, and then the balance of each of a's columns.
  kFloat32Panels,
  kBfloat16Panels,
  kInt8Panels,
  // to[i] is the place of the first NaN, or else extreme, in the i-th `extra` columns of a.
  kArgMax,
  kArgMin,
  kLargest,  // The places of the largest, in order, in each of `offset` parts of `extra` columns.
  kRunningSum,  // Within each `extra` columns of a, and from their end if `offset` is set.
  // As kReduceSum to kFoldMin, without b, on integers of the type `offset`.
  kIntegerReduceSum,
  kIntegerReduceMax,
  kIntegerReduceMin,
  kIntegerFoldSum,
  kIntegerFoldMax,
  kIntegerFoldMin,
  // In the next, a holds indices of entries of `extra` columns. Reading takes the nearest entry to
  // an index that is out of range, and writing skips it.
  kTake,    // to = those of b's `offset` entries.
  kLookup,  // to = those of the entries of argument `array`.
  // to = c, with b's `offset` entries written or added at the indices.
  kPut,
  kAddAt,
  kIntegerAddAt,
  kSumByIndex,  // Adds b's entries, which make up the width, at the indices in the total `array`.
  kFirstOnIntegers,
  kOpCount = kFirstOnIntegers + kOnIntegersCount
};

constexpr bool IsElementwise(int op) { return op <= kFused || op >= kFirstOnIntegers; }
constexpr bool IsProduct(int op) { return op == kProduct || op == kProductOfParts; }
constexpr bool IsOuter(int op) { return op == kOuter || op == kOuterOfParts; }
constexpr bool ReadsPanels(int op) { return op >= kFloat32Panels && op <= kInt8Panels; }
// These take all rows at once. The others have routines, which go over a few rows at a time.
constexpr bool IsOnMatrices(int op) { return op >= kPack && op <= kInt8Panels; }

constexpr char kOtherOpNames[] =
    "fused load store permute reduce_sum reduce_max reduce_min fold_sum fold_max fold_min add_up "
    "pack pack_transposed product outer product_of_parts outer_of_parts "
    "float32_panels bfloat16_panels int8_panels arg_max arg_min largest "
    "running_sum int_reduce_sum int_reduce_max int_reduce_min int_fold_sum int_fold_max "
    "int_fold_min take lookup put add_at int_add_at sum_by_index";

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_INTERPRETER_OPERATIONS_H_
