// What one call computes, and on which buffers. Nothing here knows XLA.
#pragma once

#include <cstdint>
#include <functional>
#include <tuple>

#include "api.h"

namespace jax_rnn::cudnn {

struct Network {
  Cell cell;
  DataType type;
  bool allow_tf32;
  int input_size;
  int hidden_size;
  int carry_size;  // The projection's size, or hidden_size without one.
  int layers;
  int directions;

  auto key() const {
    return std::make_tuple(cell, type, allow_tf32, input_size, hidden_size, carry_size, layers,
                           directions);
  }
  int gates() const { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }
  int cells() const { return layers * directions; }
  int output_size() const { return directions * carry_size; }
  bool projects() const { return carry_size != hidden_size; }
  size_t element_bytes() const {
    return type == DataType::kDouble ? 8 : type == DataType::kFloat ? 4 : 2;
  }
};

// Device pointers, all to whole buffers. The cell states are null unless the cell is an LSTM.
struct Inputs {
  const void* x;           // [steps][batch][input_size]
  const void* weights;     // All matrices, then all biases.
  const void* h;           // [cells][batch][carry_size]
  const void* c;           // [cells][batch][hidden_size]
  const int32_t* lengths;  // [batch], each in 1..steps; null when every row is full.
  size_t weight_bytes;
};

struct Outputs {
  void* y;  // [steps][batch][output_size]
  void* h;
  void* c;
};

struct Cotangents {
  const void* y;
  const void* h;
  const void* c;
};

struct Gradients {
  void* x;
  void* h;
  void* c;
  void* weights;  // Null when not wanted.
};

struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
};

struct Problem {
  Network network;
  int steps;
  int batch;
  Inputs inputs;
  Algorithm algorithm;  // The one to try first.
};

struct Device {
  int ordinal;
  Stream stream;
  std::function<Memory(size_t)> allocate;  // Lasts until the handler returns; throws on failure.
};

}  // namespace jax_rnn::cudnn
