// The backward time loop. Only the recurrent product is done step by step. The gradients of the
// weights and the inputs are large products, done for a block of steps while it is in cache.

#include <algorithm>
#include <vector>

#include "../scratch.h"
#include "layer.h"
#include "part_gradients.h"
#include "plan.h"

namespace jax_rnn {
namespace {

// Some columns of a weight matrix, as the right-hand side of a product.
struct WeightColumns {
  Span span;
  // The rows before this are read where they lie. That reads whole vectors, so it must stop short
  // of the matrix's end.
  int64_t first_packed;
  float* packed;
};

// What one slice works on: its hidden units, and its share of the input's features.
struct SliceSpace {
  WeightColumns w_hh, w_ih;
  float *d_h, *d_c;  // [cohort_rows][units.padded]
  float* operands;   // A block's inputs or previous outputs, packed.
  float* spare;      // For products.
  float* d_inputs;   // [block_rows][features.padded]
  // [block_rows][gates * hidden], shared by the team. They differ only for a GRU.
  float *d_sums, *d_recurrent_sums;

  const Span& units() const { return w_hh.span; }
  const Span& features() const { return w_ih.span; }
};

// The steps from `end - 1` down to `begin`, whose `rows` row-steps are stored in that order.
struct Block {
  int64_t begin, end, rows;
};

class BackwardStream {
 public:
  BackwardStream(const Plan& plan, const BackwardBuffers& buffers, const Stream& stream,
                 const SliceSpace* spaces, const Parameters<float>& d_parameters,
                 const float* zeros)
      : plan_(plan),
        layer_(plan.layer),
        buffers_(buffers),
        stream_(stream),
        spaces_(spaces),
        d_parameters_(d_parameters),
        d_inputs_(buffers.d_inputs[stream.direction]),
        factors_(buffers.factors[stream.direction]),
        d_reset_(buffers.d_reset[stream.direction]),
        zeros_(zeros),
        sums_(plan.gates * layer_.hidden),
        sums_stride_(SpreadStride(sums_)) {}

  static void LayOut(const Plan& plan, const BackwardBuffers& buffers, Scratch& scratch,
                     SliceSpace* spaces) {
    const Layer& layer = plan.layer;
    const int64_t sums = plan.gates * layer.hidden;
    auto columns = [&](int64_t width, int slice) {
      const Span span = plan.Slice(width, slice);
      const int64_t last_rows = CeilDivide(span.padded - span.count, std::max<int64_t>(1, width));
      const int64_t packed_rows = plan.few_steps ? std::min(sums, last_rows) : sums;
      return WeightColumns{span, sums - packed_rows, scratch.Take(packed_rows, span.padded)};
    };
    float* const d_sums = scratch.Take(plan.block_rows, SpreadStride(sums));
    float* const d_recurrent_sums =
        layer.cell == Cell::kGru ? scratch.Take(plan.block_rows, SpreadStride(sums)) : d_sums;
    for (int slice = 0; slice < plan.slices; ++slice) {
      SliceSpace& s = spaces[slice];
      s.w_hh = columns(layer.hidden, slice);
      s.w_ih = columns(buffers.d_inputs[0] ? layer.input : 0, slice);
      s.d_h = scratch.Take(plan.cohort_rows, s.units().padded);
      s.d_c = scratch.Take(plan.cohort_rows, s.units().padded);
      s.operands = scratch.Take(plan.block_rows, SpreadStride(std::max(layer.input, layer.hidden)));
      s.d_inputs = scratch.Take(plan.block_rows, s.features().padded);
      s.spare = scratch.Take(std::max(SpareFloats(layer.format, plan.block_rows, sums),
                                      SpareFloats(layer.format, sums, plan.block_rows)));
      s.d_sums = d_sums;
      s.d_recurrent_sums = d_recurrent_sums;
    }
  }

  void Run(Teammate& team) const {
    team.Phase([&](int slice) { Prepare(spaces_[slice]); });
    bool written = false;  // Whether the matrices' gradients hold anything yet.
    plan_.ForEachCohort(stream_, [&](const Cohort& cohort) {
      team.Phase([&](int slice) { Begin(spaces_[slice], cohort); });
      for (int64_t end = cohort.steps(); end > 0;) {
        const Block block = BlockBefore(cohort, end);
        int64_t offset = 0, later_offset = 0;
        for (int64_t k = end - 1; k >= block.begin; --k) {
          // A step's product needs every slice's sums, so it opens the next phase.
          team.Phase([&](int slice) {
            if (k + 1 < end) PassBack(spaces_[slice], cohort, k + 1, later_offset);
            Step(spaces_[slice], cohort, k, offset);
          });
          later_offset = offset;
          offset += cohort.Active(k);
        }
        team.Phase([&](int slice) {
          const SliceSpace& s = spaces_[slice];
          PassBack(s, cohort, block.begin, later_offset);
          AddParameterGradients(s, cohort, block, written);
          if (factors_) HandOutFactors(s, cohort, block);
          if (s.features().count > 0) WriteInputGradients(s, cohort, block);
        });
        written = true;
        end = block.begin;
      }
      team.Phase([&](int slice) { Finish(spaces_[slice], cohort); });
    });
    if (written) return;
    team.Phase([&](int slice) {
      ZeroOwnRows(spaces_[slice], d_parameters_.w_ih, plan_.gates, layer_.input);
      ZeroOwnRows(spaces_[slice], d_parameters_.w_hh, plan_.gates, layer_.hidden);
    });
  }

 private:
  Block BlockBefore(const Cohort& cohort, int64_t end) const {
    Block block = {end, end, 0};
    while (block.begin > 0 && block.rows + cohort.Active(block.begin - 1) <= plan_.block_rows) {
      block.rows += cohort.Active(--block.begin);
    }
    return block;
  }

  // Calls `visit(index, r, k)` for each row-step.
  template <class Visit>
  static void ForEachRowStep(const Cohort& cohort, const Block& block, Visit visit) {
    int64_t index = 0;
    for (int64_t k = block.end - 1; k >= block.begin; --k) {
      for (int r = 0, active = cohort.Active(k); r < active; ++r) visit(index++, r, k);
    }
  }

  void ZeroOwnRows(const SliceSpace& s, float* array, int64_t gates, int64_t width) const {
    for (int64_t gate = 0; array && gate < gates; ++gate) {
      const int64_t row = gate * layer_.hidden + s.units().first;
      std::fill_n(array + row * width, s.units().count * width, 0.0f);
    }
  }

  void Pack(const WeightColumns& columns, const float* matrix, int64_t width) const {
    if (columns.span.count == 0) return;
    const int64_t first = columns.first_packed;
    for (int64_t row = first; row < sums_; ++row) {
      plan_.products.pack_row(matrix + row * width + columns.span.first, row - first, sums_ - first,
                              columns.span.count, columns.packed);
    }
  }

  void Prepare(const SliceSpace& s) const {
    Pack(s.w_hh, stream_.parameters.w_hh, layer_.hidden);
    Pack(s.w_ih, stream_.parameters.w_ih, layer_.input);
    ZeroOwnRows(s, d_parameters_.b_ih, plan_.gates, 1);
    ZeroOwnRows(s, d_parameters_.b_hh, plan_.gates, 1);
    ZeroOwnRows(s, d_parameters_.peephole, 3, 1);
  }

  void Begin(const SliceSpace& s, const Cohort& cohort) const {
    const State<const float>& d_final = buffers_.d_final[stream_.direction];
    const Span& units = s.units();
    for (int r = 0; r < cohort.size(); ++r) {
      const int64_t at = cohort.row(r) * layer_.hidden + units.first;
      CopyPadded(d_final.h + at, units, s.d_h + r * units.padded);
      if (d_final.c) CopyPadded(d_final.c + at, units, s.d_c + r * units.padded);
      if (d_reset_.h) std::fill_n(d_reset_.h + at, units.count, 0.0f);
      if (d_reset_.c) std::fill_n(d_reset_.c + at, units.count, 0.0f);
    }
    if (factors_ && &s == spaces_) {
      cohort.ZeroSkipped(factors_, FactorsWidth(layer_), 0, FactorsWidth(layer_));
    }
    if (s.features().count == 0) return;
    cohort.ZeroSkipped(d_inputs_, layer_.input, s.features().first, s.features().count);
  }

  void Finish(const SliceSpace& s, const Cohort& cohort) const {
    const State<float>& d_initial = buffers_.d_initial[stream_.direction];
    const Span& units = s.units();
    for (int r = 0; r < cohort.size(); ++r) {
      const int64_t at = cohort.row(r) * layer_.hidden + units.first;
      std::copy_n(s.d_h + r * units.padded, units.count, d_initial.h + at);
      if (d_initial.c) std::copy_n(s.d_c + r * units.padded, units.count, d_initial.c + at);
    }
  }

  int64_t OutputOffset(const Cohort& cohort, int r, int64_t time) const {
    return (cohort.Position(r, time) * layer_.directions + stream_.direction) * layer_.hidden;
  }

  const float* PreviousH(const Cohort& cohort, int r, int64_t k) const {
    if (cohort.Restarts(r, k)) {
      const float* const reset = layer_.reset[stream_.direction].h;
      return reset ? reset + cohort.row(r) * layer_.hidden : zeros_;
    }
    if (k == 0) return layer_.initial[stream_.direction].h + cohort.row(r) * layer_.hidden;
    return buffers_.outputs + OutputOffset(cohort, r, cohort.Time(r, k - 1));
  }

  // `offset` is the step's first row in the block.
  void Step(const SliceSpace& s, const Cohort& cohort, int64_t k, int64_t offset) const {
    const Span& units = s.units();
    const int rows = cohort.Active(k);
    const int64_t saved_width = SavedCount(layer_.cell) * layer_.hidden;
    BackwardRow row[Cohort::kMostRows];
    for (int r = 0; r < rows; ++r) {
      const int64_t time = cohort.Time(r, k), output = OutputOffset(cohort, r, time);
      const float* d_output = buffers_.d_outputs ? buffers_.d_outputs + output : zeros_;
      const float* saved = saved_width
                               ? buffers_.saved + cohort.SavedPosition(r, time) * saved_width
                               : buffers_.outputs + output;
      row[r] = {d_output + units.first, saved + units.first, PreviousH(cohort, r, k) + units.first};
    }
    const int64_t first_sum = offset * sums_stride_ + units.first;
    const Ahead ahead = {-cohort.position_step() * layer_.directions * layer_.hidden,
                         -cohort.time_step() * saved_width};
    plan_.kernels.backward_step({layer_.cell, rows, units.count, units.padded, layer_.hidden, row,
                                 s.d_h, s.d_c, s.d_sums + first_sum, s.d_recurrent_sums + first_sum,
                                 sums_stride_, Offset(stream_.parameters.peephole, units.first),
                                 Offset(d_parameters_.peephole, units.first), layer_.cell_clip,
                                 ahead});
  }

  // result = start + d_sums times some columns of `matrix`, in rows of whole vectors.
  void MultiplySums(const SliceSpace& s, const float* d_sums, int64_t rows,
                    const WeightColumns& columns, const float* matrix, int64_t width,
                    const float* start, float* result, bool descending = false) const {
    const int64_t padded = columns.span.padded, first = columns.first_packed;
    auto multiply = [&](int64_t from, int64_t to, const float* b, int64_t b_stride) {
      if (from == to) return;
      plan_.products.multiply({rows, padded, to - from, d_sums + from, sums_stride_, 1, b, b_stride,
                               start, padded, result, padded, s.spare, descending});
      start = result;
    };
    multiply(0, first, matrix + columns.span.first, width);
    multiply(first, sums_, columns.packed, 0);
  }

  // Takes the cotangents of step k's sums to the state before it.
  void PassBack(const SliceSpace& s, const Cohort& cohort, int64_t k, int64_t offset) const {
    const int rows = cohort.Active(k);
    MultiplySums(s, s.d_recurrent_sums + offset * sums_stride_, rows, s.w_hh,
                 stream_.parameters.w_hh, layer_.hidden,
                 layer_.cell == Cell::kGru ? s.d_h : nullptr, s.d_h, k % 2 == 1);
    for (int r = 0; layer_.restarts && r < rows; ++r) {
      if (!cohort.Restarts(r, k)) continue;
      const Span& units = s.units();
      auto divert = [&](float* from, float* to) {
        const int64_t at = cohort.row(r) * layer_.hidden + units.first;
        if (to) plan_.kernels.add_rows(from, 1, 0, units.count, to + at);
        std::fill_n(from, units.padded, 0.0f);
      };
      divert(s.d_h + r * units.padded, d_reset_.h);
      divert(s.d_c + r * units.padded, d_reset_.c);
    }
  }

  // The slice's rows of one matrix's gradient and of its bias's. `factor(r, k)` is what the matrix
  // multiplied.
  template <class Factor>
  void AddGradient(const SliceSpace& s, const Cohort& cohort, const Block& block, bool written,
                   const float* d_sums, int64_t width, float* d_matrix, float* d_bias,
                   Factor factor) const {
    if (d_matrix) {
      ForEachRowStep(cohort, block, [&](int64_t index, int r, int64_t k) {
        plan_.products.pack_row(factor(r, k), index, block.rows, width, s.operands);
      });
    }
    // With all the units, the gates' rows follow one another.
    const int64_t runs = plan_.slices == 1 ? 1 : plan_.gates;
    const int64_t rows = plan_.slices == 1 ? sums_ : s.units().count;
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t row = run * layer_.hidden + s.units().first;
      if (float* const result = Offset(d_matrix, row * width)) {
        plan_.products.multiply({rows, width, block.rows, d_sums + row, 1, sums_stride_, s.operands,
                                 0, written ? result : nullptr, width, result, width, s.spare});
      }
      if (d_bias) {
        plan_.kernels.add_rows(d_sums + row, block.rows, sums_stride_, rows, d_bias + row);
      }
    }
  }

  void AddParameterGradients(const SliceSpace& s, const Cohort& cohort, const Block& block,
                             bool written) const {
    AddGradient(s, cohort, block, written, s.d_recurrent_sums, layer_.hidden, d_parameters_.w_hh,
                d_parameters_.b_hh, [&](int r, int64_t k) { return PreviousH(cohort, r, k); });
    AddGradient(s, cohort, block, written, s.d_sums, layer_.input, d_parameters_.w_ih,
                d_parameters_.b_ih, [&](int r, int64_t k) {
                  return layer_.inputs + cohort.Position(r, cohort.Time(r, k)) * layer_.input;
                });
  }

  void HandOutFactors(const SliceSpace& s, const Cohort& cohort, const Block& block) const {
    const Span& units = s.units();
    ForEachRowStep(cohort, block, [&](int64_t index, int r, int64_t k) {
      const int64_t position = cohort.Position(r, cohort.Time(r, k));
      float* const for_w_ih = factors_ + position * FactorsWidth(layer_);
      float* const for_w_hh = for_w_ih + sums_ + layer_.input;
      for (int64_t first = units.first; first < sums_; first += layer_.hidden) {
        const int64_t from = index * sums_stride_ + first;
        std::copy_n(s.d_sums + from, units.count, for_w_ih + first);
        std::copy_n(s.d_recurrent_sums + from, units.count, for_w_hh + first);
      }
      std::copy_n(PreviousH(cohort, r, k) + units.first, units.count,
                  for_w_hh + sums_ + units.first);
      if (&s != spaces_) return;
      std::copy_n(layer_.inputs + position * layer_.input, layer_.input, for_w_ih + sums_);
    });
  }

  void WriteInputGradients(const SliceSpace& s, const Cohort& cohort, const Block& block) const {
    const Span& features = s.features();
    MultiplySums(s, s.d_sums, block.rows, s.w_ih, stream_.parameters.w_ih, layer_.input, nullptr,
                 s.d_inputs);
    ForEachRowStep(cohort, block, [&](int64_t index, int r, int64_t k) {
      float* const to = d_inputs_ + cohort.Position(r, cohort.Time(r, k)) * layer_.input;
      std::copy_n(s.d_inputs + index * features.padded, features.count, to + features.first);
    });
  }

  const Plan& plan_;
  const Layer& layer_;
  const BackwardBuffers& buffers_;
  const Stream& stream_;
  const SliceSpace* spaces_;
  const Parameters<float> d_parameters_;
  float* const d_inputs_;
  float* const factors_;
  const State<float> d_reset_;
  const float* const zeros_;
  const int64_t sums_, sums_stride_;
};

}  // namespace

void Backward(const Layer& layer, const BackwardBuffers& buffers, const Threads& threads) {
  const Plan plan(layer, Pass::kBackward, threads);
  const std::vector<float> zeros(layer.hidden);
  std::vector<SliceSpace> spaces(plan.workspaces() * plan.slices);
  PartGradients gradients(plan, buffers);
  const Scratch memory([&](Scratch& scratch) {
    for (size_t first = 0; first < spaces.size(); first += plan.slices) {
      BackwardStream::LayOut(plan, buffers, scratch, &spaces[first]);
    }
    gradients.LayOut(scratch);
  });
  for (int direction = 0; direction < layer.directions; ++direction) {
    const Parameters<float>& results = buffers.d_parameters[direction];
    const int64_t column_bytes = layer.groups * plan.gates * layer.hidden * 4;
    PreferHugePages(results.w_ih, column_bytes * layer.input);
    PreferHugePages(results.w_hh, column_bytes * layer.hidden);
    PreferHugePages(buffers.d_inputs[direction],
                    layer.groups * layer.rows * layer.steps * layer.input * 4);
  }
  plan.ForEachStream(threads, [&](const Stream& stream, Teammate& team) {
    BackwardStream(plan, buffers, stream, &spaces[stream.workspace * plan.slices],
                   gradients.Of(stream.group, stream.direction, stream.part), zeros.data())
        .Run(team);
  });
  gradients.AddUp(threads);
}

}  // namespace jax_rnn
