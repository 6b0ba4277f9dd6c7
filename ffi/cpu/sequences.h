// The real steps of each row. Rows advance through their own real steps together, so padding and
// holes cost nothing.

#ifndef JAX_RNN_CPU_SEQUENCES_H_
#define JAX_RNN_CPU_SEQUENCES_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "timeline.h"

namespace jax_rnn {

// Here a row's number counts through all groups.
class Sequences {
 public:
  explicit Sequences(const Timeline& timeline);

  int64_t length(int64_t row) const { return masked_ ? lengths_[row] : steps_; }
  // Whether a row's real steps are any but its first.
  bool has_holes(int64_t row) const { return masked_ && holes_[row]; }
  // The rows of each group, longest first.
  int64_t by_length(int64_t index) const { return masked_ ? order_[index] : index; }

  bool masked() const { return masked_; }
  int64_t longest() const { return longest_; }
  int64_t total() const { return total_; }

 private:
  bool masked_;
  int64_t steps_, longest_, total_;
  std::vector<int64_t> lengths_, order_;
  std::vector<bool> holes_;
};

// Rows that go through time together in one direction, longest first. So the rows that have a k-th
// real step are always the first few. Here `r` counts the cohort's rows and `k` their real steps.
//
// A cohort remembers where it last looked in the mask, so each thread of a team makes its own.
class Cohort {
 public:
  // More rows would push a step's sums out of the second cache, and gain nothing.
  static constexpr int kMostRows = 128;

  // Takes `size` rows from Sequences::by_length, from `first` on and `stride` apart.
  Cohort(const Timeline& timeline, const Sequences& sequences, int direction, int64_t first,
         int64_t stride, int size);
  Cohort(const Cohort&) = delete;
  Cohort& operator=(const Cohort&) = delete;

  int size() const { return size_; }
  int64_t steps() const { return rows_[0].length; }
  int64_t length(int r) const { return rows_[r].length; }
  int64_t row(int r) const { return rows_[r].number; }

  // How many rows have a k-th step.
  int Active(int64_t k) const {
    int count = size_;
    while (count > 0 && rows_[count - 1].length <= k) --count;
    return count;
  }

  // Any `k` will do, but one near the last is quickest.
  int64_t Time(int r, int64_t k) const {
    const Row& row = rows_[r];
    const int64_t index = backward_ ? row.length - 1 - k : k;
    if (!row.window) return index;
    if (static_cast<uint64_t>(index - row.window_begin) >= window_size_) MoveWindow(row, index);
    return row.window[index - row.window_begin];
  }
  // The position in an array by step, and in the saved values.
  int64_t Position(int r, int64_t time) const { return rows_[r].origin + time * time_stride_; }
  int64_t SavedPosition(int r, int64_t time) const {
    return (row(r) * timeline_.directions + direction_) * timeline_.steps + time;
  }

  // From one step to the next that is run, in time and in an array by step.
  int64_t time_step() const { return backward_ ? -1 : 1; }
  int64_t position_step() const { return time_step() * time_stride_; }

  // Whether the k-th step starts a sequence.
  bool Restarts(int r, int64_t k) const {
    return timeline_.restarts &&
           timeline_.restarts[(row(r) * timeline_.steps + Time(r, k)) * timeline_.directions +
                              direction_];
  }

  // Zeroes `count` floats from `column` on at each skipped step of an array by step.
  void ZeroSkipped(float* array, int64_t width, int64_t column, int64_t count) const;

 private:
  struct Row {
    int64_t number, length, origin;
    // With holes, the times of some real steps in order, from the `window_begin`-th earliest on.
    int64_t* window;
    mutable int64_t window_begin;  // Far below zero until the first use.
  };
  // Shared out among the rows. It spans several blocks of steps, so that going over a block again
  // seldom moves a window.
  static constexpr int kWindowTimes = 32 * kMostRows;

  void MoveWindow(const Row& row, int64_t index) const;

  const Timeline& timeline_;
  int direction_, size_;
  uint64_t window_size_;
  bool backward_;
  int64_t time_stride_;
  Row rows_[kMostRows];
  mutable int64_t windows_[kWindowTimes];
};

// One of the `parts` that a group's rows are dealt into.
struct Part {
  int64_t group, number, parts, cohort_rows;
  int direction;
};

template <class Run>
void ForEachCohort(const Timeline& timeline, const Sequences& sequences, const Part& part,
                   Run run) {
  // Dealing ragged rows in turn evens out the work. Otherwise neighbours stay together.
  const int64_t low = timeline.rows / part.parts, longer = timeline.rows % part.parts;
  const int64_t stride = sequences.masked() ? part.parts : 1;
  int64_t first = part.group * timeline.rows;
  first += sequences.masked() ? part.number : part.number * low + std::min(part.number, longer);
  for (int64_t left = low + (part.number < longer); left > 0; left -= part.cohort_rows) {
    run(Cohort(timeline, sequences, part.direction, first, stride,
               std::min(left, part.cohort_rows)));
    first += part.cohort_rows * stride;
  }
}

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_SEQUENCES_H_
