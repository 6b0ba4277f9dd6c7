// Runs the CPU kernel without XLA, so that it can be sanitized whole or run under an emulator.
//
// It reads one layer from standard input, as test_native_builds.py writes it, and then writes the
// results of both passes (for packed weights, of the forward one) once for each instruction set and
// split. Every array is a heap block of exactly its size, so that a sanitizer sees any overrun.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "cells/layer.h"
#include "instruction_sets.h"
#include "threads.h"

namespace {

using namespace jax_rnn;

// An array is its length and then its values. An empty one stands for null.
template <class T>
T* Read() {
  static std::deque<std::vector<T>> arrays;
  int64_t length;
  if (std::fread(&length, sizeof length, 1, stdin) != 1) std::abort();
  if (length == 0) return nullptr;
  T* values = arrays.emplace_back(length).data();
  if (std::fread(values, sizeof(T), length, stdin) != static_cast<size_t>(length)) std::abort();
  return values;
}

const bool* ReadFlags() { return reinterpret_cast<const bool*>(Read<char>()); }

// Results start as NaN, which shows any that the kernel leaves unwritten.
class Results {
 public:
  float* Add(int64_t size, bool wanted = true) {
    return wanted ? arrays_.emplace_back(size, NAN).data() : nullptr;
  }
  ~Results() {
    for (const auto& array : arrays_) std::fwrite(array.data(), 4, array.size(), stdout);
  }

 private:
  std::deque<std::vector<float>> arrays_;
};

void RunBothPasses(const Layer& l, BackwardBuffers backward, const Threads& threads) {
  const int64_t row_steps = l.rows * l.steps, sums = GateCount(l.cell) * l.hidden;
  Results results;
  auto state = [&] {
    const int64_t size = l.rows * l.hidden;
    return State<float>{results.Add(size, l.cell == Cell::kLstm), results.Add(size)};
  };
  std::vector<float> saved(row_steps * l.directions * SavedCount(l.cell) * l.hidden, NAN);
  ForwardBuffers forward;
  for (int d = 0; d < l.directions; ++d) forward.final[d] = state();
  backward.outputs = forward.outputs = results.Add(row_steps * l.directions * l.hidden);
  backward.saved = forward.saved = saved.empty() ? nullptr : saved.data();
  if (l.is_packed) return Forward(l, forward, threads);
  for (int d = 0; d < l.directions; ++d) {
    const auto& p = l.parameters[d];
    backward.d_parameters[d] = {results.Add(sums * l.input), results.Add(sums * l.hidden),
                                results.Add(sums, p.b_ih), results.Add(sums, p.b_hh),
                                results.Add(3 * l.hidden, p.peephole)};
  }
  for (int d = 0; d < l.directions; ++d) backward.d_inputs[d] = results.Add(row_steps * l.input);
  for (int d = 0; d < l.directions; ++d) backward.d_initial[d] = state();
  Forward(l, forward, threads);
  Backward(l, backward, threads);
}

}  // namespace

int main() {
  const int64_t* sizes = Read<int64_t>();
  const float* options = Read<float>();
  Layer l;
  l.cell = static_cast<Cell>(sizes[0]);
  l.rows = sizes[1];
  l.steps = sizes[2];
  l.input = sizes[3];
  l.hidden = sizes[4];
  l.directions = sizes[5];
  l.reverse = sizes[6];
  l.format = static_cast<Format>(sizes[7]);
  l.is_packed = sizes[8];
  l.is_balanced = sizes[9];
  if (l.is_packed) l.packed = PackedMatrices(l);
  l.forget_bias = options[0];
  l.cell_clip = options[1];
  l.inputs = Read<float>();
  l.mask = ReadFlags();
  l.restarts = ReadFlags();
  BackwardBuffers backward;
  backward.d_outputs = Read<float>();
  for (int d = 0; d < l.directions; ++d) {
    l.parameters[d] = {Read<float>(), Read<float>(), Read<float>(), Read<float>(), Read<float>()};
    l.initial[d] = {Read<float>(), Read<float>()};
    backward.d_final[d] = {Read<float>(), Read<float>()};
    l.scales[d] = Read<float>();
  }

  std::vector<std::thread> helpers;
  auto start = [&](std::function<void()> task) { helpers.emplace_back(std::move(task)); };
  auto drop = [](std::function<void()>) {};  // A pool so busy that no helper ever comes.
  const Threads splits[] = {{1, 0, start},  {3, 1, start},  {8, 2, start},
                            {64, 5, start}, {64, 0, start}, {6, 3, drop}};
  for (const InstructionSet& set : InstructionSets()) {
    SelectInstructionSet(set.name);
    std::fprintf(stderr, "%s\n", set.name);
    for (const Threads& threads : splits) {
      RunBothPasses(l, backward, threads);
      for (; !helpers.empty(); helpers.pop_back()) helpers.back().join();
    }
  }
}
