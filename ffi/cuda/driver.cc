#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jax_rnn::cuda {
namespace {

Api Load(const char* name) {
  void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("cannot load ") + dlerror());
  Api api;
#define JAX_RNN_RESOLVE(function, signature)                                      \
  api.function = reinterpret_cast<Pointer<signature>>(dlsym(library, #function)); \
  if (!api.function) throw std::runtime_error(std::string(name) + " lacks " #function);
  JAX_RNN_CUDA_FUNCTIONS(JAX_RNN_RESOLVE)
#undef JAX_RNN_RESOLVE
  return api;
}

}  // namespace

const Api& Driver(const char* library) {
  static const Api api = Load(library);  // Tried again if it throws.
  return api;
}

void Check(const char* function, Status status) {
  if (status == Status::kSuccess) return;
  const char* text = nullptr;
  Driver().cuGetErrorString(status, &text);
  throw std::runtime_error(std::string(function) + ": " + (text ? text : "unknown CUDA error") +
                           " (code " + std::to_string(static_cast<int>(status)) + ")");
}

}  // namespace jax_rnn::cuda
