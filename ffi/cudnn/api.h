// The part of cuDNN 9 and of the CUDA driver that we call, declared here so that the build needs
// no CUDA toolkit. tests/peers compares every line with NVIDIA's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace jax_rnn::cudnn {

enum class Status : int { kSuccess = 0, kNotSupported = 3000, kInternalError = 4000 };
enum class Algorithm : int { kStandard = 0, kPersistStatic = 1, kPersistSmallH = 3 };
enum class Cell : int { kRelu = 0, kTanh = 1, kLstm = 2, kGru = 3 };
enum class BiasMode : int { kDouble = 2 };
enum class Direction : int { kOne = 0, kBoth = 1 };
enum class InputMode : int { kLinear = 0 };
enum class DataType : int { kFloat = 0, kDouble = 1, kHalf = 2, kBfloat16 = 9 };
enum class MathType : int { kDefault = 0, kTensorOp = 1, kFma = 3 };
enum class Layout : int { kTimeMajorUnpacked = 0, kTimeMajorPacked = 1 };
enum class ForwardMode : int { kInference = 0, kTraining = 1 };
enum class GradientMode : int { kAdd = 0 };
enum class DriverStatus : int { kSuccess = 0 };
constexpr uint32_t kPaddedIo = 1;

using Handle = struct OpaqueHandle*;
using Stream = struct OpaqueStream*;
using RnnDescriptor = struct OpaqueRnn*;
using DataDescriptor = struct OpaqueData*;
using TensorDescriptor = struct OpaqueTensor*;
using DropoutDescriptor = struct OpaqueDropout*;
using DeviceAddress = unsigned long long;

#define JAX_RNN_CUDNN_FUNCTIONS(X)                                                                \
  X(cudnnGetVersion, size_t())                                                                    \
  X(cudnnGetErrorString, const char*(Status))                                                     \
  X(cudnnGetLastErrorString, void(char*, size_t))                                                 \
  X(cudnnCreate, Status(Handle*))                                                                 \
  X(cudnnSetStream, Status(Handle, Stream))                                                       \
  X(cudnnCreateTensorDescriptor, Status(TensorDescriptor*))                                       \
  X(cudnnDestroyTensorDescriptor, Status(TensorDescriptor))                                       \
  X(cudnnSetTensorNdDescriptor, Status(TensorDescriptor, DataType, int, const int*, const int*))  \
  X(cudnnGetTensorNdDescriptor, Status(TensorDescriptor, int, DataType*, int*, int*, int*))       \
  X(cudnnCreateDropoutDescriptor, Status(DropoutDescriptor*))                                     \
  X(cudnnDestroyDropoutDescriptor, Status(DropoutDescriptor))                                     \
  X(cudnnSetDropoutDescriptor,                                                                    \
    Status(DropoutDescriptor, Handle, float, void*, size_t, unsigned long long))                  \
  X(cudnnCreateRNNDescriptor, Status(RnnDescriptor*))                                             \
  X(cudnnDestroyRNNDescriptor, Status(RnnDescriptor))                                             \
  X(cudnnSetRNNDescriptor_v8,                                                                     \
    Status(RnnDescriptor, Algorithm, Cell, BiasMode, Direction, InputMode, DataType, DataType,    \
           MathType, int32_t, int32_t, int32_t, int32_t, DropoutDescriptor, uint32_t))            \
  X(cudnnCreateRNNDataDescriptor, Status(DataDescriptor*))                                        \
  X(cudnnDestroyRNNDataDescriptor, Status(DataDescriptor))                                        \
  X(cudnnSetRNNDataDescriptor,                                                                    \
    Status(DataDescriptor, DataType, Layout, int, int, int, const int*, void*))                   \
  X(cudnnGetRNNWeightSpaceSize, Status(Handle, RnnDescriptor, size_t*))                           \
  X(cudnnGetRNNWeightParams, Status(Handle, RnnDescriptor, int32_t, size_t, const void*, int32_t, \
                                    TensorDescriptor, void**, TensorDescriptor, void**))          \
  X(cudnnGetRNNTempSpaceSizes,                                                                    \
    Status(Handle, RnnDescriptor, ForwardMode, DataDescriptor, size_t*, size_t*))                 \
  X(cudnnRNNForward,                                                                              \
    Status(Handle, RnnDescriptor, ForwardMode, const int32_t*, DataDescriptor, const void*,       \
           DataDescriptor, void*, TensorDescriptor, const void*, void*, TensorDescriptor,         \
           const void*, void*, size_t, const void*, size_t, void*, size_t, void*))                \
  X(cudnnRNNBackwardData_v8,                                                                      \
    Status(Handle, RnnDescriptor, const int32_t*, DataDescriptor, const void*, const void*,       \
           DataDescriptor, void*, TensorDescriptor, const void*, const void*, void*,              \
           TensorDescriptor, const void*, const void*, void*, size_t, const void*, size_t, void*, \
           size_t, void*))                                                                        \
  X(cudnnRNNBackwardWeights_v8,                                                                   \
    Status(Handle, RnnDescriptor, GradientMode, const int32_t*, DataDescriptor, const void*,      \
           TensorDescriptor, const void*, DataDescriptor, const void*, size_t, void*, size_t,     \
           void*, size_t, void*))

// The driver, unlike the CUDA runtime, has one name for CUDA 12 and 13.
#define JAX_RNN_DRIVER_FUNCTIONS(X)                                              \
  X(cuGetErrorString, DriverStatus(DriverStatus, const char**))                  \
  X(cuMemcpyDtoHAsync_v2, DriverStatus(void*, DeviceAddress, size_t, Stream))    \
  X(cuMemsetD8Async, DriverStatus(DeviceAddress, unsigned char, size_t, Stream)) \
  X(cuStreamSynchronize, DriverStatus(Stream))

struct Api {
#define JAX_RNN_MEMBER(name, signature) std::add_pointer_t<signature> name;
  JAX_RNN_CUDNN_FUNCTIONS(JAX_RNN_MEMBER)
  JAX_RNN_DRIVER_FUNCTIONS(JAX_RNN_MEMBER)
#undef JAX_RNN_MEMBER
};

// cuDNN declined a valid request, so another algorithm may still serve it.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Loads the two libraries on the first call that succeeds; later calls ignore the names. The
// loader matches a bare name with what is already in memory, which finds the copies JAX loaded.
const Api& Libraries(const char* cudnn = "libcudnn.so.9", const char* driver = "libcuda.so.1");

// Throw, with the library's own text, unless the call succeeded.
void Check(const char* function, Status status);
void Check(const char* function, DriverStatus status);

#define JAX_RNN_CALL(function, ...) Check(#function, Libraries().function(__VA_ARGS__))

}  // namespace jax_rnn::cudnn
