// The arithmetic on one strip of a state, N vectors wide, over one block of steps.

#ifndef JAX_RNN_CPU_MATRIX_STRIPS_H_
#define JAX_RNN_CPU_MATRIX_STRIPS_H_

#include "../vector/vector.h"
#include "head.h"

#define JAX_RNN_EACH_VECTOR(n) JAX_RNN_UNROLL for (int n = 0; n < N; ++n)

namespace jax_rnn {
namespace {

// Either pass holds three values for each vector of a strip, beside a few for the row.
constexpr int kMostVectors = kRegisters / 8;

struct Strip {
  int64_t steps, key_size;
  int64_t key_stride, value_stride;  // Of the block's arrays.
  int64_t column;
};

JAX_RNN_INLINE float SumOfLanes(Vec x) {
  return FoldLanes(x, [](Vec a, Vec b) __attribute__((always_inline)) { return a + b; })[0];
}

// Runs forward, in one pass over the strip a step: as each row is updated, it is added to this
// step's output and to what the next key recalls. The state after a step goes `spacing` floats
// behind the one before it. Without kOutputs it keeps the errors instead.
template <int N, bool kBeta, bool kOutputs>
void Advance(const MatrixSpace space, const Strip strip, float* state, int64_t spacing) {
  constexpr int kWidth = N * kLanes;
  Vec recalled[N] = {};
  if constexpr (kBeta) {
    for (int64_t i = 0; i < strip.key_size; ++i) {
      JAX_RNN_EACH_VECTOR(n) {
        recalled[n] += space.decayed_key[i] * Load(state + i * kWidth + n * kLanes);
      }
    }
  }
  for (int64_t step = 0; step < strip.steps; ++step) {
    const int64_t keys = step * strip.key_stride, values = step * strip.value_stride + strip.column;
    const bool restarts = space.restarts[step];
    const float* before = restarts ? space.zeros : state;
    state += spacing;
    Vec update[N], output[N] = {};
    JAX_RNN_EACH_VECTOR(n) {
      update[n] = Load(space.value + values + n * kLanes);
      if (kBeta && !restarts) update[n] -= recalled[n];
      if constexpr (!kOutputs) Store(space.errors + step * kWidth + n * kLanes, update[n]);
      if constexpr (kBeta) update[n] *= space.beta[step];
      recalled[n] = Vec{};
    }
    for (int64_t i = 0; i < strip.key_size; ++i) {
      const float decay = space.decay[keys + i], key = space.key[keys + i];
      const float query = kOutputs ? space.query[keys + i] : 0;
      const float next_key = kBeta ? space.decayed_key[keys + strip.key_stride + i] : 0;
      JAX_RNN_EACH_VECTOR(n) {
        const Vec entry = decay * Load(before + i * kWidth + n * kLanes) + key * update[n];
        Store(state + i * kWidth + n * kLanes, entry);
        if constexpr (kOutputs) output[n] += query * entry;
        if constexpr (kBeta) recalled[n] += next_key * entry;
      }
    }
    if constexpr (kOutputs) {
      JAX_RNN_EACH_VECTOR(n) Store(space.output + values + n * kLanes, output[n]);
    }
  }
}

// Adds the sum of each of `count` vectors' lanes to one float of `sums`.
void AddLaneSums(const float* vectors, int64_t count, float* sums) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Vec square[kLanes];
    JAX_RNN_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = Load(vectors + (first + i) * kLanes);
    Store(sums + first, Load(sums + first) + SumEach<kLanes>(square));
  }
}

// Runs backward over the history and the errors that `Advance` has left.
template <int N, bool kBeta>
void Retreat(const MatrixSpace space, const Strip strip, float* d_state) {
  constexpr int kWidth = N * kLanes;
  const int64_t size = strip.key_size * kWidth;
  float* const for_query = space.products;
  float* const for_key = for_query + strip.key_stride * kLanes;
  float* const for_decay = for_key + strip.key_stride * kLanes;
  for (int64_t step = strip.steps - 1; step >= 0; --step) {
    const int64_t keys = step * strip.key_stride, values = step * strip.value_stride + strip.column;
    const float* before = space.restarts[step] ? space.zeros : space.history + step * size;
    Vec d_output[N], update[N], d_value[N] = {};
    JAX_RNN_EACH_VECTOR(n) {
      d_output[n] = Load(space.output + values + n * kLanes);
      update[n] = Load(space.errors + step * kWidth + n * kLanes);
    }
    if constexpr (kBeta) {  // Every row's gradient needs the value's, so that comes first.
      for (int64_t i = 0; i < strip.key_size; ++i) {
        const float query = space.query[keys + i], key = space.key[keys + i];
        JAX_RNN_EACH_VECTOR(n) {
          d_value[n] += key * (Load(d_state + i * kWidth + n * kLanes) + query * d_output[n]);
        }
      }
      Vec d_beta = {};
      JAX_RNN_EACH_VECTOR(n) {
        d_beta += d_value[n] * update[n];
        d_value[n] *= space.beta[step];
        update[n] *= space.beta[step];
      }
      space.d_beta[step] += SumOfLanes(d_beta);
    }
    for (int64_t i = 0; i < strip.key_size; ++i) {
      const float query = space.query[keys + i], key = space.key[keys + i];
      const float decay = space.decay[keys + i];
      Vec d_query = {}, d_key = {}, d_log_decay = {};
      JAX_RNN_EACH_VECTOR(n) {
        const int64_t at = i * kWidth + n * kLanes;
        const Vec decayed = decay * Load(before + at);
        Vec d_entry = Load(d_state + at) + query * d_output[n];
        d_query += (decayed + key * update[n]) * d_output[n];
        d_key += d_entry * update[n];
        if constexpr (kBeta) {
          d_key -= decayed * d_value[n];
          d_entry -= key * d_value[n];
        } else {
          d_value[n] += key * d_entry;
        }
        d_log_decay += d_entry * decayed;
        Store(d_state + at, decay * d_entry);
      }
      Store(for_query + i * kLanes, d_query);
      Store(for_key + i * kLanes, d_key);
      Store(for_decay + i * kLanes, d_log_decay);
    }
    JAX_RNN_EACH_VECTOR(n) Store(space.d_value + values + n * kLanes, d_value[n]);
    AddLaneSums(for_query, strip.key_stride, space.d_query + keys);
    AddLaneSums(for_key, strip.key_stride, space.d_key + keys);
    AddLaneSums(for_decay, strip.key_stride, space.d_log_decay + keys);
    if (space.restarts[step]) __builtin_memset(d_state, 0, size * sizeof(float));
  }
}

struct StripRoutines {
  void (*advance)(MatrixSpace, Strip, float*, int64_t);
  void (*advance_state)(MatrixSpace, Strip, float*, int64_t);
  void (*retreat)(MatrixSpace, Strip, float*);
};

template <int N = kMostVectors>
StripRoutines RoutinesFor(int64_t width, bool has_beta) {
  if constexpr (N > 1) {
    if (width < N * kLanes) return RoutinesFor<N - 1>(width, has_beta);
  }
  if (has_beta) return {Advance<N, true, true>, Advance<N, true, false>, Retreat<N, true>};
  return {Advance<N, false, true>, Advance<N, false, false>, Retreat<N, false>};
}

}  // namespace
}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_MATRIX_STRIPS_H_
