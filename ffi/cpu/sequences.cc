#include "sequences.h"

#include <algorithm>
#include <numeric>

namespace jax_rnn {

Sequences::Sequences(const Timeline& timeline)
    : masked_(timeline.mask != nullptr),
      steps_(timeline.steps),
      longest_(timeline.steps),
      total_(timeline.groups * timeline.rows * timeline.steps) {
  if (!masked_) return;
  const int64_t rows = timeline.groups * timeline.rows;
  lengths_.resize(rows);
  holes_.resize(rows);
  longest_ = total_ = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const bool* real = timeline.mask + row * steps_;
    const int64_t length = std::count(real, real + steps_, true);
    holes_[row] = std::find(real, real + length, false) != real + length;
    lengths_[row] = length;
    longest_ = std::max(longest_, length);
    total_ += length;
  }
  order_.resize(rows);
  std::iota(order_.begin(), order_.end(), 0);
  for (auto group = order_.begin(); group != order_.end(); group += timeline.rows) {
    std::sort(group, group + timeline.rows, [&](int64_t a, int64_t b) {
      return lengths_[a] != lengths_[b] ? lengths_[a] > lengths_[b] : a < b;
    });
  }
}

Cohort::Cohort(const Timeline& timeline, const Sequences& sequences, int direction, int64_t first,
               int64_t stride, int size)
    : timeline_(timeline),
      direction_(direction),
      size_(size),
      window_size_(kWindowTimes / size),
      backward_(timeline.reverse || direction == 1),
      time_stride_(timeline.time_major ? timeline.rows : 1) {
  const int64_t group_start = first / timeline.rows * timeline.rows;
  for (int r = 0; r < size; ++r) {
    const int64_t row = sequences.by_length(first + r * stride);
    const int64_t origin = timeline.time_major ? group_start * timeline.steps + row - group_start
                                               : row * timeline.steps;
    int64_t* const window = sequences.has_holes(row) ? windows_ + r * window_size_ : nullptr;
    rows_[r] = {row, sequences.length(row), origin, window, -kWindowTimes};
  }
}

// Centres the window on the real step `index`, as far as the row's ends allow. The loops do not
// branch on each flag, which a processor could not predict.
void Cohort::MoveWindow(const Row& row, int64_t index) const {
  const bool* real = timeline_.mask + row.number * timeline_.steps;
  const int64_t count = std::min<int64_t>(window_size_, row.length);
  const int64_t begin = std::clamp<int64_t>(index - count / 2, 0, row.length - count);

  // `earlier` real steps lie before `time`. The first search starts from the nearer end.
  int64_t time = 0, earlier = 0;
  if (row.window_begin >= 0) {
    time = row.window[0];
    earlier = row.window_begin;
  } else if (begin > row.length / 2) {
    time = timeline_.steps;
    earlier = row.length;
  }
  while (earlier > begin) earlier -= real[--time];
  while (earlier < begin) earlier += real[time++];

  int64_t* const window = row.window;
  for (int64_t found = 0; found < count; found += real[time++]) window[found] = time;
  row.window_begin = begin;
}

void Cohort::ZeroSkipped(float* array, int64_t width, int64_t column, int64_t count) const {
  for (int r = 0; r < size_; ++r) {
    if (length(r) == timeline_.steps) continue;
    const bool* real = timeline_.mask + row(r) * timeline_.steps;
    for (int64_t time = 0; time < timeline_.steps; ++time) {
      if (!real[time]) std::fill_n(array + Position(r, time) * width + column, count, 0.0f);
    }
  }
}

}  // namespace jax_rnn
