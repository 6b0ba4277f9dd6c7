// The CUDA driver, and a GPU's part of XLA. With these, the library that is shipped runs unchanged
// on the CPU platform. A module's image is the path of a kernel that was compiled for the host.
#include "../../../ffi/cuda/driver.h"

#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "machine.h"
#include "xla/ffi/api/c_api.h"

using namespace jax_rnn::cuda;
using simulator::machine;

namespace {

constexpr Status kOk = Status::kSuccess, kFailed{719};
const auto kStream = reinterpret_cast<Stream>(1);
const auto kContext = reinterpret_cast<Context>(2);

struct HostFunction {
  void (*loop)(Arguments);
  int most_shared_bytes = 48 << 10;
  bool may_have_large_clusters = false;
};

std::recursive_mutex mutex;  // There is one machine.
std::map<std::string, int64_t> settings;
XLA_FFI_Handler *prepare_handler, *execute_handlers[2];
thread_local std::string last_error;

int64_t Setting(const char* name) {
  std::lock_guard lock(mutex);
  return settings[name];
}

Status Refuse(const std::string& reason) {
  last_error = reason;
  return kFailed;
}

const LaunchAttribute* Find(const LaunchConfig& config, LaunchOption option) {
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    if (config.attributes[i].option == option) return &config.attributes[i];
  }
  return nullptr;
}

int64_t SizeInBytes(const XLA_FFI_Buffer& buffer) {
  int64_t size = 4;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8:
      size = 1;
      break;
    case XLA_FFI_DataType_BF16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
      size = 2;
      break;
    default:
      break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return size;
}

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = kStream;
  return nullptr;
}

XLA_FFI_Error* RunAsOnGpu(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return handler(frame);  // A query for the handler's version.
  std::lock_guard lock(mutex);
  machine.buffers.clear();
  for (int64_t i = 0; i < frame->args.size + frame->rets.size; ++i) {
    const bool is_result = i >= frame->args.size;
    void* entry = is_result ? frame->rets.rets[i - frame->args.size] : frame->args.args[i];
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(entry);
    machine.buffers.push_back({static_cast<char*>(buffer.data), SizeInBytes(buffer), is_result});
    if (is_result && SizeInBytes(buffer))
      std::memset(buffer.data, 0xff, SizeInBytes(buffer));  // NaN.
  }
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  on_gpu.stage = XLA_FFI_ExecutionStage_PREPARE;
  if (XLA_FFI_Error* error = prepare_handler(&on_gpu)) return error;
  on_gpu.stage = XLA_FFI_ExecutionStage_EXECUTE;
  const int64_t loads = settings["loads"];
  XLA_FFI_Error* error = handler(&on_gpu);
  settings["loads_while_executing"] += settings["loads"] - loads;
  return error;
}

}  // namespace

extern "C" {

void simulator_set(const char* name, int64_t value) {
  std::lock_guard lock(mutex);
  settings[name] = value;
}

int64_t simulator_get(const char* name) { return Setting(name); }

void simulator_wrap(XLA_FFI_Handler* prepare, XLA_FFI_Handler* execute, XLA_FFI_Handler* by_mail) {
  prepare_handler = prepare, execute_handlers[0] = execute, execute_handlers[1] = by_mail;
}

XLA_FFI_Error* simulator_execute(XLA_FFI_CallFrame* frame) {
  return RunAsOnGpu(execute_handlers[0], frame);
}

XLA_FFI_Error* simulator_execute_with_mail(XLA_FFI_CallFrame* frame) {
  return RunAsOnGpu(execute_handlers[1], frame);
}

Status cuGetErrorString(Status, const char** text) { return *text = last_error.c_str(), kOk; }
Status cuDeviceGet(int* device, int) { return *device = 0, kOk; }
Status cuCtxGetDevice(int* device) { return *device = 0, kOk; }
Status cuDevicePrimaryCtxRetain(Context* context, int) { return *context = kContext, kOk; }
Status cuDevicePrimaryCtxRelease_v2(int) { return kOk; }
Status cuCtxPushCurrent_v2(Context) { return kOk; }
Status cuCtxPopCurrent_v2(Context*) { return kOk; }
Status cuCtxGetCurrent(Context* context) { return *context = kContext, kOk; }
Status cuModuleUnload(Module) { return kOk; }

Status cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int) {
  using A = DeviceAttribute;
  *value = attribute == A::kMajor             ? Setting("major")
           : attribute == A::kMinor           ? Setting("minor")
           : attribute == A::kMultiprocessors ? Setting("multiprocessors")
           : attribute == A::kMostSharedBytes ? Setting("shared_bytes")
           : attribute == A::kClusterLaunch   ? Setting("major") >= 9
                                              : 1;
  return kOk;
}

Status cuModuleLoadData(Module* module, const void* image) {
  simulator_set("loads", Setting("loads") + 1);
  *module = static_cast<Module>(dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL));
  return *module ? kOk : Refuse(dlerror());
}

Status cuModuleGetFunction(Function* function, Module module, const char* name) {
  const auto loop = reinterpret_cast<void (*)(Arguments)>(dlsym(module, name));
  *function = reinterpret_cast<Function>(new HostFunction{loop});
  return loop ? kOk : Refuse("no such function");
}

Status cuFuncSetAttribute(Function function, FunctionAttribute attribute, int value) {
  auto& host = *reinterpret_cast<HostFunction*>(function);
  if (attribute == FunctionAttribute::kLargeClusters)
    return host.may_have_large_clusters = value, kOk;
  host.most_shared_bytes = value;
  return value <= Setting("shared_bytes") ? kOk : Refuse("too much shared memory");
}

Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, Function, int, size_t) {
  return *count = 1, kOk;
}

Status cuOccupancyMaxActiveClusters(int* count, Function function, const LaunchConfig* config) {
  const int size = Find(*config, LaunchOption::kClusterSize)->value[0];
  if (size > 8 && !reinterpret_cast<HostFunction*>(function)->may_have_large_clusters) {
    return Refuse("the cluster is not portable");
  }
  return *count = size <= Setting("largest_cluster") ? Setting("multiprocessors") / size : 0, kOk;
}

Status cuMemsetD32Async(DeviceAddress address, unsigned value, size_t count, Stream stream) {
  std::fill_n(reinterpret_cast<unsigned*>(address), count, value);
  return stream == kStream ? kOk : Refuse("another stream");
}

Status cuLaunchKernelEx(const LaunchConfig* config, Function function, void** parameters, void**) {
  const auto& host = *reinterpret_cast<HostFunction*>(function);
  const LaunchAttribute* cluster = Find(*config, LaunchOption::kClusterSize);
  machine.is_cluster = cluster;
  machine.is_cooperative = Find(*config, LaunchOption::kCooperative);
  const int grid = machine.grid = config->grid[0];
  const int together = cluster ? cluster->value[0] : machine.is_cooperative ? grid : 1;
  if (config->stream != kStream || config->block[0] != kThreads || grid < 1 || grid % together ||
      static_cast<int>(config->shared_bytes) > host.most_shared_bytes ||
      together > Setting(cluster ? "largest_cluster" : "multiprocessors")) {
    return Refuse("the launch is not possible");
  }
  simulator_set("launches", Setting("launches") + 1);
  std::mt19937 random(Setting("launches"));
  const simulator::Controls controls{Setting("microseconds_a_sweep"), Setting("late_sweeps")};
  const auto kernel = [&] { host.loop(*static_cast<Arguments*>(parameters[0])); };
  for (int first = 0; first < grid; first += together) {
    machine.blocks.assign(together, {});
    for (int i = 0; i < together; ++i) {
      machine.blocks[i].index = first + i;
      machine.blocks[i].memory.resize(config->shared_bytes / 4);
    }
    machine.cluster_gate = {};
    machine.messages.clear();
    machine.fault.clear();
    simulator::Run(kernel, controls, random);
    if (!machine.fault.empty()) return Refuse(machine.fault);
  }
  return kOk;
}

}  // extern "C"
