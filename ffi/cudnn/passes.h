// The forward and backward passes, with the fallbacks that keep them right on any GPU.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "problem.h"

namespace jax_rnn::cudnn {

// Falls back to the standard algorithm when cuDNN declines the one asked for. An empty reserve
// means inference; one that is too small for cuDNN is left unused.
void Forward(const Device& device, const Problem& problem, const Outputs& outputs, Memory reserve);

// `y` and `reserve` come from Forward on the same problem. Runs the forward pass again when it
// cannot use the reserve, which it otherwise overwrites.
void Backward(const Device& device, const Problem& problem, const void* y,
              const Cotangents& cotangents, const Gradients& gradients, Memory reserve);

// The fallbacks change the speed and not the result, so only this record shows them.
class Fallbacks {
 public:
  std::atomic<int64_t> to_standard{0};       // Forward passes that lost a persistent algorithm.
  std::atomic<int64_t> repeated_forward{0};  // Backward passes that could not use the reserve.

  void NoteReason(const std::string& reason) {
    std::lock_guard lock(mutex_);
    last_reason_ = reason;
  }
  std::string LastReason() {
    std::lock_guard lock(mutex_);
    return last_reason_;
  }

 private:
  std::mutex mutex_;
  std::string last_reason_;
};
extern Fallbacks fallbacks;

}  // namespace jax_rnn::cudnn
