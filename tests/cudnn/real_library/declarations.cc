// Compiles only if ffi/cudnn/api.h agrees with NVIDIA's headers in every type and value.
#include <cuda.h>
#include <cudnn.h>

#include "api.h"

namespace ours = jax_rnn::cudnn;

// Rewrites one of our types in NVIDIA's names.
template <class T>
struct Theirs {
  using Type = T;
};
template <class T>
struct Theirs<T*> {
  using Type = typename Theirs<T>::Type*;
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

SAME_TYPE(Status, cudnnStatus_t);
SAME_TYPE(Algorithm, cudnnRNNAlgo_t);
SAME_TYPE(Cell, cudnnRNNMode_t);
SAME_TYPE(BiasMode, cudnnRNNBiasMode_t);
SAME_TYPE(Direction, cudnnDirectionMode_t);
SAME_TYPE(InputMode, cudnnRNNInputMode_t);
SAME_TYPE(DataType, cudnnDataType_t);
SAME_TYPE(MathType, cudnnMathType_t);
SAME_TYPE(Layout, cudnnRNNDataLayout_t);
SAME_TYPE(ForwardMode, cudnnForwardMode_t);
SAME_TYPE(GradientMode, cudnnWgradMode_t);
SAME_TYPE(DriverStatus, CUresult);
SAME_TYPE(Handle, cudnnHandle_t);
SAME_TYPE(Stream, cudaStream_t);
SAME_TYPE(RnnDescriptor, cudnnRNNDescriptor_t);
SAME_TYPE(DataDescriptor, cudnnRNNDataDescriptor_t);
SAME_TYPE(TensorDescriptor, cudnnTensorDescriptor_t);
SAME_TYPE(DropoutDescriptor, cudnnDropoutDescriptor_t);

#define SAME_FUNCTION(name, signature) \
  static_assert(std::is_same_v<Theirs<decltype(ours::Api::name)>::Type, decltype(&::name)>, #name);

JAX_RNN_CUDNN_FUNCTIONS(SAME_FUNCTION)
JAX_RNN_DRIVER_FUNCTIONS(SAME_FUNCTION)

// cuda.h renames functions whose arguments have changed, while we load them by name.
#define EXPANDED(name) #name
#define NOT_RENAMED(name, signature) static_assert(sizeof #name == sizeof EXPANDED(name), #name);

JAX_RNN_DRIVER_FUNCTIONS(NOT_RENAMED)

#define SAME_VALUE(our, their) \
  static_assert(static_cast<Theirs<decltype(ours::our)>::Type>(ours::our) == their, #their)

SAME_VALUE(Status::kSuccess, CUDNN_STATUS_SUCCESS);
SAME_VALUE(Status::kNotSupported, CUDNN_STATUS_NOT_SUPPORTED);
SAME_VALUE(Status::kInternalError, CUDNN_STATUS_INTERNAL_ERROR);
SAME_VALUE(Algorithm::kStandard, CUDNN_RNN_ALGO_STANDARD);
SAME_VALUE(Algorithm::kPersistStatic, CUDNN_RNN_ALGO_PERSIST_STATIC);
SAME_VALUE(Algorithm::kPersistSmallH, CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H);
SAME_VALUE(Cell::kRelu, CUDNN_RNN_RELU);
SAME_VALUE(Cell::kTanh, CUDNN_RNN_TANH);
SAME_VALUE(Cell::kLstm, CUDNN_LSTM);
SAME_VALUE(Cell::kGru, CUDNN_GRU);
SAME_VALUE(BiasMode::kDouble, CUDNN_RNN_DOUBLE_BIAS);
SAME_VALUE(Direction::kOne, CUDNN_UNIDIRECTIONAL);
SAME_VALUE(Direction::kBoth, CUDNN_BIDIRECTIONAL);
SAME_VALUE(InputMode::kLinear, CUDNN_LINEAR_INPUT);
SAME_VALUE(DataType::kFloat, CUDNN_DATA_FLOAT);
SAME_VALUE(DataType::kDouble, CUDNN_DATA_DOUBLE);
SAME_VALUE(DataType::kHalf, CUDNN_DATA_HALF);
SAME_VALUE(DataType::kBfloat16, CUDNN_DATA_BFLOAT16);
SAME_VALUE(MathType::kDefault, CUDNN_DEFAULT_MATH);
SAME_VALUE(MathType::kTensorOp, CUDNN_TENSOR_OP_MATH);
SAME_VALUE(MathType::kFma, CUDNN_FMA_MATH);
SAME_VALUE(Layout::kTimeMajorUnpacked, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED);
SAME_VALUE(Layout::kTimeMajorPacked, CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED);
SAME_VALUE(ForwardMode::kInference, CUDNN_FWD_MODE_INFERENCE);
SAME_VALUE(ForwardMode::kTraining, CUDNN_FWD_MODE_TRAINING);
SAME_VALUE(GradientMode::kAdd, CUDNN_WGRAD_MODE_ADD);
SAME_VALUE(DriverStatus::kSuccess, CUDA_SUCCESS);
SAME_VALUE(kPaddedIo, CUDNN_RNN_PADDED_IO_ENABLED);
