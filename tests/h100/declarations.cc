// Compiles only if ffi/cuda/driver.h agrees with NVIDIA's header in every type and value.
#include <cuda.h>

#include <type_traits>

#include "driver.h"

namespace ours = jax_rnn::cuda;

// Rewrites one of our types in NVIDIA's names.
template <class T>
struct Theirs {
  using Type = T;
};
template <class T>
struct Theirs<T*> {
  using Type = typename Theirs<T>::Type*;
};
template <class T>
struct Theirs<const T> {
  using Type = const typename Theirs<T>::Type;
};
template <class Result, class... Arguments>
struct Theirs<Result(Arguments...)> {
  using Type = typename Theirs<Result>::Type(typename Theirs<Arguments>::Type...);
};

#define SAME_TYPE(our, their)                        \
  static_assert(sizeof(ours::our) == sizeof(their)); \
  template <>                                        \
  struct Theirs<ours::our> {                         \
    using Type = their;                              \
  }
#define SAME_VALUE(our, their) static_assert(static_cast<int>(ours::our) == their, #their)
#define SAME_PLACE(type, our, their) \
  static_assert(offsetof(ours::type, our) == offsetof(Theirs<ours::type>::Type, their), #their)

SAME_TYPE(Status, CUresult);
SAME_TYPE(DeviceAttribute, CUdevice_attribute);
SAME_TYPE(FunctionAttribute, CUfunction_attribute);
SAME_TYPE(LaunchOption, CUlaunchAttributeID);
SAME_TYPE(Context, CUcontext);
SAME_TYPE(Module, CUmodule);
SAME_TYPE(Function, CUfunction);
SAME_TYPE(Stream, CUstream);
SAME_TYPE(LaunchAttribute, CUlaunchAttribute);
SAME_TYPE(LaunchConfig, CUlaunchConfig);

SAME_VALUE(Status::kSuccess, CUDA_SUCCESS);
SAME_VALUE(DeviceAttribute::kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME_VALUE(DeviceAttribute::kMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME_VALUE(DeviceAttribute::kMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME_VALUE(DeviceAttribute::kCooperativeLaunch, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
SAME_VALUE(DeviceAttribute::kMostSharedBytes,
           CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME_VALUE(DeviceAttribute::kClusterLaunch, CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH);
SAME_VALUE(FunctionAttribute::kMostSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME_VALUE(FunctionAttribute::kLargeClusters, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
SAME_VALUE(LaunchOption::kCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
SAME_VALUE(LaunchOption::kClusterSize, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);

SAME_PLACE(LaunchAttribute, value, value.cooperative);
SAME_PLACE(LaunchAttribute, value[2], value.clusterDim.z);
SAME_PLACE(LaunchConfig, grid, gridDimX);
SAME_PLACE(LaunchConfig, block, blockDimX);
SAME_PLACE(LaunchConfig, shared_bytes, sharedMemBytes);
SAME_PLACE(LaunchConfig, stream, hStream);
SAME_PLACE(LaunchConfig, attributes, attrs);
SAME_PLACE(LaunchConfig, attribute_count, numAttrs);

// cuda.h turns a name that has a newer version into that one's.
#define TEXT(name) #name
#define SAME_FUNCTION(function, signature)                                    \
  static_assert(__builtin_strcmp(TEXT(function), #function) == 0, #function); \
  static_assert(std::is_same_v<Theirs<signatures::function>::Type, decltype(function)>, #function);

namespace signatures {
using namespace ours;
#define NAME_SIGNATURE(function, signature) using function = signature;
JAX_RNN_CUDA_FUNCTIONS(NAME_SIGNATURE)
}  // namespace signatures

JAX_RNN_CUDA_FUNCTIONS(SAME_FUNCTION)
