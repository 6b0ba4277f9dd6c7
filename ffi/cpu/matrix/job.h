// A recurrence with a matrix for each head, as `matrix_scan` defines it.

#ifndef JAX_RNN_CPU_MATRIX_JOB_H_
#define JAX_RNN_CPU_MATRIX_JOB_H_

#include <cstdint>

namespace jax_rnn {

struct Threads;

// The operands, or their gradients. All but `state` have [rows][steps] first, or [steps][rows].
template <class Float>
struct MatrixArrays {
  Float* query;      // [key_heads][key_size]
  Float* key;        // [key_heads][key_size]
  Float* value;      // [heads][value_size]
  Float* log_decay;  // [heads][decays]
  Float* beta;       // [heads], if the job `has_beta`.
  Float* state;      // [rows][heads][key_size][value_size]
};

struct MatrixJob {
  int64_t rows, steps, heads, key_heads, key_size, value_size;
  int64_t decays;  // For a head and a step: 0, 1 or key_size.
  bool has_beta, time_major, reverse;
  const bool* mask;      // [rows][steps], or null.
  const bool* restarts;  // The same: whether a real step starts from zeros.
  MatrixArrays<const float> operands;
};

// The results, or their cotangents.
template <class Float>
struct MatrixResults {
  Float* state;
  Float* outputs;  // Like `value`.
};

struct MatrixGradients : MatrixArrays<float> {
  // The gradients of `query` and `key` have this many heads, for the caller to add up. It is a
  // multiple of key_heads, and divides heads. Each is one thread's work.
  int64_t parts;
};

// These throw std::bad_alloc.
void MatrixForward(const MatrixJob& job, const MatrixResults<float>& results,
                   const Threads& threads);
void MatrixBackward(const MatrixJob& job, const MatrixResults<const float>& cotangents,
                    const MatrixGradients& gradients, const Threads& threads);

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_MATRIX_JOB_H_
