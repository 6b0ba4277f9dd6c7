// Where streams put their parameters' gradients. A group's first part writes the result itself.
// The other parts are added to it at the end, in a fixed order.

#ifndef JAX_RNN_CPU_CELLS_PART_GRADIENTS_H_
#define JAX_RNN_CPU_CELLS_PART_GRADIENTS_H_

#include <algorithm>

#include "../scratch.h"
#include "layer.h"
#include "plan.h"

namespace jax_rnn {

class PartGradients {
 public:
  PartGradients(const Plan& plan, const BackwardBuffers& buffers)
      : plan_(plan), results_(buffers.d_parameters) {}

  void LayOut(Scratch& scratch) {
    for (int direction = 0; direction < plan_.layer.directions; ++direction) {
      ForEachArray([&](Array array, int64_t size) {
        if (!(results_[direction].*array)) return;
        extra_[direction].*array = scratch.Take(plan_.layer.groups * (plan_.parts - 1), size);
      });
    }
  }

  Parameters<float> Of(int64_t group, int direction, int64_t part) const {
    if (part == 0) return SetOf(results_[direction], plan_.layer, group);
    return SetOf(extra_[direction], plan_.layer, group * (plan_.parts - 1) + part - 1);
  }

  void AddUp(const Threads& threads) const {
    const Layer& layer = plan_.layer;
    if (plan_.parts == 1) return;
    // Enough floats to be worth waking a thread for.
    constexpr int64_t kShare = 1 << 17;
    const int64_t floats = plan_.gates * layer.hidden * (layer.input + layer.hidden);
    const int64_t shares =
        std::min<int64_t>(plan_.workers, CeilDivide(floats * plan_.parts, kShare));
    RunTasks(threads, shares, shares, [&](int64_t share, int) {
      for (int64_t index = 0; index < layer.groups * layer.directions; ++index) {
        const int64_t group = index / layer.directions, direction = index % layer.directions;
        const Parameters<float> result = Of(group, direction, 0), rest = Of(group, direction, 1);
        ForEachArray([&](Array array, int64_t size) {
          if (!(result.*array)) return;
          const int64_t first = size * share / shares, count = size * (share + 1) / shares - first;
          plan_.kernels.add_rows(rest.*array + first, plan_.parts - 1, size, count,
                                 result.*array + first);
        });
      }
    });
  }

 private:
  using Array = float* Parameters<float>::*;

  template <class Visit>
  void ForEachArray(Visit visit) const {
    const int64_t hidden = plan_.layer.hidden, rows = plan_.gates * hidden;
    visit(&Parameters<float>::w_ih, rows * plan_.layer.input);
    visit(&Parameters<float>::w_hh, rows * hidden);
    visit(&Parameters<float>::b_ih, rows);
    visit(&Parameters<float>::b_hh, rows);
    visit(&Parameters<float>::peephole, 3 * hidden);
  }

  const Plan& plan_;
  const Parameters<float>* results_;
  Parameters<float> extra_[2];
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_CELLS_PART_GRADIENTS_H_
