// The XLA binding. Buffers in brackets are present for an LSTM (c), a ragged batch (lengths),
// training (reserve) or when wanted (dw).
//
//   forward:   x w h [c] [lengths]                        -> y h [c] [reserve]
//   backward:  x w h [c] [lengths] y dy dh [dc] reserve   -> reserve dx dh [dc] [dw]
//
// The backward pass overwrites the reserve, so its operand and result must be aliased.
#include <algorithm>
#include <climits>
#include <cstdio>
#include <initializer_list>
#include <string>

#include "passes.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jax_rnn::cudnn {

struct Options {
  int32_t cell, algorithm, hidden_size, carry_size, layers, directions;
  bool allow_tf32, ragged;
};

}  // namespace jax_rnn::cudnn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_rnn::cudnn::Options, ffi::StructMember<int32_t>("cell"),
                                      ffi::StructMember<int32_t>("algorithm"),
                                      ffi::StructMember<int32_t>("hidden_size"),
                                      ffi::StructMember<int32_t>("carry_size"),
                                      ffi::StructMember<int32_t>("layers"),
                                      ffi::StructMember<int32_t>("directions"),
                                      ffi::StructMember<bool>("allow_tf32"),
                                      ffi::StructMember<bool>("ragged"));

namespace jax_rnn::cudnn {
namespace {

constexpr int64_t kAnySize = -1;

void Require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

ffi::AnyBuffer Unwrap(ffi::AnyBuffer buffer) { return buffer; }
ffi::AnyBuffer Unwrap(ffi::Result<ffi::AnyBuffer> result) { return *result; }

// Hands out operands or results in order, each checked for type and shape.
template <class Buffers>
class Cursor {
 public:
  explicit Cursor(Buffers buffers) : buffers_(buffers) {}

  bool done() const { return next_ == buffers_.size(); }

  ffi::AnyBuffer Peek(const char* name) const {
    auto buffer = buffers_.template get<ffi::AnyBuffer>(next_);
    if (!buffer.has_value()) throw std::invalid_argument(std::string(name) + " is missing");
    return Unwrap(*buffer);
  }

  Memory Take(const char* name, ffi::DataType type, std::initializer_list<int64_t> shape) {
    const ffi::AnyBuffer buffer = Peek(name);
    const auto actual = buffer.dimensions();
    const auto matches = [](int64_t want, int64_t got) { return want == kAnySize || want == got; };
    if (buffer.element_type() != type ||
        !std::equal(shape.begin(), shape.end(), actual.begin(), actual.end(), matches)) {
      throw std::invalid_argument(std::string(name) + " has the wrong type or shape");
    }
    ++next_;
    return {buffer.untyped_data(), buffer.size_bytes()};
  }

 private:
  Buffers buffers_;
  size_t next_ = 0;
};

DataType ToCudnn(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return DataType::kHalf;
    case ffi::BF16:
      return DataType::kBfloat16;
    case ffi::F32:
      return DataType::kFloat;
    case ffi::F64:
      return DataType::kDouble;
    default:
      throw std::invalid_argument("x is not float16, bfloat16, float32 or float64");
  }
}

// The buffers of one call, with the leading operands, which both passes share, already read.
struct Call {
  Call(ffi::RemainingArgs args, ffi::RemainingRets rets, const Options& options)
      : operands(args), results(rets) {
    const ffi::AnyBuffer x = operands.Peek("x");
    const auto shape = x.dimensions();
    Require(shape.size() == 3 && x.element_count() > 0 && x.element_count() <= INT_MAX,
            "x must have rank 3 and from 1 to 2^31 - 1 elements");
    type = x.element_type();
    problem.steps = static_cast<int>(shape[0]);
    problem.batch = static_cast<int>(shape[1]);
    problem.algorithm = static_cast<Algorithm>(options.algorithm);
    problem.network = {static_cast<Cell>(options.cell),
                       ToCudnn(type),
                       options.allow_tf32,
                       static_cast<int>(shape[2]),
                       options.hidden_size,
                       options.carry_size,
                       options.layers,
                       options.directions};

    Inputs& inputs = problem.inputs;
    inputs.x = TakeX(operands, "x");
    const Memory weights = operands.Take("w", type, {kAnySize});  // Plan checks the size.
    inputs.weights = weights.data;
    inputs.weight_bytes = weights.bytes;
    inputs.h = TakeH(operands, "h");
    inputs.c = TakeC(operands, "c");
    if (options.ragged) {
      inputs.lengths =
          static_cast<int32_t*>(operands.Take("lengths", ffi::S32, {problem.batch}).data);
    }
  }

  template <class From>
  void* TakeX(From& from, const char* name) const {
    return from.Take(name, type, {problem.steps, problem.batch, problem.network.input_size}).data;
  }
  template <class From>
  void* TakeY(From& from, const char* name) const {
    return from.Take(name, type, {problem.steps, problem.batch, problem.network.output_size()})
        .data;
  }
  template <class From>
  void* TakeH(From& from, const char* name) const {
    const Network& network = problem.network;
    return from.Take(name, type, {network.cells(), problem.batch, network.carry_size}).data;
  }
  template <class From>
  void* TakeC(From& from, const char* name) const {
    const Network& network = problem.network;
    if (network.cell != Cell::kLstm) return nullptr;
    return from.Take(name, type, {network.cells(), problem.batch, network.hidden_size}).data;
  }
  template <class From>
  Memory TakeReserve(From& from) const {
    return from.Take("reserve", ffi::U8, {problem.batch, kAnySize});
  }
  void Finish() const { Require(operands.done() && results.done(), "there are too many buffers"); }

  Cursor<ffi::RemainingArgs> operands;
  Cursor<ffi::RemainingRets> results;
  ffi::DataType type;
  Problem problem{};
};

// Braced lists are evaluated left to right, which the cursors rely on.
void RunForward(const Device& device, Call& call) {
  auto& results = call.results;
  const Outputs outputs{call.TakeY(results, "y"), call.TakeH(results, "final h"),
                        call.TakeC(results, "final c")};
  const Memory reserve = results.done() ? Memory() : call.TakeReserve(results);
  call.Finish();
  Forward(device, call.problem, outputs, reserve);
}

void RunBackward(const Device& device, Call& call) {
  auto& operands = call.operands;
  auto& results = call.results;
  const void* y = call.TakeY(operands, "y");
  const Cotangents cotangents{call.TakeY(operands, "dy"), call.TakeH(operands, "final dh"),
                              call.TakeC(operands, "final dc")};
  const Memory reserve = call.TakeReserve(operands);
  Require(call.TakeReserve(results).data == reserve.data, "the reserve must be aliased");
  Gradients gradients{call.TakeX(results, "dx"), call.TakeH(results, "dh"),
                      call.TakeC(results, "dc"), nullptr};
  if (!results.done()) {
    const int64_t size = call.problem.inputs.weight_bytes / call.problem.network.element_bytes();
    gradients.weights = results.Take("dw", call.type, {size}).data;
  }
  call.Finish();
  Backward(device, call.problem, y, cotangents, gradients, reserve);
}

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <void (*Run)(const Device&, Call&)>
ffi::Error Handler(Stream stream, int32_t ordinal, ffi::ScratchAllocator scratch,
                   ffi::RemainingArgs args, ffi::RemainingRets rets, Options options) {
  const auto allocate = [&](size_t bytes) -> Memory {
    // XLA refuses to be asked for more than 16, though its pool aligns to 256.
    if (const auto data = scratch.Allocate(bytes, 16)) return {*data, bytes};
    throw OutOfMemory("out of device memory for " + std::to_string(bytes) +
                      " bytes of cuDNN workspace. Use a smaller batch or `checkpoint_every`.");
  };
  const auto report = [](ffi::ErrorCode code, const std::exception& error) {
    return ffi::Error(code, std::string("jax_rnn: ") + error.what());
  };
  try {
    Call call(args, rets, options);
    Run({ordinal, stream, allocate}, call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return report(ffi::ErrorCode::kInvalidArgument, error);
  } catch (const Unsupported& error) {
    return report(ffi::ErrorCode::kUnimplemented, error);
  } catch (const OutOfMemory& error) {
    return report(ffi::ErrorCode::kResourceExhausted, error);
  } catch (const std::exception& error) {
    return report(ffi::ErrorCode::kInternal, error);
  }
}

// Not marked as fit for CUDA graphs: the handlers allocate, and wait when there are lengths.
auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<Stream>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::ScratchAllocator>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs<Options>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cudnn_forward, Handler<RunForward>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cudnn_backward, Handler<RunBackward>, Binding());

// Loads cuDNN and the driver. Returns cuDNN's version, or 0 with the reason in `error`.
extern "C" size_t jax_rnn_cudnn_open(const char* cudnn, const char* driver, char* error,
                                     size_t error_size) {
  try {
    return Libraries(cudnn, driver).cudnnGetVersion();
  } catch (const std::exception& failure) {
    std::snprintf(error, error_size, "%s", failure.what());
    return 0;
  }
}

extern "C" void jax_rnn_cudnn_fallbacks(int64_t* to_standard, int64_t* repeated_forward) {
  *to_standard = fallbacks.to_standard;
  *repeated_forward = fallbacks.repeated_forward;
}

extern "C" void jax_rnn_cudnn_last_fallback(char* reason, size_t size) {
  std::snprintf(reason, size, "%s", fallbacks.LastReason().c_str());
}

#pragma GCC visibility pop

}  // namespace jax_rnn::cudnn
