// The rows and steps of a call, whatever cell runs over them.

#ifndef JAX_RNN_CPU_TIMELINE_H_
#define JAX_RNN_CPU_TIMELINE_H_

#include <cstdint>

namespace jax_rnn {

// Arrays "by step" are [groups][rows][steps][width], with rows and steps swapped if time_major.
struct Timeline {
  int64_t groups = 1, rows = 0, steps = 0;
  int directions = 1;
  bool reverse = false;  // Whether direction 0 runs backward. Direction 1 always does.
  bool time_major = false;
  const bool* mask = nullptr;      // [groups][rows][steps], or null if all steps are real.
  const bool* restarts = nullptr;  // [groups][rows][steps][directions], or null.
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_TIMELINE_H_
