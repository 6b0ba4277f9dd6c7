// The forward time loop. Each block of steps starts with one product for all its inputs.

#include <algorithm>
#include <vector>

#include "../scratch.h"
#include "layer.h"
#include "plan.h"

namespace jax_rnn {
namespace {

// What one slice of the hidden units works on.
struct SliceSpace {
  Span units;
  // In a row of sums, the first gate's units begin at `first_sum`, and the others' follow evenly.
  int64_t columns, sums_stride, first_sum, gate_stride;
  ColumnRun runs[4];  // The panels that hold those columns, if the weights came packed.
  int run_count;
  float *w_ih, *w_hh;  // Packed here, unless they came so, or there are few blocks, or few steps.
  float* spare;        // For products.
  float *bias, *recurrent_bias;  // Only a GRU keeps its recurrent parts apart.
  float* inputs;                 // [block_rows][input]
  float* sums;                   // [block_rows][columns]
  float* recurrent_sums;         // [cohort_rows][columns]
  float* c;                      // [cohort_rows][units.padded]
  float* h[2];                   // [cohort_rows][hidden], shared by the team: even and odd steps.
};

// Panels take no notice of gates or slices. So a slice multiplies all that hold any of its columns,
// and leaves room between its gates for the surplus.
void LayOutSums(const Plan& plan, SliceSpace& s) {
  const int64_t hidden = plan.layer.hidden, lanes = plan.kernels.lanes;
  s.first_sum = 0;
  if (!plan.layer.is_packed) {
    s.gate_stride = s.units.padded;
    s.columns = plan.gates * s.units.padded;
  } else if (plan.slices == 1) {
    s.gate_stride = hidden;
    s.columns = plan.gates * hidden + lanes;
    s.runs[0] = {0, InWhole(lanes, plan.gates * hidden), 0};
    s.run_count = 1;
  } else {
    s.first_sum = s.units.first % kPanel;
    s.gate_stride = InWhole(kPanel, s.units.count) + 2 * kPanel + hidden % kPanel;
    s.columns = s.first_sum + plan.gates * s.gate_stride;
    s.run_count = plan.gates;
    for (int64_t gate = 0; gate < plan.gates; ++gate) {
      const int64_t column = gate * hidden + s.units.first, surplus = column % kPanel;
      s.runs[gate] = {column - surplus, InWhole(lanes, surplus + s.units.count),
                      s.first_sum + gate * s.gate_stride - surplus};
    }
  }
  s.sums_stride = SpreadStride(s.columns);
}

class ForwardStream {
 public:
  ForwardStream(const Plan& plan, const ForwardBuffers& buffers, const Stream& stream,
                const SliceSpace* spaces)
      : plan_(plan),
        layer_(plan.layer),
        buffers_(buffers),
        stream_(stream),
        spaces_(spaces),
        h_stride_(SpreadStride(layer_.hidden)),
        output_width_(layer_.directions * layer_.hidden) {}

  static void LayOut(const Plan& plan, Scratch& scratch, SliceSpace* spaces) {
    const Layer& layer = plan.layer;
    float* const even = scratch.Take(plan.cohort_rows, SpreadStride(layer.hidden));
    float* const odd = scratch.Take(plan.cohort_rows, SpreadStride(layer.hidden));
    for (int slice = 0; slice < plan.slices; ++slice) {
      SliceSpace& s = spaces[slice];
      s.units = plan.Slice(layer.hidden, slice);
      LayOutSums(plan, s);
      s.w_ih = scratch.Take(layer.is_packed || plan.few_blocks ? 0 : layer.input, s.columns);
      s.w_hh = scratch.Take(layer.is_packed || plan.few_steps ? 0 : layer.hidden, s.columns);
      const int64_t depth = InWhole(4, std::max(layer.input, layer.hidden));
      s.spare = plan.few_blocks ? scratch.Take(depth, plan.block_rows + plan.kernels.lanes)
                                : scratch.Take(SpareFloats(layer.format, plan.block_rows, depth));
      s.bias = scratch.Take(s.columns);
      s.recurrent_bias = scratch.Take(s.columns);
      s.inputs = scratch.Take(plan.block_rows, SpreadStride(layer.input));
      s.sums = scratch.Take(plan.block_rows, s.sums_stride);
      s.recurrent_sums =
          scratch.Take(layer.cell == Cell::kGru ? plan.cohort_rows : 0, s.sums_stride);
      s.c = scratch.Take(plan.cohort_rows, s.units.padded);
      s.h[0] = even;
      s.h[1] = odd;
    }
  }

  void Run(Teammate& team) const {
    bool prepared = false;
    plan_.ForEachCohort(stream_, [&](const Cohort& cohort) {
      team.Phase([&](int slice) {
        if (!prepared) PrepareWeights(spaces_[slice]);
        Begin(spaces_[slice], cohort);
      });
      prepared = true;
      int64_t block_end = 0, offset = 0;
      for (int64_t k = 0; k < cohort.steps(); ++k) {
        const bool starts_block = k == block_end;
        if (starts_block) {
          block_end = BlockEnd(cohort, k);
          offset = 0;
        }
        const int rows = cohort.Active(k);
        team.Phase([&](int slice) {
          const SliceSpace& s = spaces_[slice];
          float* const sums = s.sums + offset * s.sums_stride;
          MultiplyStep(s, k, rows, starts_block ? GatherInputs(s, cohort, k, block_end) : 0, sums);
          ApplyGates(s, cohort, k, rows, sums);
        });
        offset += rows;
      }
    });
  }

 private:
  int64_t BlockEnd(const Cohort& cohort, int64_t k) const {
    int64_t rows = 0;
    while (k < cohort.steps() && (rows += cohort.Active(k)) <= plan_.block_rows) ++k;
    return k;
  }

  void PrepareWeights(const SliceSpace& s) const {
    const Parameters<const float>& p = stream_.parameters;
    std::fill_n(s.bias, s.columns, 0.0f);
    std::fill_n(s.recurrent_bias, s.columns, 0.0f);
    float* const recurrent_bias = layer_.cell == Cell::kGru ? s.recurrent_bias : s.bias;
    for (int64_t gate = 0; gate < plan_.gates; ++gate) {
      const int64_t row = gate * layer_.hidden + s.units.first;
      const int64_t column = s.first_sum + gate * s.gate_stride;
      if (layer_.cell == Cell::kLstm && gate == 1) {
        std::fill_n(s.bias + column, s.units.count, layer_.forget_bias);
      }
      if (p.b_ih) {
        plan_.kernels.add_rows(p.b_ih + row, 1, 0, s.units.count, s.bias + column);
        plan_.kernels.add_rows(p.b_hh + row, 1, 0, s.units.count, recurrent_bias + column);
      }
      if (layer_.is_packed) continue;
      auto pack = [&](const float* matrix, int64_t depth, float* packed) {
        plan_.products.pack_transposed(matrix + row * depth, s.units.count, column, depth,
                                       s.columns, packed);
      };
      if (!plan_.few_blocks) pack(p.w_ih, layer_.input, s.w_ih);
      if (!plan_.few_steps) pack(p.w_hh, layer_.hidden, s.w_hh);
    }
  }

  // The inputs of a block, or the state before step k, times their weights.
  Term InputTerm(const SliceSpace& s) const {
    const float* weights =
        Weights(s, stream_.parameters.w_ih, layer_.input, plan_.few_blocks, s.w_ih);
    return {layer_.input, s.inputs, SpreadStride(layer_.input), weights};
  }
  Term RecurrentTerm(const SliceSpace& s, int64_t k) const {
    const float* weights =
        Weights(s, stream_.parameters.w_hh, layer_.hidden, plan_.few_steps, s.w_hh);
    return {layer_.hidden, s.h[k & 1], h_stride_, weights};
  }
  const float* Weights(const SliceSpace& s, const float* given, int64_t depth, bool in_place,
                       const float* own) const {
    return layer_.is_packed ? given : in_place ? given + s.units.first * depth : own;
  }

  // sums = start + the terms. `start` is a bias, or `sums` itself.
  void Multiply(const SliceSpace& s, int64_t rows, const Term* terms, int count, bool unpacked,
                const float* start, float* sums, bool descending) const {
    auto start_stride = [&] { return start == sums ? s.sums_stride : 0; };
    if (unpacked) {
      return plan_.products.multiply_unpacked({rows, plan_.gates, s.units.count, s.units.padded,
                                               layer_.hidden, terms, count, start, start_stride(),
                                               sums, s.sums_stride, descending, s.spare});
    }
    for (int index = 0; index < count; ++index) {
      const Term& term = terms[index];
      const bool recurrent = term.b == stream_.parameters.w_hh;
      const int64_t scales = layer_.packed.scales;
      const int64_t balance = 2 * scales + (recurrent ? layer_.input : 0);
      const Panels panels = {Offset(stream_.scales, recurrent ? scales : 0), s.runs, s.run_count,
                             layer_.is_balanced ? stream_.scales + balance : nullptr};
      plan_.products.multiply({rows, s.columns, term.depth, term.a, term.a_stride, 1, term.b, 0,
                               start, start_stride(), sums, s.sums_stride, s.spare, descending,
                               layer_.is_packed ? &panels : nullptr});
      start = sums;
    }
  }

  float* H(const SliceSpace& s, int64_t k, int r) const {
    return s.h[k & 1] + r * h_stride_ + s.units.first;
  }

  // Readies row r's state for its k-th step, or hands it back if there is none.
  void Settle(const SliceSpace& s, const Cohort& cohort, int r, int64_t k) const {
    float* const c = s.c + r * s.units.padded;
    if (k == cohort.length(r)) {
      const State<float>& final = buffers_.final[stream_.direction];
      const int64_t at = cohort.row(r) * layer_.hidden + s.units.first;
      std::copy_n(H(s, k, r), s.units.count, final.h + at);
      if (final.c) std::copy_n(c, s.units.count, final.c + at);
    } else if (cohort.Restarts(r, k)) {
      const State<const float>& reset = layer_.reset[stream_.direction];
      const int64_t at = cohort.row(r) * layer_.hidden + s.units.first;
      auto restore = [&](const float* from, float* to) {
        from ? std::copy_n(from + at, s.units.count, to) : std::fill_n(to, s.units.count, 0.0f);
      };
      restore(reset.h, H(s, k, r));
      restore(reset.c, c);
    }
  }

  void Begin(const SliceSpace& s, const Cohort& cohort) const {
    const State<const float>& initial = layer_.initial[stream_.direction];
    for (int r = 0; r < cohort.size(); ++r) {
      const int64_t at = cohort.row(r) * layer_.hidden + s.units.first;
      CopyPadded(initial.h + at, s.units, H(s, 0, r));
      if (initial.c) CopyPadded(initial.c + at, s.units, s.c + r * s.units.padded);
      Settle(s, cohort, r, 0);
    }
    cohort.ZeroSkipped(buffers_.outputs, output_width_, OutputColumn(s), s.units.count);
  }

  int64_t OutputColumn(const SliceSpace& s) const {
    return stream_.direction * layer_.hidden + s.units.first;
  }

  // Returns how many row-steps there are.
  int64_t GatherInputs(const SliceSpace& s, const Cohort& cohort, int64_t begin,
                       int64_t end) const {
    const int64_t stride = SpreadStride(layer_.input);
    int64_t rows = 0;
    for (int64_t k = begin; k < end; ++k) {
      for (int r = 0, active = cohort.Active(k); r < active; ++r) {
        const float* x = layer_.inputs + cohort.Position(r, cohort.Time(r, k)) * layer_.input;
        std::copy_n(x, layer_.input, s.inputs + rows++ * stride);
      }
    }
    return rows;
  }

  // The products of step k, whose sums are `sums`. If it opens a block, those of the block's
  // `input_rows` inputs too.
  void MultiplyStep(const SliceSpace& s, int64_t k, int rows, int64_t input_rows,
                    float* sums) const {
    const bool gru = layer_.cell == Cell::kGru, descending = k % 2 == 1;
    // Passed by address, since copying a struct that was just filled in stalls.
    const Term terms[] = {InputTerm(s), RecurrentTerm(s, k)};
    if (!gru && input_rows == rows && plan_.few_blocks == plan_.few_steps) {
      return Multiply(s, rows, terms, 2, plan_.few_steps, s.bias, sums, descending);
    }
    if (input_rows > 0) Multiply(s, input_rows, terms, 1, plan_.few_blocks, s.bias, sums, false);
    Multiply(s, rows, terms + 1, 1, plan_.few_steps, gru ? s.recurrent_bias : sums,
             gru ? s.recurrent_sums : sums, descending);
  }

  void ApplyGates(const SliceSpace& s, const Cohort& cohort, int64_t k, int rows,
                  const float* sums) const {
    ForwardRow row[Cohort::kMostRows];
    const int64_t saved_width = SavedCount(layer_.cell) * layer_.hidden;
    for (int r = 0; r < rows; ++r) {
      const int64_t time = cohort.Time(r, k);
      row[r] = {
          H(s, k, r), H(s, k + 1, r),
          buffers_.outputs + cohort.Position(r, time) * output_width_ + OutputColumn(s),
          Offset(buffers_.saved, cohort.SavedPosition(r, time) * saved_width + s.units.first)};
    }
    const Ahead ahead = {cohort.position_step() * output_width_, cohort.time_step() * saved_width};
    plan_.kernels.forward_step({layer_.cell, rows, s.units.count, s.units.padded, layer_.hidden,
                                row, sums + s.first_sum, s.recurrent_sums + s.first_sum,
                                s.sums_stride, s.gate_stride, s.c,
                                Offset(stream_.parameters.peephole, s.units.first),
                                layer_.cell_clip, buffers_.saved != nullptr, ahead});
    const int first_unsettled = layer_.restarts ? 0 : cohort.Active(k + 1);
    for (int r = first_unsettled; r < rows; ++r) Settle(s, cohort, r, k + 1);
  }

  const Plan& plan_;
  const Layer& layer_;
  const ForwardBuffers& buffers_;
  const Stream& stream_;
  const SliceSpace* spaces_;
  const int64_t h_stride_, output_width_;
};

}  // namespace

void Forward(const Layer& layer, const ForwardBuffers& buffers, const Threads& threads) {
  const Plan plan(layer, Pass::kForward, threads);
  std::vector<SliceSpace> spaces(plan.workspaces() * plan.slices);
  const Scratch memory([&](Scratch& scratch) {
    for (size_t first = 0; first < spaces.size(); first += plan.slices) {
      ForwardStream::LayOut(plan, scratch, &spaces[first]);
    }
  });
  const int64_t unit_bytes = layer.groups * layer.rows * layer.steps * layer.directions * 4;
  PreferHugePages(buffers.outputs, unit_bytes * layer.hidden);
  PreferHugePages(buffers.saved, unit_bytes * layer.hidden * SavedCount(layer.cell));
  plan.ForEachStream(threads, [&](const Stream& stream, Teammate& team) {
    ForwardStream(plan, buffers, stream, &spaces[stream.workspace * plan.slices]).Run(team);
  });
}

}  // namespace jax_rnn
