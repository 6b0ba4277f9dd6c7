#include "api.h"

#include <dlfcn.h>

namespace jax_rnn::cudnn {
namespace {

void* Open(const char* name) {
  void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("cannot load ") + dlerror());
  return library;
}

template <class Function>
void Resolve(void* library, const char* library_name, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string(library_name) + " lacks " + name);
}

Api Load(const char* cudnn, const char* driver) {
  Api api;
  const char* name = cudnn;
  void* library = Open(name);
#define JAX_RNN_RESOLVE(function, signature) Resolve(library, name, #function, api.function);
  JAX_RNN_CUDNN_FUNCTIONS(JAX_RNN_RESOLVE)
  name = driver;
  library = Open(name);
  JAX_RNN_DRIVER_FUNCTIONS(JAX_RNN_RESOLVE)
#undef JAX_RNN_RESOLVE
  return api;
}

}  // namespace

const Api& Libraries(const char* cudnn, const char* driver) {
  static const Api api = Load(cudnn, driver);  // Tried again if it throws.
  return api;
}

void Check(const char* function, Status status) {
  if (status == Status::kSuccess) return;
  char detail[1024] = "";
  Libraries().cudnnGetLastErrorString(detail, sizeof detail);
  std::string message = std::string(function) + ": " + Libraries().cudnnGetErrorString(status);
  if (detail[0]) message += std::string(" (") + detail + ")";
  // Statuses come in families of a thousand.
  if (status >= Status::kNotSupported && status < Status::kInternalError) {
    throw Unsupported(message);
  }
  throw std::runtime_error(message);
}

void Check(const char* function, DriverStatus status) {
  if (status == DriverStatus::kSuccess) return;
  const char* text = nullptr;
  Libraries().cuGetErrorString(status, &text);
  throw std::runtime_error(std::string(function) + ": " + (text ? text : "unknown CUDA error") +
                           " (code " + std::to_string(static_cast<int>(status)) + ")");
}

}  // namespace jax_rnn::cudnn
