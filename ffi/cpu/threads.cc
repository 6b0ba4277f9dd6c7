#include "threads.h"

#include <memory>
#include <new>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jax_rnn {
namespace {

// Fading gradients become denormal, and arithmetic on those can be a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Read()) { Write(saved_ | kFlush); }
  ~FlushDenormals() { Write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // Results and operands.
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Read() { return 0; }
  static void Write(uint64_t) {}
#endif
  uint64_t saved_;
};

// Outlives the call, for helpers that start after it. They find no task, and so never touch `task`.
struct Job {
  int64_t tasks;
  const std::function<void(int64_t, int)>* task;
  std::atomic<int64_t> next{0}, finished{0};

  void Work(int worker) {
    FlushDenormals mode;
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      (*task)(index, worker);
      finished.fetch_add(1, std::memory_order_release);
    }
  }
};

}  // namespace

void Backoff::Wait() {
  constexpr int kSpins = 2048;  // Tens of microseconds.
  if (rounds_ == kSpins) return std::this_thread::yield();
  ++rounds_;
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

void RunTasks(const Threads& threads, int workers, int64_t tasks,
              const std::function<void(int64_t, int)>& task) {
  if (workers == 1) {
    const FlushDenormals mode;
    for (int64_t index = 0; index < tasks; ++index) task(index, 0);
    return;
  }
  const auto job = std::make_shared<Job>();
  job->tasks = tasks;
  job->task = &task;
  try {
    for (int worker = 1; worker < workers && worker < tasks; ++worker) {
      threads.schedule([job, worker] { job->Work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers may have begun, so go on with those.
  }
  job->Work(0);
  for (Backoff backoff; job->finished.load(std::memory_order_acquire) < tasks;) backoff.Wait();
}

}  // namespace jax_rnn
