// Lets Python compare the FFI headers of this build with the installed jaxlib's.

#include "xla/ffi/api/c_api.h"

extern "C" __attribute__((visibility("default"))) int jax_rnn_ffi_version() {
  return 1000 * XLA_FFI_API_MAJOR + XLA_FFI_API_MINOR;
}
