// What a GPU offers a handler, on the host: the CUDA driver, and XLA's stream and allocator. With
// these, the library that is shipped runs unchanged on the CPU platform.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "controls.h"
#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kInvalidHandle = 400;

void* const kStream = reinterpret_cast<void*>(1);  // CUDA's name for its default stream.
XLA_FFI_Handler *forward_handler, *backward_handler;
std::mutex controls_mutex;
std::map<std::string, int64_t> controls;

// A copy to the host lands only when the stream is waited for.
thread_local std::vector<std::function<void()>> pending_copies;
thread_local const XLA_FFI_Api* xla;

XLA_FFI_Error* Error(const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                    XLA_FFI_Error_Code_INTERNAL};
  return xla->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = kStream;
  return nullptr;
}

XLA_FFI_Error* GetOrdinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  args->device_ordinal = 0;
  return nullptr;
}

XLA_FFI_Error* Allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  if (args->alignment > 16) return Error("unsupported alignment");
  if (stand_in_get("no_memory")) return Error("out of memory");
  // NaN in every type. The real cuDNN asks for tens of megabytes, too slow to fill each time.
  args->data = std::memset(std::malloc(args->size), 0xff, std::min<size_t>(args->size, 1 << 20));
  return nullptr;
}

XLA_FFI_Error* Free(XLA_FFI_DeviceMemory_Free_Args* args) {
  std::free(args->data);
  return nullptr;
}

size_t SizeInBytes(const XLA_FFI_Buffer& buffer) {
  size_t size = buffer.dtype == XLA_FFI_DataType_F64   ? 8
                : buffer.dtype == XLA_FFI_DataType_F32 ? 4
                                                       : 2;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return size;
}

XLA_FFI_Error* RunAsOnGpu(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler(frame);  // A query for the handler's version.
  // Fresh results hold NaN, so that relying on zeros shows. The reserve may be an operand too.
  for (int64_t i = 0; i < frame->rets.size; ++i) {
    const auto& result = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]);
    if (result.dtype != XLA_FFI_DataType_U8) std::memset(result.data, 0xff, SizeInBytes(result));
  }
  xla = frame->api;
  XLA_FFI_Api api = *xla;
  api.XLA_FFI_Stream_Get = GetStream;
  api.XLA_FFI_DeviceOrdinal_Get = GetOrdinal;
  api.XLA_FFI_DeviceMemory_Allocate = Allocate;
  api.XLA_FFI_DeviceMemory_Free = Free;
  XLA_FFI_CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  XLA_FFI_Error* error = handler(&on_gpu);
  pending_copies.clear();
  return error;
}

}  // namespace

extern "C" {

void stand_in_set(const char* name, int64_t value) {
  std::lock_guard lock(controls_mutex);
  controls[name] = value;
}

int64_t stand_in_get(const char* name) {
  std::lock_guard lock(controls_mutex);
  return controls[name];
}

void stand_in_count(const char* name) {
  std::lock_guard lock(controls_mutex);
  ++controls[name];
}

void stand_in_wrap(XLA_FFI_Handler* forward, XLA_FFI_Handler* backward) {
  forward_handler = forward;
  backward_handler = backward;
}

XLA_FFI_Error* stand_in_forward(XLA_FFI_CallFrame* frame) {
  return RunAsOnGpu(forward_handler, frame);
}

XLA_FFI_Error* stand_in_backward(XLA_FFI_CallFrame* frame) {
  return RunAsOnGpu(backward_handler, frame);
}

int cuGetErrorString(int, const char** text) {
  *text = "invalid resource handle";
  return 0;
}

int cuMemcpyDtoHAsync_v2(void* host, void* device, size_t bytes, void* stream) {
  if (stream != kStream) return kInvalidHandle;
  std::memset(host, 0xff, bytes);
  pending_copies.push_back([=] { std::memcpy(host, device, bytes); });
  return 0;
}

int cuMemsetD8Async(void* device, unsigned char value, size_t bytes, void* stream) {
  if (stream != kStream) return kInvalidHandle;
  std::memset(device, value, bytes);
  return 0;
}

int cuStreamSynchronize(void* stream) {
  if (stream != kStream || stand_in_get("fail_driver")) return kInvalidHandle;
  stand_in_count("syncs");
  for (const auto& copy : pending_copies) copy();
  pending_copies.clear();
  return 0;
}

}  // extern "C"
