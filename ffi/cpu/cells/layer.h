// One recurrent layer, forward and backward, in plain C++. binding.cc joins it to XLA.

#ifndef JAX_RNN_CPU_CELLS_LAYER_H_
#define JAX_RNN_CPU_CELLS_LAYER_H_

#include <cstdint>

#include "../formats/products.h"
#include "../sizes.h"
#include "../timeline.h"

namespace jax_rnn {

struct Threads;

// The numbers are those of jax_rnn/_backends/cpu/kernel.py.
enum class Cell { kLstm = 0, kGru = 1, kTanh = 2, kRelu = 3 };

constexpr int GateCount(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

// Vectors of `hidden` floats that a step saves: i, f, g, o and the previous c for an LSTM; r, z, n
// and n's recurrent product for a GRU. An Elman cell's output is all that its gradient needs.
constexpr int SavedCount(Cell cell) { return cell == Cell::kLstm ? 5 : cell == Cell::kGru ? 4 : 0; }

// One direction's parameters, or their gradients. Each has a leading axis of sets.
template <class Float>
struct Parameters {
  Float* w_ih = nullptr;      // [gates * hidden][input]
  Float* w_hh = nullptr;      // [gates * hidden][hidden]
  Float* b_ih = nullptr;      // [gates * hidden], or null
  Float* b_hh = nullptr;      // The same, and null when b_ih is
  Float* peephole = nullptr;  // [3][hidden], or null
};

// What `jax_rnn.pack` makes of one set of a direction's parameters: an array of words, which holds
// w_ih and w_hh in panels, and one of floats, which holds b_ih, b_hh, the peepholes, the two
// matrices' scales and their balances, as far as there are any.
struct PackedSizes {
  int64_t w_ih, w_hh, scales;  // `scales` are those of one matrix.
  int64_t vectors = 0;         // All the floats.
};

// One direction's carry, or its cotangent: [groups][rows][hidden]. Only an LSTM has c.
template <class Float>
struct State {
  Float* c = nullptr;
  Float* h = nullptr;
};

struct Layer : Timeline {
  Cell cell = Cell::kLstm;
  int64_t input = 0, hidden = 0;
  int64_t weight_sets = 1;  // Divides groups; consecutive groups share a set.
  float forget_bias = 0;
  float cell_clip = __builtin_inff();
  Format format = Format::kFloat32;  // Of the products.
  // Whether `parameters` point into what `jax_rnn.pack` made, which only Forward takes. Otherwise
  // the format is not int8.
  bool is_packed = false;
  PackedSizes packed = {};
  const float* scales[2] = {};
  bool is_balanced = false;  // Whether the scales are followed by a factor for each of x and h.

  const float* inputs = nullptr;  // By step, `input` wide.
  Parameters<const float> parameters[2];
  State<const float> initial[2];
  State<const float> reset[2];  // What a restart restores. Null for zeros.
};

constexpr PackedSizes PackedMatrices(const Layer& layer) {
  const int64_t columns = InWhole(kPanel, GateCount(layer.cell) * layer.hidden);
  const int values = ValuesInWord(layer.format);
  return {columns * CeilDivide(layer.input, values), columns * CeilDivide(layer.hidden, values),
          layer.format == Format::kInt8 ? columns : 0};
}

constexpr int64_t FactorsWidth(const Layer& layer) {
  return SpreadStride((2 * GateCount(layer.cell) + 1) * layer.hidden + layer.input);
}

struct ForwardBuffers {
  float* outputs = nullptr;  // By step, directions * hidden wide.
  float* saved = nullptr;    // [groups][rows][directions][steps][SavedCount][hidden], or null.
  State<float> final[2];
};

struct BackwardBuffers {
  const float* outputs = nullptr;
  const float* saved = nullptr;
  const float* d_outputs = nullptr;  // Null for zeros.
  State<const float> d_final[2];

  float* d_inputs[2] = {};            // Each direction's share, or null if unwanted.
  Parameters<float> d_parameters[2];  // One set for each group. Null where unwanted.
  // For a caller that forms the matrices' gradients itself, or null. By step, and zero at skipped
  // steps: the cotangent of the product with w_ih, then x, then the same for w_hh, then h.
  // What follows, up to FactorsWidth, is undefined.
  float* factors[2] = {};
  State<float> d_initial[2];
  State<float> d_reset[2];  // Null if unwanted.
};

// No output may overlap another buffer. Both throw std::bad_alloc before any thread starts.
void Forward(const Layer& layer, const ForwardBuffers& buffers, const Threads& threads);
void Backward(const Layer& layer, const BackwardBuffers& buffers, const Threads& threads);

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_CELLS_LAYER_H_
