// The XLA handlers, which check every buffer, and what Python asks of the device.
#include <climits>
#include <stdexcept>
#include <string>

#include "modules.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jax_rnn::cuda {
namespace {

using Numbers = ffi::Span<const int64_t>;

// What an array has one vector for. As in jax_rnn/_backends/cuda/arrays.py.
enum Extent { kOnce, kBySet, kByRow, kByStep, kByTeam, kExtents };

void Require(bool holds, const std::string& what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  auto value = attributes.get<T>(name);
  if (!value.has_value()) throw std::invalid_argument(std::string("no attribute ") + name);
  return value.value();
}

int Number(const ffi::Dictionary& attributes, const char* name, int least, int most = INT_MAX) {
  const int64_t value = Attribute<int64_t>(attributes, name);
  if (value >= least && value <= most) return value;
  throw std::invalid_argument(std::string(name) + " is out of range: " + std::to_string(value));
}

Kernel KernelOf(const ffi::Dictionary& attributes) {
  return {Attribute<std::string_view>(attributes, "key"),
          Attribute<std::string_view>(attributes, "image"), Number(attributes, "team", 1),
          Number(attributes, "shared_bytes", 0),
          static_cast<Link>(Number(attributes, "link", kAlone, kMail))};
}

void* Checked(size_t number, const ffi::AnyBuffer& buffer, int64_t vectors, int64_t bytes_each,
              int64_t alignment) {
  const auto refuse = [&](const std::string& fault) {
    throw std::invalid_argument("array " + std::to_string(number) + " " + fault);
  };
  const int64_t bytes = buffer.size_bytes();
  if (bytes % vectors || bytes / vectors != bytes_each) {
    refuse("has " + std::to_string(bytes) + " bytes, not " + std::to_string(vectors) + " times " +
           std::to_string(bytes_each));
  }
  if (alignment < 1 || reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment) {
    refuse("is not aligned to " + std::to_string(alignment) + " bytes");
  }
  return buffer.untyped_data();
}

void Execute(Stream stream, const ffi::Dictionary& attributes, ffi::RemainingArgs operands,
             ffi::RemainingRets results) {
  const Kernel kernel = KernelOf(attributes);
  Arguments arguments{};
  arguments.groups = Number(attributes, "groups", 1);
  arguments.rows = Number(attributes, "rows", 1, INT_MAX / arguments.groups);
  arguments.steps = Number(attributes, "steps", 1);
  arguments.time_major = Number(attributes, "time_major", 0, 1);
  arguments.reverse = Number(attributes, "reverse", 0, 1);
  const int sets = Number(attributes, "sets", 1), teams = Number(attributes, "teams", 1);
  Require(arguments.groups % sets == 0, "the sets of weights do not divide the groups");
  arguments.groups_per_set = arguments.groups / sets;

  const int64_t rows = int64_t{arguments.groups} * arguments.rows;
  const int64_t vectors[kExtents] = {1, sets, rows, rows * arguments.steps, teams};
  const auto extents = Attribute<Numbers>(attributes, "extents");
  const auto bytes = Attribute<Numbers>(attributes, "bytes");
  const auto alignments = Attribute<Numbers>(attributes, "alignments");
  const size_t count = operands.size() + results.size();
  Require(results.size() > 0 && count <= kMostArrays && extents.size() == count &&
              bytes.size() == count && alignments.size() == count && extents[count - 1] == kByTeam,
          "the arrays are not those that the kernel takes");
  for (size_t i = 0; i < count; ++i) {
    Require(extents[i] >= 0 && extents[i] < kExtents, "an extent is out of range");
    const ffi::AnyBuffer buffer = i < operands.size()
                                      ? operands.get<ffi::AnyBuffer>(i).value()
                                      : *results.get<ffi::AnyBuffer>(i - operands.size()).value();
    arguments.arrays[i] = Checked(i, buffer, vectors[extents[i]], bytes[i], alignments[i]);
  }
  if (kernel.link == kMail) {
    JAX_RNN_CALL(cuMemsetD32Async, reinterpret_cast<DeviceAddress>(arguments.arrays[count - 1]), 0,
                 teams * bytes[count - 1] / 4, stream);
  }
  Launch(kernel, teams, arguments, stream);
}

template <class Work>
ffi::Error Reporting(Work work) {
  const auto report = [](ffi::ErrorCode code, const std::exception& error) {
    return ffi::Error(code, std::string("jax_rnn's CUDA kernel: ") + error.what());
  };
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return report(ffi::ErrorCode::kInvalidArgument, error);
  } catch (const std::exception& error) {
    return report(ffi::ErrorCode::kInternal, error);
  }
}

// Loading takes a lock of the driver's, which could deadlock once other devices are running.
ffi::Error OnPrepare(ffi::Dictionary attributes, ffi::RemainingArgs, ffi::RemainingRets) {
  return Reporting([&] {
    Context context = nullptr;
    JAX_RNN_CALL(cuCtxGetCurrent, &context);
    if (context) Load(KernelOf(attributes));
  });
}

ffi::Error OnExecute(Stream stream, ffi::Dictionary attributes, ffi::RemainingArgs operands,
                     ffi::RemainingRets results) {
  return Reporting([&] { Execute(stream, attributes, operands, results); });
}

template <class Binding>
auto WithCall(Binding binding) {
  return std::move(binding).Attrs().RemainingArgs().RemainingRets();
}

// XLA runs in a device's primary context.
class PrimaryContext {
 public:
  explicit PrimaryContext(int ordinal) {
    JAX_RNN_CALL(cuDeviceGet, &device_, ordinal);
    JAX_RNN_CALL(cuDevicePrimaryCtxRetain, &context_, device_);
    JAX_RNN_CALL(cuCtxPushCurrent_v2, context_);
  }
  ~PrimaryContext() {
    Driver().cuCtxPopCurrent_v2(&context_);
    Driver().cuDevicePrimaryCtxRelease_v2(device_);
  }

 private:
  int device_;
  Context context_;
};

// What Python calls returns its error's text, which lasts until the thread's next call, or null.
template <class Work>
const char* ErrorOf(Work work) {
  thread_local std::string text;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (text = error.what()).c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cuda_prepare, OnPrepare,
                              WithCall(ffi::Ffi::Bind<ffi::ExecutionStage::kPrepare>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cuda_execute, OnExecute,
                              WithCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>()),
                              {ffi::Traits::kCmdBufferCompatible});
// It is not known that a cooperative launch stays one in XLA's CUDA graphs, so this stays out.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cuda_execute_with_mail, OnExecute,
                              WithCall(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>()));

extern "C" const char* jax_rnn_cuda_open(const char* driver) {
  return ErrorOf([&] { Driver(driver); });
}

extern "C" const char* jax_rnn_cuda_limits(int ordinal, int* limits) {
  return ErrorOf([&] {
    int device;
    JAX_RNN_CALL(cuDeviceGet, &device, ordinal);
    using A = DeviceAttribute;
    for (A attribute : {A::kMajor, A::kMinor, A::kMultiprocessors, A::kMostSharedBytes,
                        A::kClusterLaunch, A::kCooperativeLaunch}) {
      JAX_RNN_CALL(cuDeviceGetAttribute, limits++, attribute, device);
    }
  });
}

extern "C" const char* jax_rnn_cuda_load(int ordinal, const char* key, const char* image,
                                         size_t image_size, int team, int shared_bytes, int link,
                                         int* teams_at_once) {
  return ErrorOf([&] {
    const PrimaryContext context(ordinal);
    const Kernel kernel{key, {image, image_size}, team, shared_bytes, static_cast<Link>(link)};
    *teams_at_once = Load(kernel).teams_at_once;
  });
}

#pragma GCC visibility pop

}  // namespace jax_rnn::cuda
