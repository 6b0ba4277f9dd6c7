// How a layer's work is split between threads.
//
// A *stream* is one part of one group's rows in one direction. Streams share nothing, so they are
// the cheap way to use threads. When there are too few rows, or the weights overflow one core's
// cache, a team shares a stream: each thread takes a *slice* of the hidden units, and all meet
// after each step.

#ifndef JAX_RNN_CPU_CELLS_PLAN_H_
#define JAX_RNN_CPU_CELLS_PLAN_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "../instruction_sets.h"
#include "../sequences.h"
#include "../threads.h"
#include "layer.h"

namespace jax_rnn {

// A run of columns that starts on a whole vector. It may be empty.
struct Span {
  int64_t first, count;
  int64_t padded;  // `count` in whole vectors.
};

inline void CopyPadded(const float* from, const Span& span, float* to) {
  std::fill(std::copy_n(from, span.count, to), to + span.padded, 0.0f);
}

// A place in an array that may be absent.
template <class T>
T* Offset(T* array, int64_t offset) {
  return array ? array + offset : nullptr;
}

struct Stream {
  int64_t group, part;
  int direction;
  int64_t workspace;                   // Below Plan::workspaces(), and nobody else's meanwhile.
  Parameters<const float> parameters;  // The group's set.
  const float* scales;                 // Its scales, if it has any.
};

enum class Pass { kForward, kBackward };

class Plan {
 public:
  Plan(const Layer& layer, Pass pass, const Threads& threads);

  const Layer& layer;
  const InstructionSet& kernels;
  const Products& products;
  const Sequences sequences;
  const int64_t gates;
  int workers = 1, parts = 1, slices = 1;
  int64_t cohort_rows;  // The most rows in a cohort.
  // The most row-steps in a block: the steps whose input products, or weight gradients, are done as
  // one. At least cohort_rows.
  int64_t block_rows;
  // Whether each weight is used so few times that reading it where it lies beats packing it.
  bool few_steps;
  bool few_blocks;  // The same for w_ih in the forward pass, which uses it once a block.

  int64_t streams() const { return layer.groups * layer.directions * parts; }
  int64_t workspaces() const { return slices > 1 ? streams() : workers; }
  Span Slice(int64_t columns, int slice) const;

  // Calls `run(stream, teammate)` from each thread of each stream's team.
  template <class Run>
  void ForEachStream(const Threads& threads, Run run) const {
    std::vector<SliceProgress> progress(slices > 1 ? streams() * slices : 0);
    RunTasks(threads, workers, streams() * slices, [&](int64_t task, int worker) {
      const int64_t index = task % streams();
      Teammate teammate(slices > 1 ? &progress[index * slices] : nullptr, slices, task / streams());
      run(StreamAt(index, slices > 1 ? index : worker), teammate);
    });
  }

  template <class Run>
  void ForEachCohort(const Stream& stream, Run run) const {
    const Part part = {stream.group, stream.part, parts, cohort_rows, stream.direction};
    jax_rnn::ForEachCohort(layer, sequences, part, run);
  }

 private:
  double WeightBytes() const;
  bool AreFew(Pass pass, double steps, double row_steps, double weight_bytes) const;
  void ChooseSplit(Pass pass, const Threads& threads);
  double Nanoseconds(Pass pass, int threads, int parts, int slices) const;
  Stream StreamAt(int64_t index, int64_t workspace) const;
};

// One set out of arrays that hold several.
template <class Float>
Parameters<Float> SetOf(const Parameters<Float>& all, const Layer& layer, int64_t set) {
  const int64_t rows = GateCount(layer.cell) * layer.hidden;
  auto at = [&](Float* array, int64_t size) { return Offset(array, set * size); };
  return {at(all.w_ih, rows * layer.input), at(all.w_hh, rows * layer.hidden), at(all.b_ih, rows),
          at(all.b_hh, rows), at(all.peephole, 3 * layer.hidden)};
}

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_CELLS_PLAN_H_
