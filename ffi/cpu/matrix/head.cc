// Built once for each instruction set, whose name is JAX_RNN_ISA. See vector.h for its rules.

#include "head.h"

#include "../vector/functions.h"
#include "strips.h"

namespace jax_rnn {
namespace {

void Clear(float* to, int64_t count) { __builtin_memset(to, 0, count * sizeof(float)); }

// Fills the last vector of `to` with zeros.
void CopyIn(const float* from, int64_t count, float* to) {
  ForEachVector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    Store(to + at, Load(from + at, lanes));
  });
}

void CopyOut(const float* from, int64_t count, float* to, bool add = false) {
  ForEachVector(count, [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
    Store(to + at, add ? Load(from + at) + Load(to + at, lanes) : Load(from + at), lanes);
  });
}

// Moves one head's columns from `begin` to `end` between the job's arrays and a thread's memory.
class Head {
 public:
  Head(const MatrixJob& job, const MatrixSpace& space, int64_t row, int64_t head, int64_t begin,
       int64_t end)
      : job_(job), space_(space), row_(row), head_(head), begin_(begin), end_(end) {
    Clear(space.zeros, job.key_size * space.strip_width);
    for (int64_t index = 0; index < job.steps; ++index) {
      const int64_t time = job.reverse ? job.steps - 1 - index : index;
      if (IsReal(time)) space.times[real_steps_++] = static_cast<int32_t>(time);
    }
  }

  void Forward(const MatrixResults<float>& results) {
    ReadState(job_.operands.state, space_.state);
    for (int64_t block = 0; block < Blocks(); ++block) {
      Gather(block);
      ForEachStrip([&](const Strip& strip, int64_t, const StripRoutines& routines) {
        routines.advance(space_, strip, space_.state + strip.column * job_.key_size, 0);
      });
      for (int64_t step = 0; step < steps_; ++step) {
        CopyOut(space_.output + step * value_stride_ + begin_, end_ - begin_,
                results.outputs + Values(times_[step]));
      }
    }
    WriteState(space_.state, results.state);
    for (int64_t time = 0; time < job_.steps; ++time) {
      if (!IsReal(time)) Clear(results.outputs + Values(time), end_ - begin_);
    }
  }

  void Backward(const MatrixResults<const float>& cotangents, const MatrixGradients& gradients) {
    MakeCheckpoints();
    ReadState(cotangents.state, space_.state);
    Clear(space_.products, 3 * key_stride_ * kLanes);
    for (int64_t block = Blocks() - 1; block >= 0; --block) {
      Gather(block);
      for (int64_t step = 0; step < steps_; ++step) {
        CopyIn(cotangents.outputs + Values(times_[step]), job_.value_size,
               space_.output + step * value_stride_);
      }
      Clear(space_.d_query, steps_ * key_stride_);
      Clear(space_.d_key, steps_ * key_stride_);
      Clear(space_.d_log_decay, steps_ * key_stride_);
      Clear(space_.d_beta, steps_);
      ForEachStrip([&](const Strip& strip, int64_t width, const StripRoutines& routines) {
        const int64_t at = strip.column * job_.key_size, size = width * job_.key_size;
        CopyIn(Checkpoint(block) + at, size, space_.history);
        routines.advance_state(space_, strip, space_.history, size);
        routines.retreat(space_, strip, space_.state + at);
      });
      for (int64_t step = 0; step < steps_; ++step) WriteGradients(step, gradients);
    }
    WriteState(space_.state, gradients.state);
    for (int64_t time = 0; time < job_.steps; ++time) {
      if (!IsReal(time)) ClearGradients(time, gradients);
    }
  }

 private:
  bool IsReal(int64_t time) const { return !job_.mask || job_.mask[row_ * job_.steps + time]; }
  int64_t Blocks() const { return (real_steps_ + kBlockSteps - 1) / kBlockSteps; }

  // Where this head is at a step, in an array that has so many heads.
  int64_t Index(int64_t time, int64_t heads) const {
    const int64_t place = job_.time_major ? time * job_.rows + row_ : row_ * job_.steps + time;
    return place * heads + (heads == job_.heads ? head_ : head_ / (job_.heads / heads));
  }
  int64_t Values(int64_t time) const { return Index(time, job_.heads) * job_.value_size + begin_; }

  float* Checkpoint(int64_t block) const {
    return space_.checkpoints + block * job_.key_size * value_stride_;
  }

  template <class Body>
  void ForEachStrip(Body body) const {
    for (int64_t column = begin_; column < end_; column += space_.strip_width) {
      const int64_t width = Least(space_.strip_width, value_stride_ - column);
      body(Strip{steps_, job_.key_size, key_stride_, value_stride_, column}, width,
           RoutinesFor(width, job_.has_beta));
    }
  }

  // Calls `body(place in the job's states, count, place in the strips)` for each row of each strip.
  template <class Body>
  void ForEachStateRow(Body body) const {
    const int64_t first = (row_ * job_.heads + head_) * job_.key_size;
    ForEachStrip([&](const Strip& strip, int64_t width, const StripRoutines&) {
      for (int64_t i = 0; i < job_.key_size; ++i) {
        body((first + i) * job_.value_size + strip.column, Least(width, end_ - strip.column),
             strip.column * job_.key_size + i * width);
      }
    });
  }

  void ReadState(const float* states, float* strips) const {
    ForEachStateRow([&](int64_t outer, int64_t count, int64_t inner) {
      CopyIn(states + outer, count, strips + inner);
    });
  }

  void WriteState(const float* strips, float* states) const {
    ForEachStateRow([&](int64_t outer, int64_t count, int64_t inner) {
      CopyOut(strips + inner, count, states + outer);
    });
  }

  void Gather(int64_t block) {
    times_ = space_.times + block * kBlockSteps;
    steps_ = Least(kBlockSteps, real_steps_ - block * kBlockSteps);
    const MatrixArrays<const float>& from = job_.operands;
    // The copies have a loop to themselves, so that many wait for memory at once.
    for (int64_t step = 0; step < steps_; ++step) {
      const int64_t time = times_[step], keys = Index(time, job_.key_heads) * job_.key_size;
      CopyIn(from.query + keys, job_.key_size, space_.query + step * key_stride_);
      CopyIn(from.key + keys, job_.key_size, space_.key + step * key_stride_);
      CopyIn(from.value + Values(time), end_ - begin_,
             space_.value + step * value_stride_ + begin_);
      if (job_.has_beta) space_.beta[step] = from.beta[Index(time, job_.heads)];
      space_.restarts[step] = job_.restarts && job_.restarts[row_ * job_.steps + time];
    }
    for (int64_t step = 0; step < steps_; ++step) {
      const float* logs = from.log_decay + Index(times_[step], job_.heads) * job_.decays;
      Vec decay = job_.decays == 1 ? Exp(Broadcast(*logs)) : Broadcast(1);
      for (int64_t i = 0; i < job_.key_size; i += kLanes) {
        if (job_.decays > 1) decay = Exp(Load(logs + i, Least(kLanes, job_.key_size - i)));
        const int64_t at = step * key_stride_ + i;
        Store(space_.decay + at, decay);
        Store(space_.decayed_key + at, decay * Load(space_.key + at));
      }
    }
    Clear(space_.decayed_key + steps_ * key_stride_, key_stride_);
  }

  // Running forward again costs about what fresh pages for saved states would, and holds nothing
  // between the two passes.
  void MakeCheckpoints() {
    ReadState(job_.operands.state, Checkpoint(0));
    for (int64_t block = 1; block < Blocks(); ++block) {
      Gather(block - 1);
      CopyIn(Checkpoint(block - 1), job_.key_size * value_stride_, Checkpoint(block));
      ForEachStrip([&](const Strip& strip, int64_t, const StripRoutines& routines) {
        routines.advance_state(space_, strip, Checkpoint(block) + strip.column * job_.key_size, 0);
      });
    }
  }

  void WriteGradients(int64_t step, const MatrixGradients& to) const {
    const int64_t time = times_[step], head = Index(time, job_.heads), at = step * key_stride_;
    const int64_t keys = Index(time, to.parts) * job_.key_size;
    const bool add = head_ % (job_.heads / to.parts) > 0;
    CopyOut(space_.d_query + at, job_.key_size, to.query + keys, add);
    CopyOut(space_.d_key + at, job_.key_size, to.key + keys, add);
    CopyOut(space_.d_value + step * value_stride_, job_.value_size, to.value + Values(time));
    if (job_.has_beta) to.beta[head] = space_.d_beta[step];
    if (job_.decays == 1) {
      Vec sum = {};
      for (int64_t i = 0; i < key_stride_; i += kLanes) sum += Load(space_.d_log_decay + at + i);
      to.log_decay[head] = SumOfLanes(sum);
    } else {
      CopyOut(space_.d_log_decay + at, job_.decays, to.log_decay + head * job_.decays);
    }
  }

  void ClearGradients(int64_t time, const MatrixGradients& to) const {
    const int64_t head = Index(time, job_.heads), keys = Index(time, to.parts) * job_.key_size;
    Clear(to.query + keys, job_.key_size);
    Clear(to.key + keys, job_.key_size);
    Clear(to.value + Values(time), job_.value_size);
    if (job_.has_beta) to.beta[head] = 0;
    if (job_.decays > 0) Clear(to.log_decay + head * job_.decays, job_.decays);
  }

  const MatrixJob job_;
  const MatrixSpace space_;
  const int64_t row_, head_, begin_, end_;
  const int64_t key_stride_ = VectorsFor(job_.key_size) * kLanes;
  const int64_t value_stride_ = VectorsFor(job_.value_size) * kLanes;
  int64_t real_steps_ = 0;
  // The current block's.
  const int32_t* times_ = nullptr;
  int64_t steps_ = 0;
};

void Forward(const MatrixJob& job, const MatrixResults<float>& results, const MatrixSpace& space,
             int64_t row, int64_t head, int64_t begin, int64_t end) {
  Head(job, space, row, head, begin, end).Forward(results);
}

void Backward(const MatrixJob& job, const MatrixResults<const float>& cotangents,
              const MatrixGradients& gradients, const MatrixSpace& space, int64_t row,
              int64_t head) {
  Head(job, space, row, head, 0, job.value_size).Backward(cotangents, gradients);
}

}  // namespace

namespace JAX_RNN_ISA {
extern const MatrixKernels kMatrix = {kMostVectors * kLanes, Forward, Backward};
}

}  // namespace jax_rnn
