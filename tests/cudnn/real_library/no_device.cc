// Lets the real libcudnn check our calls with no GPU. Everything not defined here is the real one.
//
// The handle is zeroed memory, which cuDNN does not support, so this holds only for the pinned
// version. A call that passes cuDNN's argument checks then fails at its first use of CUDA, and that
// one failure is reported as success.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstdlib>

namespace {

constexpr int kComputeCapabilityField = 27;

cudnnStatus_t ForgiveMissingDriver(cudnnStatus_t status) {
  return status == CUDNN_STATUS_EXECUTION_FAILED_CUDART ? CUDNN_STATUS_SUCCESS : status;
}

}  // namespace

#define REAL(function, ...) \
  ForgiveMissingDriver(     \
      reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))(__VA_ARGS__))

extern "C" {

size_t last_reserve_bytes;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  int* fields = static_cast<int*>(std::calloc(1 << 20, 1));
  fields[kComputeCapabilityField] = 900;  // Or it refuses bfloat16 and the persistent algorithms.
  *handle = reinterpret_cast<cudnnHandle_t>(fields);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t* workspace, size_t* reserve) {
  const cudnnStatus_t status =
      REAL(cudnnGetRNNTempSpaceSizes, handle, rnn, mode, x, workspace, reserve);
  last_reserve_bytes = *reserve;
  return status;
}

cudnnStatus_t cudnnRNNForward(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                              cudnnForwardMode_t mode, const int32_t* lengths,
                              cudnnRNNDataDescriptor_t x_shape, const void* x,
                              cudnnRNNDataDescriptor_t y_shape, void* y,
                              cudnnTensorDescriptor_t h_shape, const void* hx, void* hy,
                              cudnnTensorDescriptor_t c_shape, const void* cx, void* cy,
                              size_t weight_bytes, const void* weights, size_t work_bytes,
                              void* work, size_t reserve_bytes, void* reserve) {
  return REAL(cudnnRNNForward, handle, rnn, mode, lengths, x_shape, x, y_shape, y, h_shape, hx, hy,
              c_shape, cx, cy, weight_bytes, weights, work_bytes, work, reserve_bytes, reserve);
}

cudnnStatus_t cudnnRNNBackwardData_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                      const int32_t* lengths, cudnnRNNDataDescriptor_t y_shape,
                                      const void* y, const void* dy,
                                      cudnnRNNDataDescriptor_t x_shape, void* dx,
                                      cudnnTensorDescriptor_t h_shape, const void* hx,
                                      const void* dhy, void* dhx, cudnnTensorDescriptor_t c_shape,
                                      const void* cx, const void* dcy, void* dcx,
                                      size_t weight_bytes, const void* weights, size_t work_bytes,
                                      void* work, size_t reserve_bytes, void* reserve) {
  return REAL(cudnnRNNBackwardData_v8, handle, rnn, lengths, y_shape, y, dy, x_shape, dx, h_shape,
              hx, dhy, dhx, c_shape, cx, dcy, dcx, weight_bytes, weights, work_bytes, work,
              reserve_bytes, reserve);
}

cudnnStatus_t cudnnRNNBackwardWeights_v8(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         cudnnWgradMode_t mode, const int32_t* lengths,
                                         cudnnRNNDataDescriptor_t x_shape, const void* x,
                                         cudnnTensorDescriptor_t h_shape, const void* hx,
                                         cudnnRNNDataDescriptor_t y_shape, const void* y,
                                         size_t weight_bytes, void* dweights, size_t work_bytes,
                                         void* work, size_t reserve_bytes, void* reserve) {
  return REAL(cudnnRNNBackwardWeights_v8, handle, rnn, mode, lengths, x_shape, x, h_shape, hx,
              y_shape, y, weight_bytes, dweights, work_bytes, work, reserve_bytes, reserve);
}

}  // extern "C"
