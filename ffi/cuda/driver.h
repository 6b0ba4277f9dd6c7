// The part of the CUDA driver that we call, declared here so that the build needs no CUDA toolkit.
// tests/h100 compares it with NVIDIA's header.
#pragma once

#include <cstddef>

namespace jax_rnn::cuda {

enum class Status : int { kSuccess = 0 };
enum class DeviceAttribute : int {
  kMultiprocessors = 16,
  kMajor = 75,
  kMinor = 76,
  kCooperativeLaunch = 95,
  kMostSharedBytes = 97,
  kClusterLaunch = 120,
};
enum class FunctionAttribute : int { kMostSharedBytes = 8, kLargeClusters = 14 };
enum class LaunchOption : int { kCooperative = 2, kClusterSize = 4 };

using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;
using DeviceAddress = unsigned long long;

struct LaunchAttribute {
  LaunchOption option;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

#define JAX_RNN_CUDA_FUNCTIONS(X)                                                     \
  X(cuGetErrorString, Status(Status, const char**))                                   \
  X(cuDeviceGet, Status(int*, int))                                                   \
  X(cuDeviceGetAttribute, Status(int*, DeviceAttribute, int))                         \
  X(cuDevicePrimaryCtxRetain, Status(Context*, int))                                  \
  X(cuDevicePrimaryCtxRelease_v2, Status(int))                                        \
  X(cuCtxPushCurrent_v2, Status(Context))                                             \
  X(cuCtxPopCurrent_v2, Status(Context*))                                             \
  X(cuCtxGetCurrent, Status(Context*))                                                \
  X(cuCtxGetDevice, Status(int*))                                                     \
  X(cuModuleLoadData, Status(Module*, const void*))                                   \
  X(cuModuleUnload, Status(Module))                                                   \
  X(cuModuleGetFunction, Status(Function*, Module, const char*))                      \
  X(cuFuncSetAttribute, Status(Function, FunctionAttribute, int))                     \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, Status(int*, Function, int, size_t)) \
  X(cuOccupancyMaxActiveClusters, Status(int*, Function, const LaunchConfig*))        \
  X(cuMemsetD32Async, Status(DeviceAddress, unsigned, size_t, Stream))                \
  X(cuLaunchKernelEx, Status(const LaunchConfig*, Function, void**, void**))

template <class Signature>
using Pointer = Signature*;

struct Api {
#define JAX_RNN_DECLARE(function, signature) Pointer<signature> function;
  JAX_RNN_CUDA_FUNCTIONS(JAX_RNN_DECLARE)
#undef JAX_RNN_DECLARE
};

// The first call that succeeds decides which library it is. The others throw.
const Api& Driver(const char* library = "libcuda.so.1");

// Throws, with the driver's own words.
void Check(const char* function, Status status);

#define JAX_RNN_CALL(function, ...) Check(#function, Driver().function(__VA_ARGS__))

}  // namespace jax_rnn::cuda
