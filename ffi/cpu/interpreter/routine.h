// An instruction that is ready to run in one thread's memory.

#ifndef JAX_RNN_CPU_INTERPRETER_ROUTINE_H_
#define JAX_RNN_CPU_INTERPRETER_ROUTINE_H_

#include <cstdint>

namespace jax_rnn {

// The rows that an instruction covers.
struct Window {
  int64_t rows;
  int64_t first[5];  // The first of them in a slot of each SlotKind.
};

// Whole vectors may be read from any column of a slot, since there is room after its last.
struct Address {
  float* data = nullptr;
  int64_t stride = 0;
  int32_t kind = 0;
  bool repeated = false;
};

struct Routine {
  void (*run)(const Routine&, const Window&);  // Null for those on matrices.
  int64_t width, extra, offset;
  float scale;
  Address to, from[3];
  bool may_overrun;  // Whether whole vectors may be written too.

  float* array;              // From the instruction's offset on.
  int64_t array_stride;      // Between positions.
  const int64_t* positions;  // Of each row of the block.
  int64_t ahead;             // From a row's floats to those of a later step, which are prefetched.
  const int32_t* table;
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_INTERPRETER_ROUTINE_H_
