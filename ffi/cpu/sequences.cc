#include "sequences.h"

#include <algorithm>
#include <numeric>

namespace jax_rnn {

Sequences::Sequences(const Layer& layer)
    : masked_(layer.mask != nullptr),
      steps_(layer.steps),
      longest_(layer.steps),
      total_(layer.groups * layer.rows * layer.steps) {
  if (!masked_) return;
  const int64_t rows = layer.groups * layer.rows;
  lengths_.resize(rows);
  holes_.assign(rows, -1);
  longest_ = total_ = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const bool* real = layer.mask + row * steps_;
    const int64_t length = std::count(real, real + steps_, true);
    if (std::find(real, real + length, false) != real + length) {
      holes_[row] = times_.size();
      for (int64_t time = 0; time < steps_; ++time) {
        if (real[time]) times_.push_back(time);
      }
    }
    lengths_[row] = length;
    longest_ = std::max(longest_, length);
    total_ += length;
  }
  order_.resize(rows);
  std::iota(order_.begin(), order_.end(), 0);
  for (auto group = order_.begin(); group != order_.end(); group += layer.rows) {
    std::sort(group, group + layer.rows, [&](int64_t a, int64_t b) {
      return lengths_[a] != lengths_[b] ? lengths_[a] > lengths_[b] : a < b;
    });
  }
}

Cohort::Cohort(const Layer& layer, const Sequences& sequences, int direction, int64_t first,
               int64_t stride, int size)
    : layer_(layer),
      direction_(direction),
      size_(size),
      backward_(layer.reverse || direction == 1),
      time_stride_(layer.time_major ? layer.rows : 1) {
  const int64_t group_start = first / layer.rows * layer.rows;
  for (int r = 0; r < size; ++r) {
    const int64_t row = sequences.by_length(first + r * stride);
    const int64_t origin =
        layer.time_major ? group_start * layer.steps + row - group_start : row * layer.steps;
    rows_[r] = {row, sequences.length(row), origin, sequences.times(row)};
  }
}

void Cohort::ZeroSkipped(float* array, int64_t width, int64_t column, int64_t count) const {
  for (int r = 0; r < size_; ++r) {
    if (length(r) == layer_.steps) continue;
    const bool* real = layer_.mask + row(r) * layer_.steps;
    for (int64_t time = 0; time < layer_.steps; ++time) {
      if (!real[time]) std::fill_n(array + Position(r, time) * width + column, count, 0.0f);
    }
  }
}

}  // namespace jax_rnn
