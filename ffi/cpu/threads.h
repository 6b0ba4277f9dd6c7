// Parallel work on a pool that belongs to someone else.
//
// A handler may itself be running on the pool, and the pool may be busy, so a task that it
// schedules may start late or never. Nothing here therefore waits for work that has not started:
// whoever is present takes it. Who does a piece never changes its result.

#ifndef JAX_RNN_CPU_THREADS_H_
#define JAX_RNN_CPU_THREADS_H_

#include <atomic>
#include <cstdint>
#include <functional>

namespace jax_rnn {

struct Threads {
  int count = 1;  // How many may work at once, the caller included.
  // If nonzero, the work is split `count` ways with this many slices, whatever that costs.
  int forced_slices = 0;
  std::function<void(std::function<void()>)> schedule;
};

// Calls `task(index, worker)` for each index below `tasks`, with denormals flushed, and returns
// when all are done. No two calls that overlap have the same `worker`, which is below `workers`.
void RunTasks(const Threads& threads, int workers, int64_t tasks,
              const std::function<void(int64_t index, int worker)>& task);

// Spins at first, as waits are short, and then lets other threads have the core.
class Backoff {
 public:
  void Wait();
  int rounds() const { return rounds_; }

 private:
  int rounds_ = 0;
};

// How far one slice of a team's work has come, in phases. Each field has a pair of cache lines to
// itself, so that in a smooth run only `done` travels between cores.
struct SliceProgress {
  alignas(128) std::atomic<int64_t> claimed{0};
  alignas(128) std::atomic<int64_t> done{0};
  alignas(128) std::atomic<bool> attended{false};
};

// One thread's place in a team that goes through the same phases, each cut into the same slices.
class Teammate {
 public:
  Teammate(SliceProgress* progress, int slices, int own)
      : progress_(progress), slices_(slices), own_(own) {
    if (slices > 1) progress[own].attended.store(true, std::memory_order_relaxed);
  }

  // Returns once `work(slice)` has run for every slice. A thread takes its own, whose weights are
  // in its cache, and then any that nobody has begun. One that comes late passes straight through.
  template <class Work>
  void Phase(Work work) {
    if (slices_ == 1) return work(0);
    for (int offset = 0; offset < slices_; ++offset) {
      const int slice = (own_ + offset) % slices_;
      const bool left_to_owner =
          offset > 0 && progress_[slice].attended.load(std::memory_order_relaxed);
      if (!left_to_owner) RunIfUnclaimed(slice, work);
    }
    for (int slice = 0; slice < slices_; ++slice) {
      for (Backoff backoff; progress_[slice].done.load(std::memory_order_acquire) <= phase_;) {
        if (backoff.rounds() < kPatience || !RunIfUnclaimed(slice, work)) backoff.Wait();
      }
    }
    ++phase_;
  }

 private:
  // An owner that has not begun its slice after this many rounds has lost its core.
  static constexpr int kPatience = 64;

  template <class Work>
  bool RunIfUnclaimed(int slice, Work& work) {
    SliceProgress& progress = progress_[slice];
    int64_t expected = phase_;
    if (progress.claimed.load(std::memory_order_relaxed) != expected ||
        !progress.claimed.compare_exchange_strong(expected, phase_ + 1,
                                                  std::memory_order_relaxed)) {
      return false;
    }
    work(slice);
    progress.done.store(phase_ + 1, std::memory_order_release);
    return true;
  }

  SliceProgress* progress_;
  int slices_, own_;
  int64_t phase_ = 0;
};

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_THREADS_H_
