#pragma once

#include "problem.h"

namespace jax_rnn::cudnn {

// Sole use of a cuDNN handle bound to the device's stream. Handles are slow to make and unsafe to
// share between threads, so they wait in a pool between calls.
class BorrowedHandle {
 public:
  explicit BorrowedHandle(const Device& device);
  ~BorrowedHandle();
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;

  Handle get() const { return handle_; }

 private:
  const Device& device_;
  Handle handle_ = nullptr;
};

}  // namespace jax_rnn::cudnn
