// Lets Python check that this build fits both its own sources and the installed jaxlib.

#include "xla/ffi/api/c_api.h"

#pragma GCC visibility push(default)
extern "C" {

// Raise it, here and in jax_rnn/_backends/library.py, with any change to what Python calls: a
// function, or a handler's buffers or attributes.
int jax_rnn_interface_version() { return 5; }

int jax_rnn_ffi_version() { return 1000 * XLA_FFI_API_MAJOR + XLA_FFI_API_MINOR; }

}  // extern "C"
#pragma GCC visibility pop
