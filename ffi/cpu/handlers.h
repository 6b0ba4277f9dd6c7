// What the XLA handlers of the hand-written kernel and of the interpreter share.

#ifndef JAX_RNN_CPU_HANDLERS_H_
#define JAX_RNN_CPU_HANDLERS_H_

#include <new>
#include <stdexcept>
#include <string>

#include "formats/products.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jax_rnn {

// As many of the pool's threads as the settings and the machine allow.
Threads ThreadsOf(xla::ffi::ThreadPool& pool);

inline Format AsFormat(int64_t number) {
  if (number < 0 || number >= kFormatCount) throw std::invalid_argument("format is not 0, 1 or 2");
  return static_cast<Format>(number);
}

template <class Run>
xla::ffi::Error WithErrors(Run run) {
  using xla::ffi::Error;
  try {
    run();
    return Error::Success();
  } catch (const std::invalid_argument& error) {
    return Error::InvalidArgument(std::string("jax_rnn CPU kernel: ") + error.what());
  } catch (const std::bad_alloc&) {
    return Error(xla::ffi::ErrorCode::kResourceExhausted,
                 "jax_rnn CPU kernel: out of memory for its working space. It needs up to twice a "
                 "layer's weights for each thread; JAX_RNN_CPU_THREADS limits those.");
  }
}

}  // namespace jax_rnn

#endif  // JAX_RNN_CPU_HANDLERS_H_
