// A stand-in for libcudnn on host memory. It shares no declaration with the code under test, and
// refuses whatever the real library is known to refuse.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <string>

#include "recurrence.h"

namespace stand_in {

enum Status { kSuccess = 0, kBadParam = 2000, kNotSupported = 3000, kExecutionFailed = 5000 };
enum Stage { kAfterForward = 0x1357, kAfterBackwardData };

thread_local std::string last_error;

#define REQUIRE(status, condition) \
  if (!(condition)) return last_error = "failed: " #condition, status
#define PROPAGATE(call) \
  if (const int status = call) return status

struct Handle {
  void* stream = nullptr;
  std::atomic<int> users{0};
};

struct Use {
  explicit Use(Handle* handle) : handle(handle), alone(++handle->users == 1) {}
  ~Use() { --handle->users; }
  Handle* handle;
  bool alone;
};

struct Tensor {
  int type;
  int shape[3];
};

// The start of the reserve, by which the backward calls tell a wrong or used one.
struct Header {
  size_t stage, algorithm, tokens, token;
};
constexpr size_t kHeaderBytes = 320;

Header HeaderFor(Stage stage, const Rnn& rnn, const Sequences& x) {
  return {stage, static_cast<size_t>(rnn.algorithm), x.tokens(), rnn.token()};
}
char* Body(void* reserve) { return static_cast<char*>(reserve) + kHeaderBytes; }

size_t WeightBytes(const Rnn& rnn) { return rnn.weights() * Bytes(rnn.type); }
size_t WorkspaceBytes(const Rnn& rnn, const Sequences& x) {
  return Bytes(rnn.type) * x.tokens() * rnn.token();
}
size_t ReserveBytes(const Rnn& rnn, const Sequences& x) {
  const bool large =
      stand_in_get("large_reserve") || (rnn.algorithm && stand_in_get("large_persistent_reserve"));
  return WorkspaceBytes(rnn, x) + kHeaderBytes + (large << 20);
}

bool Ragged(const Sequences& x) { return x.tokens() != x.steps * x.lengths.size(); }

bool Describes(const Tensor& tensor, const Rnn& rnn, const Sequences& x, size_t width) {
  const size_t shape[] = {rnn.cells(), x.lengths.size(), width};
  return tensor.type == rnn.type && std::equal(shape, shape + 3, tensor.shape);
}

int CheckCall(const Use& use, const Rnn& rnn, const int* device_lengths, const Sequences& x,
              const Sequences& y, const Tensor& h, size_t weight_bytes, size_t work_bytes,
              void* work) {
  REQUIRE(kBadParam, use.alone && use.handle->stream);
  REQUIRE(kBadParam, x.type == rnn.type && y.type == rnn.type);
  REQUIRE(kBadParam, x.width == rnn.input && y.width == rnn.output());
  REQUIRE(kBadParam, x.steps == y.steps && x.lengths == y.lengths);
  // Stricter than the real library, as its documentation is.
  REQUIRE(kBadParam, x.packed == y.packed && (rnn.padded || x.packed));
  REQUIRE(kNotSupported, !(rnn.algorithm && Ragged(x)));
  REQUIRE(kBadParam, std::count(x.lengths.begin(), x.lengths.end(), 0) == 0);
  REQUIRE(kBadParam,
          !device_lengths || std::equal(x.lengths.begin(), x.lengths.end(), device_lengths));
  REQUIRE(kBadParam, Describes(h, rnn, x, rnn.carry));
  REQUIRE(kBadParam, weight_bytes >= WeightBytes(rnn));
  REQUIRE(kBadParam, work && work_bytes >= WorkspaceBytes(rnn, x));
  return kSuccess;
}

int CheckReserve(Stage stage, const Rnn& rnn, const Sequences& x, size_t bytes, void* reserve) {
  REQUIRE(kNotSupported, !(rnn.algorithm && stand_in_get("refuse_persistent_backward")));
  REQUIRE(kBadParam, reserve && bytes >= ReserveBytes(rnn, x));
  const Header expected = HeaderFor(stage, rnn, x);
  const bool reserve_is_from_the_previous_stage = !std::memcmp(reserve, &expected, sizeof expected);
  REQUIRE(kBadParam, reserve_is_from_the_previous_stage);
  return kSuccess;
}

void Stamp(Stage stage, const Rnn& rnn, const Sequences& x, void* reserve) {
  const Header header = HeaderFor(stage, rnn, x);
  std::memcpy(reserve, &header, sizeof header);
}

#define DESCRIPTOR(name, Type)                           \
  int cudnnCreate##name##Descriptor(Type** descriptor) { \
    stand_in_count("descriptors_made");                  \
    *descriptor = new Type();                            \
    return kSuccess;                                     \
  }                                                      \
  int cudnnDestroy##name##Descriptor(Type* descriptor) { \
    stand_in_count("descriptors_destroyed");             \
    delete descriptor;                                   \
    return kSuccess;                                     \
  }

extern "C" {

DESCRIPTOR(Tensor, Tensor)
DESCRIPTOR(Dropout, int)
DESCRIPTOR(RNN, Rnn)
DESCRIPTOR(RNNData, Sequences)

size_t cudnnGetVersion() { return 92900; }

const char* cudnnGetErrorString(int status) {
  return status == kBadParam       ? "CUDNN_STATUS_BAD_PARAM"
         : status == kNotSupported ? "CUDNN_STATUS_NOT_SUPPORTED"
                                   : "CUDNN_STATUS_EXECUTION_FAILED";
}

void cudnnGetLastErrorString(char* message, size_t size) {
  std::snprintf(message, size, "%s", last_error.c_str());
  last_error.clear();
}

int cudnnCreate(Handle** handle) {
  stand_in_count("handles");
  *handle = new Handle;
  return kSuccess;
}

int cudnnSetStream(Handle* handle, void* stream) {
  handle->stream = stream;
  return kSuccess;
}

int cudnnSetTensorNdDescriptor(Tensor* tensor, int type, int rank, const int* shape,
                               const int* strides) {
  REQUIRE(kBadParam, rank == 3 && shape[0] > 0 && shape[1] > 0 && shape[2] > 0);
  REQUIRE(kBadParam,
          strides[0] == shape[1] * shape[2] && strides[1] == shape[2] && strides[2] == 1);
  *tensor = {type, {shape[0], shape[1], shape[2]}};
  return kSuccess;
}

int cudnnGetTensorNdDescriptor(Tensor* tensor, int capacity, int* type, int* rank, int* shape,
                               int* strides) {
  REQUIRE(kBadParam, capacity >= 3);
  *type = tensor->type;
  *rank = 3;
  std::copy_n(tensor->shape, 3, shape);
  std::copy_n(std::vector{shape[1] * shape[2], shape[2], 1}.begin(), 3, strides);
  return kSuccess;
}

int cudnnSetDropoutDescriptor(int*, Handle* handle, float rate, void*, size_t, unsigned long long) {
  REQUIRE(kBadParam, handle && rate == 0);
  return kSuccess;
}

int cudnnSetRNNDescriptor_v8(Rnn* rnn, int algorithm, int cell, int bias_mode, int direction,
                             int input_mode, int type, int precision, int math, int input,
                             int hidden, int carry, int layers, int*, uint32_t flags) {
  REQUIRE(kBadParam, algorithm == 0 || algorithm == 1 || algorithm == 3);
  REQUIRE(kBadParam, cell >= kRelu && cell <= kGru && bias_mode == 2 && input_mode == 0);
  REQUIRE(kBadParam, input > 0 && hidden > 0 && carry > 0 && layers > 0);
  REQUIRE(kBadParam, direction == 0 || direction == 1);
  REQUIRE(kNotSupported, precision == (type == kDouble ? kDouble : kFloat));
  REQUIRE(kNotSupported, carry == hidden || (carry < hidden && cell == kLstm && algorithm == 0));
  REQUIRE(kNotSupported, type != kDouble || algorithm == 0);
  *rnn = {algorithm,     cell,           type,
          math,          size_t(input),  size_t(hidden),
          size_t(carry), size_t(layers), size_t(direction + 1),
          flags == 1};
  return kSuccess;
}

int cudnnSetRNNDataDescriptor(Sequences* data, int type, int layout, int steps, int batch,
                              int width, const int* lengths, void* fill) {
  REQUIRE(kBadParam,
          (layout == 0 || layout == 1) && steps > 0 && batch > 0 && width > 0 && lengths);
  REQUIRE(kNotSupported, steps <= 65535);
  for (int b = 0; b < batch; ++b) REQUIRE(kBadParam, lengths[b] >= 0 && lengths[b] <= steps);
  *data = {type,
           size_t(steps),
           size_t(width),
           {lengths, lengths + batch},
           fill ? Array(fill, type).Read(0, 1)[0] : NAN,
           layout == 1};
  // Only full rows lie the same when packed, and the stand-in reads no others.
  REQUIRE(kBadParam, !data->packed || !Ragged(*data));
  return kSuccess;
}

int cudnnGetRNNWeightSpaceSize(Handle* handle, Rnn* rnn, size_t* bytes) {
  REQUIRE(kBadParam, handle);
  *bytes = WeightBytes(*rnn) + stand_in_get("pad_weights");
  return kSuccess;
}

int cudnnGetRNNWeightParams(Handle* handle, Rnn* rnn, int p, size_t bytes, char* weights, int id,
                            Tensor* matrix, void** matrix_address, Tensor* bias,
                            void** bias_address) {
  const int gates = rnn->gates(), H = rnn->hidden;
  REQUIRE(kBadParam, handle && bytes >= WeightBytes(*rnn) && p >= 0 && size_t(p) < rnn->cells());
  REQUIRE(kBadParam, id >= 0 && id < 2 * gates + rnn->projects());
  stand_in_count("layout_queries");
  const auto address = [&](size_t offset) { return weights + offset * Bytes(rnn->type); };
  if (id == 2 * gates) {
    *matrix = {rnn->type, {1, int(rnn->carry), H}};
    *matrix_address = address(rnn->w_hr(p));
    *bias_address = nullptr;
    return kSuccess;
  }
  const int width = id < gates ? rnn->width(p) : rnn->carry;
  *matrix = {rnn->type, {1, H, width}};
  *matrix_address = address((id < gates ? rnn->w_ih(p) : rnn->w_hh(p)) + id % gates * H * width);
  *bias = {rnn->type, {1, H, 1}};
  *bias_address = address(rnn->b_ih(p) + (id ^ stand_in_get("move_biases")) * H);
  return kSuccess;
}

int cudnnGetRNNTempSpaceSizes(Handle* handle, Rnn* rnn, int training, Sequences* x,
                              size_t* workspace, size_t* reserve) {
  REQUIRE(kBadParam, handle);
  REQUIRE(kNotSupported, !(rnn->algorithm && stand_in_get("refuse_persistent_query")));
  *workspace = WorkspaceBytes(*rnn, *x);
  *reserve = training ? ReserveBytes(*rnn, *x) : 0;
  return kSuccess;
}

int cudnnRNNForward(Handle* handle, Rnn* rnn, int training, const int* lengths, Sequences* x_shape,
                    void* x, Sequences* y_shape, void* y, Tensor* h_shape, void* hx, void* hy,
                    Tensor* c_shape, void* cx, void* cy, size_t weight_bytes, void* weights,
                    size_t work_bytes, void* work, size_t reserve_bytes, void* reserve) {
  const Use use(handle);
  PROPAGATE(
      CheckCall(use, *rnn, lengths, *x_shape, *y_shape, *h_shape, weight_bytes, work_bytes, work));
  REQUIRE(kBadParam, Describes(*c_shape, *rnn, *x_shape, rnn->hidden));
  REQUIRE(kBadParam, training ? reserve && reserve_bytes >= ReserveBytes(*rnn, *x_shape)
                              : !reserve && !reserve_bytes);
  REQUIRE(kNotSupported, !(rnn->algorithm && stand_in_get("refuse_persistent_forward")));
  REQUIRE(kExecutionFailed, !stand_in_get("fail_forward"));
  const bool fail_once = stand_in_get("fail_forward_once");
  if (fail_once) stand_in_set("fail_forward_once", 0);
  REQUIRE(kExecutionFailed, !fail_once);
  stand_in_count(training ? "training_calls" : "inference_calls");
  stand_in_set("last_algorithm", rnn->algorithm);
  stand_in_set("last_packed", x_shape->packed);
  stand_in_set("last_math", rnn->math);
  stand_in_set("last_weights", reinterpret_cast<intptr_t>(weights));

  const int type = rnn->type;
  Vector w = Array(weights, type).Read(0, rnn->weights());
  if (rnn->algorithm && stand_in_get("wrong_persistent")) std::reverse(w.begin(), w.end());
  Recurrence(*rnn, *x_shape, x, y, hx, training ? Body(reserve) : work)
      .Forward(w, {cx, type}, {hy, type}, {cy, type}, y_shape->fill);
  if (training) Stamp(kAfterForward, *rnn, *x_shape, reserve);
  return kSuccess;
}

int cudnnRNNBackwardData_v8(Handle* handle, Rnn* rnn, const int* lengths, Sequences* y_shape,
                            void* y, void* dy, Sequences* x_shape, void* dx, Tensor* h_shape,
                            void* hx, void* dhy, void* dhx, Tensor* c_shape, void* cx, void* dcy,
                            void* dcx, size_t weight_bytes, void* weights, size_t work_bytes,
                            void* work, size_t reserve_bytes, void* reserve) {
  const Use use(handle);
  PROPAGATE(
      CheckCall(use, *rnn, lengths, *x_shape, *y_shape, *h_shape, weight_bytes, work_bytes, work));
  REQUIRE(kBadParam, y && dy && dx && Describes(*c_shape, *rnn, *x_shape, rnn->hidden));
  PROPAGATE(CheckReserve(kAfterForward, *rnn, *x_shape, reserve_bytes, reserve));
  stand_in_count("backward_data_calls");

  const int type = rnn->type;
  Recurrence(*rnn, *x_shape, nullptr, y, hx, Body(reserve))
      .BackwardData(Array(weights, type).Read(0, rnn->weights()), {cx, type}, {dy, type},
                    {dhy, type}, {dcy, type}, {dx, type}, {dhx, type}, {dcx, type});
  Stamp(kAfterBackwardData, *rnn, *x_shape, reserve);
  return kSuccess;
}

int cudnnRNNBackwardWeights_v8(Handle* handle, Rnn* rnn, int mode, const int* lengths,
                               Sequences* x_shape, void* x, Tensor* h_shape, void* hx,
                               Sequences* y_shape, void* y, size_t weight_bytes, void* dweights,
                               size_t work_bytes, void* work, size_t reserve_bytes, void* reserve) {
  const Use use(handle);
  PROPAGATE(
      CheckCall(use, *rnn, lengths, *x_shape, *y_shape, *h_shape, weight_bytes, work_bytes, work));
  REQUIRE(kNotSupported, mode == 0);
  PROPAGATE(CheckReserve(kAfterBackwardData, *rnn, *x_shape, reserve_bytes, reserve));
  stand_in_count("backward_weights_calls");

  const Array gradient(dweights, rnn->type);
  Vector dw = gradient.Read(0, rnn->weights());
  Recurrence(*rnn, *x_shape, x, y, hx, Body(reserve)).AddWeightGradients(dw);
  if (stand_in_get("halve_weight_gradients")) {
    for (double& value : dw) value /= 2;
  }
  gradient.Write(0, dw);
  return kSuccess;
}

}  // extern "C"
}  // namespace stand_in
