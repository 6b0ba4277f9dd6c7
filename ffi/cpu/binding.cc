// The XLA handlers: they check every buffer, and call Forward or Backward.
//
// Buffers come in the order below. Bit i of the attribute `arguments` or `results` says whether the
// i-th is there. Shapes are those of cells/layer.h.
//
//   Arguments: inputs, mask, restarts; each direction's w_ih, w_hh, b_ih, b_hh, peephole, c, h,
//     and the c and h that a restart restores.
//     If `packed_units` is not 0, it is the hidden size, and what `jax_rnn.pack` made stands in the
//     places of w_ih (the matrices) and b_ih (the vectors). Only inference takes that.
//     `balanced` says whether int8's vectors end with the balances.
//   Backward's further arguments: outputs, d_outputs, saved; each direction's d_c, d_h.
//     It never reads c, nor the outputs of a single gated step, so those may be left out.
//   Forward's results: outputs, saved; each direction's c, h.
//   Backward's results: each direction's d_inputs, the five parameters' gradients, d_c, d_h,
//   factors, and the gradients of what a restart restores.

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "cells/layer.h"
#include "handlers.h"
#include "instruction_sets.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jax_rnn {
namespace {

namespace ffi = xla::ffi;

using Shape = std::initializer_list<int64_t>;
enum class Need { kRequired, kOptional, kAbsent };

constexpr Need RequiredIf(bool condition) { return condition ? Need::kRequired : Need::kAbsent; }

// Messages are built out of line: a call for one small step spends a good share of its time here.
[[noreturn, gnu::noinline]] void Refuse(const char* name, const char* complaint) {
  throw std::invalid_argument(std::string(name) + " " + complaint);
}

void Check(bool condition, const char* name, const char* complaint) {
  if (!condition) Refuse(name, complaint);
}

template <class Sizes>
std::string Format(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

[[noreturn, gnu::noinline]] void RefuseShape(const char* name, ffi::AnyBuffer::Dimensions sizes,
                                             const std::string& needed) {
  Refuse(name, ("has shape " + Format(sizes) + ", but needs " + needed).c_str());
}

// Hands out the arguments or the results in order.
template <class List>
class Buffers {
 public:
  Buffers(List list, int64_t present) : list_(list), present_(present) {}

  // The sizes of the next buffer, which must be there.
  ffi::AnyBuffer::Dimensions PeekSizes(const char* name, size_t rank) const {
    Check(present_ & 1, name, "is missing");
    const auto sizes = Peek(name).dimensions();
    if (sizes.size() != rank) RefuseShape(name, sizes, "rank " + std::to_string(rank));
    Check(std::count(sizes.begin(), sizes.end(), 0) == 0, name, "is empty");
    return sizes;
  }

  template <class T = float>
  T* Next(const char* name, Shape shape, Need need = Need::kRequired,
          ffi::DataType type = ffi::DataType::F32) {
    const bool present = present_ & 1;
    present_ >>= 1;
    Check(present || need != Need::kRequired, name, "is missing");
    Check(!present || need != Need::kAbsent, name, "does not belong to this call");
    if (!present) return nullptr;
    const ffi::AnyBuffer buffer = Peek(name);
    ++index_;
    Check(buffer.element_type() == type, name, "has the wrong element type");
    const auto sizes = buffer.dimensions();
    if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), std::equal_to<>())) {
      RefuseShape(name, sizes, Format(shape));
    }
    return static_cast<T*>(buffer.untyped_data());
  }

  // An array by step.
  float* NextSteps(const char* name, const Layer& l, int64_t width, Need need = Need::kRequired) {
    const int64_t outer = l.time_major ? l.steps : l.rows, inner = l.time_major ? l.rows : l.steps;
    return Next(name, {l.groups, outer, inner, width}, need);
  }

  float* NextSaved(const Layer& l, bool wanted) {
    const int64_t width = SavedCount(l.cell) * l.hidden;
    return Next("saved", {l.groups, l.rows, l.directions, l.steps, width},
                RequiredIf(wanted && width > 0), ffi::DataType::U32);
  }

  template <class Float>
  State<Float> NextState(const Layer& l, Need c = Need::kRequired) {
    return {Next("c", {l.groups, l.rows, l.hidden}, l.cell == Cell::kLstm ? c : Need::kAbsent),
            Next("h", {l.groups, l.rows, l.hidden})};
  }

  template <class Float>
  State<Float> NextStateIfAny(const Layer& l) {
    if (present_ & 2) return NextState<Float>(l);
    return {Next("c", {}, Need::kAbsent), Next("h", {}, Need::kAbsent)};
  }

  bool NextIsPresent() const { return present_ & 1; }
  void CheckEnd() const { Check(index_ == list_.size(), "the call", "has too many buffers"); }

 private:
  ffi::AnyBuffer Peek(const char* name) const {
    Check(index_ < list_.size(), name, "is missing");
    auto buffer = list_.template get<ffi::AnyBuffer>(index_);
    Check(buffer.has_value(), name, "is not a buffer");
    if constexpr (std::is_same_v<List, ffi::RemainingRets>) {
      return *buffer.value();
    } else {
      return buffer.value();
    }
  }

  List list_;
  uint64_t present_;
  size_t index_ = 0;
};

using Arguments = Buffers<ffi::RemainingArgs>;
using Results = Buffers<ffi::RemainingRets>;

template <class Float, class List>
Parameters<Float> NextParameters(Buffers<List>& buffers, const Layer& l, int64_t sets,
                                 Need matrices, Need peephole) {
  const int64_t rows = GateCount(l.cell) * l.hidden;
  Parameters<Float> p;
  p.w_ih = buffers.Next("w_ih", {sets, rows, l.input}, matrices);
  p.w_hh = buffers.Next("w_hh", {sets, rows, l.hidden}, matrices);
  p.b_ih = buffers.Next("b_ih", {sets, rows}, Need::kOptional);
  p.b_hh = buffers.Next("b_hh", {sets, rows}, RequiredIf(p.b_ih));
  p.peephole = buffers.Next("peephole", {sets, 3, l.hidden}, peephole);
  return p;
}

// Tells from the number of floats which of the vectors are there.
void NextPacked(Arguments& arguments, Layer& l, int direction) {
  constexpr ffi::DataType kTypes[] = {ffi::DataType::F32, ffi::DataType::BF16, ffi::DataType::U8};
  const int64_t values = (l.packed.w_ih + l.packed.w_hh) * ValuesInWord(l.format);
  Parameters<const float>& p = l.parameters[direction];
  p.w_ih = arguments.Next("matrices", {l.weight_sets, values}, Need::kRequired,
                          kTypes[static_cast<int>(l.format)]);
  p.w_hh = p.w_ih + l.packed.w_ih;
  arguments.Next("w_hh", {}, Need::kAbsent);
  if (direction == 0 && arguments.NextIsPresent()) {
    l.packed.vectors = arguments.PeekSizes("vectors", 2)[1];
  }
  const float* vectors = arguments.Next("vectors", {l.weight_sets, l.packed.vectors},
                                        RequiredIf(l.packed.vectors > 0));
  arguments.Next("b_hh", {}, Need::kAbsent);
  arguments.Next("peephole", {}, Need::kAbsent);

  int64_t left = l.packed.vectors - 2 * l.packed.scales - (l.is_balanced ? l.input + l.hidden : 0);
  auto take = [&](int64_t size) {
    left -= size;
    return std::exchange(vectors, vectors + size);
  };
  const int64_t sums = GateCount(l.cell) * l.hidden;
  if (left >= 2 * sums) {
    p.b_ih = take(sums);
    p.b_hh = take(sums);
  }
  if (left >= 3 * l.hidden && l.cell == Cell::kLstm) p.peephole = take(3 * l.hidden);
  Check(left == 0, "vectors", "has a size that fits no cell");
  if (l.packed.scales) l.scales[direction] = vectors;
}

// Completes a layer that holds only its options.
void ReadLayer(Arguments& arguments, Need c, Layer& l) {
  const auto sizes = arguments.PeekSizes("inputs", 4);
  l.groups = sizes[0];
  l.rows = sizes[l.time_major ? 2 : 1];
  l.steps = sizes[l.time_major ? 1 : 2];
  l.input = sizes[3];
  l.inputs = arguments.NextSteps("inputs", l, l.input);
  constexpr auto kBool = ffi::DataType::PRED;
  l.mask = arguments.Next<bool>("mask", {l.groups, l.rows, l.steps}, Need::kOptional, kBool);
  l.restarts = arguments.Next<bool>("restarts", {l.groups, l.rows, l.steps, l.directions},
                                    Need::kOptional, kBool);
  const auto weights = arguments.PeekSizes("w_ih", l.is_packed ? 2 : 3);
  l.weight_sets = weights[0];
  if (l.is_packed) {
    // This also keeps the sizes below from overflowing.
    Check(1.0 * l.hidden * (l.hidden + l.input) <= weights[1], "matrices", "is too small");
    Check(l.format != Format::kInt8 || std::max(l.input, l.hidden) <= kMostInt8Depth, "a matrix",
          "is too deep for int8");
    l.packed = PackedMatrices(l);
  } else {
    l.hidden = std::max<int64_t>(1, weights[1] / GateCount(l.cell));
  }
  Check(l.groups % l.weight_sets == 0, "w_ih", "has a number of sets that does not divide groups");
  const Need peephole = l.cell == Cell::kLstm ? Need::kOptional : Need::kAbsent;
  for (int d = 0; d < l.directions; ++d) {
    if (l.is_packed) {
      NextPacked(arguments, l, d);
    } else {
      l.parameters[d] =
          NextParameters<const float>(arguments, l, l.weight_sets, Need::kRequired, peephole);
    }
    l.initial[d] = arguments.NextState<const float>(l, c);
    l.reset[d] = arguments.NextStateIfAny<const float>(l);
  }
}

template <bool Save>
void RunForward(Layer& l, Arguments& arguments, Results& results, const Threads& threads) {
  Check(!(Save && l.is_packed), "packed_units", "is only for inference");
  ReadLayer(arguments, Need::kRequired, l);
  ForwardBuffers buffers;
  buffers.outputs = results.NextSteps("outputs", l, l.directions * l.hidden);
  buffers.saved = results.NextSaved(l, Save);
  for (int d = 0; d < l.directions; ++d) buffers.final[d] = results.NextState<float>(l);
  arguments.CheckEnd();
  results.CheckEnd();
  Forward(l, buffers, threads);
}

void RunBackward(Layer& l, Arguments& arguments, Results& results, const Threads& threads) {
  Check(!l.is_packed, "packed_units", "is only for inference");
  ReadLayer(arguments, Need::kOptional, l);
  BackwardBuffers buffers;
  const Need outputs = l.steps > 1 || SavedCount(l.cell) == 0 ? Need::kRequired : Need::kOptional;
  buffers.outputs = arguments.NextSteps("outputs", l, l.directions * l.hidden, outputs);
  buffers.d_outputs = arguments.NextSteps("d_outputs", l, l.directions * l.hidden, Need::kOptional);
  buffers.saved = arguments.NextSaved(l, true);
  const bool for_inputs = results.NextIsPresent();
  for (int d = 0; d < l.directions; ++d) {
    buffers.d_final[d] = arguments.NextState<const float>(l);
    buffers.d_inputs[d] = results.NextSteps("d_inputs", l, l.input, RequiredIf(for_inputs));
    const Need peephole = l.parameters[d].peephole ? Need::kOptional : Need::kAbsent;
    buffers.d_parameters[d] =
        NextParameters<float>(results, l, l.groups, Need::kOptional, peephole);
    buffers.d_initial[d] = results.NextState<float>(l);
    buffers.factors[d] = results.NextSteps("factors", l, FactorsWidth(l), Need::kOptional);
    buffers.d_reset[d] = results.NextStateIfAny<float>(l);
  }
  arguments.CheckEnd();
  results.CheckEnd();
  Backward(l, buffers, threads);
}

std::atomic<int> chosen_threads{0}, forced_slices{0}, usable_cores{1};

template <auto Run>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs argument_list,
                  ffi::RemainingRets result_list, int64_t present_arguments,
                  int64_t present_results, int64_t cell, int64_t directions, bool reverse,
                  bool time_major, float forget_bias, float cell_clip, int64_t format,
                  int64_t packed_units, bool balanced) {
  return WithErrors([&] {
    Check(cell >= 0 && cell <= static_cast<int>(Cell::kRelu), "cell", "is not one of 0 to 3");
    Check(directions == 1 || directions == 2, "directions", "is not 1 or 2");
    Check(cell_clip > 0, "cell_clip", "is not positive");
    Check(packed_units >= 0, "packed_units", "is negative");
    Layer layer;
    layer.format = AsFormat(format);
    layer.is_packed = packed_units > 0;
    layer.hidden = packed_units;
    Check(layer.is_packed || layer.format != Format::kInt8, "format", "needs packed weights");
    Check(!balanced || layer.format == Format::kInt8, "balanced", "is only for int8");
    layer.is_balanced = balanced;
    layer.cell = static_cast<Cell>(cell);
    layer.directions = directions;
    layer.reverse = reverse;
    layer.time_major = time_major;
    layer.forget_bias = forget_bias;
    layer.cell_clip = cell_clip;
    Arguments arguments(argument_list, present_arguments);
    Results results(result_list, present_results);
    Run(layer, arguments, results, ThreadsOf(pool));
  });
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<int64_t>("arguments")
      .Attr<int64_t>("results")
      .Attr<int64_t>("cell")
      .Attr<int64_t>("directions")
      .Attr<bool>("reverse")
      .Attr<bool>("time_major")
      .Attr<float>("forget_bias")
      .Attr<float>("cell_clip")
      .Attr<int64_t>("format")
      .Attr<int64_t>("packed_units")
      .Attr<bool>("balanced");
}

}  // namespace

Threads ThreadsOf(ffi::ThreadPool& pool) {
  Threads threads;
  const int chosen = chosen_threads.load();
  // In a container the pool may have a thread for each of the host's cores.
  const int usual = std::max(1, std::min<int>(pool.num_threads(), usable_cores.load()));
  threads.count = chosen > 0 ? chosen : usual;
  threads.forced_slices = forced_slices.load();
  threads.schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
  return threads;
}

}  // namespace jax_rnn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_infer, jax_rnn::Handle<jax_rnn::RunForward<false>>,
                              jax_rnn::Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_forward, jax_rnn::Handle<jax_rnn::RunForward<true>>,
                              jax_rnn::Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_backward, jax_rnn::Handle<jax_rnn::RunBackward>,
                              jax_rnn::Binding());

extern "C" {

// Separated by spaces, the fastest last.
const char* jax_rnn_cpu_instruction_sets() {
  static const std::string names = [] {
    std::string text;
    for (const auto& set : jax_rnn::InstructionSets()) {
      text += (text.empty() ? "" : " ") + std::string(set.name);
    }
    return text;
  }();
  return names.c_str();
}

const char* jax_rnn_cpu_instruction_set() { return jax_rnn::CurrentInstructionSet().name; }

// How the current instruction set multiplies in a format, or null if there is no such format.
const char* jax_rnn_cpu_products(int format) {
  if (format < 0 || format >= jax_rnn::kFormatCount) return nullptr;
  return jax_rnn::CurrentInstructionSet().formats[format]->description;
}

// An empty name or a zero leaves that choice to the kernel. Returns 0 for an unknown name.
int jax_rnn_cpu_configure(const char* instruction_set, int threads, int slices) {
  if (!jax_rnn::SelectInstructionSet(instruction_set)) return 0;
  jax_rnn::chosen_threads.store(threads);
  jax_rnn::forced_slices.store(slices);
  return 1;
}

void jax_rnn_cpu_set_usable_cores(int cores) { jax_rnn::usable_cores.store(cores); }

}  // extern "C"

#pragma GCC visibility pop
