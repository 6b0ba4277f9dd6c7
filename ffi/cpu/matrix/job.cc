// Shares a job's heads among threads, and gives each its memory.

#include "job.h"

#include <algorithm>
#include <vector>

#include "../instruction_sets.h"
#include "../scratch.h"
#include "../sizes.h"
#include "../threads.h"
#include "head.h"

namespace jax_rnn {
namespace {

// Half of a small first cache. The block's steps pass through the other half.
constexpr int64_t kStripFloats = 4096;
// Updates of a state's entries that repay waking a thread: some tens of microseconds.
constexpr double kLeastWork = 1 << 18;

int64_t StripWidth(const MatrixJob& job, const InstructionSet& set) {
  // With one vector, each sum would wait for its own last addition.
  const int64_t fitting = std::max<int64_t>(2, kStripFloats / job.key_size / set.lanes) * set.lanes;
  return std::min({fitting, set.matrix->widest_strip, InWhole(set.lanes, job.value_size)});
}

int Workers(const MatrixJob& job, const Threads& threads, int passes) {
  if (threads.forced_slices) return threads.count;
  const double work =
      1.0 * passes * job.rows * job.steps * job.heads * job.key_size * InWhole(16, job.value_size);
  return static_cast<int>(std::clamp<double>(work / kLeastWork, 1, threads.count));
}

MatrixSpace TakeSpace(Scratch& scratch, const MatrixJob& job, const InstructionSet& set,
                      bool backward) {
  const int64_t keys = InWhole(set.lanes, job.key_size);
  const int64_t values = InWhole(set.lanes, job.value_size);
  MatrixSpace space = {};
  space.strip_width = StripWidth(job, set);
  space.times = scratch.Take<int32_t>(job.steps);
  space.state = scratch.Take(job.key_size, values);
  space.zeros = scratch.Take(job.key_size, space.strip_width);
  for (float** array : {&space.query, &space.key, &space.decay}) {
    *array = scratch.Take(kBlockSteps, keys);
  }
  space.decayed_key = scratch.Take(kBlockSteps + 1, keys);
  space.value = scratch.Take(kBlockSteps, values);
  space.output = scratch.Take(kBlockSteps, values);
  space.beta = scratch.Take(kBlockSteps);
  space.restarts = scratch.Take<bool>(kBlockSteps);
  if (!backward) return space;
  space.checkpoints = scratch.Take(CeilDivide(job.steps, kBlockSteps), job.key_size * values);
  space.history = scratch.Take(kBlockSteps + 1, job.key_size * space.strip_width);
  space.errors = scratch.Take(kBlockSteps, space.strip_width);
  space.products = scratch.Take(3 * keys, set.lanes);
  for (float** array : {&space.d_query, &space.d_key, &space.d_log_decay}) {
    *array = scratch.Take(kBlockSteps, keys);
  }
  space.d_value = scratch.Take(kBlockSteps, values);
  space.d_beta = scratch.Take(kBlockSteps);
  return space;
}

template <class Task>
void RunWithSpaces(const MatrixJob& job, const InstructionSet& set, const Threads& threads,
                   int workers, int64_t tasks, bool backward, Task task) {
  std::vector<MatrixSpace> spaces(std::min<int64_t>(workers, tasks));
  const Scratch memory([&](Scratch& scratch) {
    for (MatrixSpace& space : spaces) space = TakeSpace(scratch, job, set, backward);
  });
  RunTasks(threads, static_cast<int>(spaces.size()), tasks,
           [&](int64_t index, int worker) { task(index, spaces[worker]); });
}

}  // namespace

void MatrixForward(const MatrixJob& job, const MatrixResults<float>& results,
                   const Threads& threads) {
  const InstructionSet& set = CurrentInstructionSet();
  const int workers = Workers(job, threads, 1);
  const int64_t heads = job.rows * job.heads;
  // Threads share a head's columns only if there are too few heads.
  const int64_t columns =
      InWhole(StripWidth(job, set), CeilDivide(job.value_size, CeilDivide(workers, heads)));
  const int64_t pieces = CeilDivide(job.value_size, columns);
  PreferHugePages(results.outputs, heads * job.steps * job.value_size * sizeof(float));
  RunWithSpaces(job, set, threads, workers, heads * pieces, false,
                [&](int64_t index, const MatrixSpace& space) {
                  const int64_t head = index / pieces, begin = index % pieces * columns;
                  set.matrix->forward(job, results, space, head / job.heads, head % job.heads,
                                      begin, std::min(begin + columns, job.value_size));
                });
}

void MatrixBackward(const MatrixJob& job, const MatrixResults<const float>& cotangents,
                    const MatrixGradients& gradients, const Threads& threads) {
  const InstructionSet& set = CurrentInstructionSet();
  const int64_t parts = gradients.parts, each = job.heads / parts;
  const size_t bytes = job.rows * job.steps * sizeof(float);
  PreferHugePages(gradients.query, bytes * parts * job.key_size);
  PreferHugePages(gradients.key, bytes * parts * job.key_size);
  PreferHugePages(gradients.value, bytes * job.heads * job.value_size);
  PreferHugePages(gradients.log_decay, bytes * job.heads * job.decays);
  RunWithSpaces(job, set, threads, Workers(job, threads, 4), job.rows * parts, true,
                [&](int64_t index, const MatrixSpace& space) {
                  const int64_t first = index % parts * each;
                  for (int64_t head = first; head < first + each; ++head) {
                    set.matrix->backward(job, cotangents, gradients, space, index / parts, head);
                  }
                });
}

}  // namespace jax_rnn
