// One head of one row over all its steps, built once for each instruction set.
//
// The columns of a state never meet, so a head is cut into strips of columns that fit in the first
// cache. Steps are gathered a block at a time, and each strip in turn runs through the block.

#ifndef JAX_RNN_CPU_MATRIX_HEAD_H_
#define JAX_RNN_CPU_MATRIX_HEAD_H_

#include <cstdint>

#include "job.h"

namespace jax_rnn {

// The backward pass keeps a state for each block, and a strip's states at each step of one block.
constexpr int64_t kBlockSteps = 32;

// One thread's memory. K and V are the two sizes in whole vectors, and B is kBlockSteps.
struct MatrixSpace {
  int64_t strip_width;  // In whole vectors. The last strip may be narrower.
  int32_t* times;       // [steps]: the real ones, in the order of running.
  float* state;         // [strips][key_size][the strip's width]
  float* zeros;         // [key_size][strip_width]

  // The current block.
  float *query, *key, *decay;  // [B][K]
  float* decayed_key;          // [B + 1][K]
  float *value, *output;       // [B][V]
  float* beta;                 // [B]
  bool* restarts;              // [B]

  // For the backward pass, in which `state` and `output` hold cotangents.
  float* checkpoints;                    // [blocks], each like `state`.
  float* history;                        // [B + 1][key_size][strip_width]
  float* errors;                         // [B][strip_width]: the value less what the key recalled.
  float* products;                       // [3][K][lanes], each still to be summed over its lanes.
  float *d_query, *d_key, *d_log_decay;  // [B][K]
  float* d_value;                        // [B][V]
  float* d_beta;                         // [B]
};

struct MatrixKernels {
  int64_t widest_strip;

  // Runs the columns from `begin`, which starts a strip, to `end`.
  void (*forward)(const MatrixJob&, const MatrixResults<float>&, const MatrixSpace&, int64_t row,
                  int64_t head, int64_t begin, int64_t end);

  // The heads of one part must be run in order, since they add to its gradients.
  void (*backward)(const MatrixJob&, const MatrixResults<const float>&, const MatrixGradients&,
                   const MatrixSpace&, int64_t row, int64_t head);
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_MATRIX_HEAD_H_
