// The XLA handlers of `matrix_scan`, which check every buffer.
//
// The arguments are those of `MatrixArrays`, then the mask and the restarts. An array that the call
// lacks has a last size of 0. The backward pass also takes the cotangents of `MatrixResults`.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "../handlers.h"
#include "job.h"

namespace jax_rnn {
namespace {

namespace ffi = xla::ffi;

using Sizes = std::initializer_list<int64_t>;

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

ffi::AnyBuffer Buffer(const ffi::RemainingArgs& arguments, size_t index) {
  const auto buffer = arguments.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "an argument is missing");
  return *buffer;
}

ffi::AnyBuffer Buffer(const ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "a result is missing");
  return *buffer.value();
}

int64_t SizeOf(const ffi::AnyBuffer& buffer, size_t axis) {
  Require(axis < buffer.dimensions().size(), "a buffer has the wrong rank");
  return buffer.dimensions()[axis];
}

void* Data(const char* name, const ffi::AnyBuffer& buffer, ffi::DataType type, Sizes sizes) {
  const auto actual = buffer.dimensions();
  if (buffer.element_type() != type ||
      !std::equal(sizes.begin(), sizes.end(), actual.begin(), actual.end())) {
    throw std::invalid_argument(std::string(name) + " has the wrong shape or type");
  }
  return buffer.untyped_data();
}

float* AtEachStep(const char* name, const ffi::AnyBuffer& buffer, const MatrixJob& job,
                  int64_t heads, int64_t size) {
  const int64_t first = job.time_major ? job.steps : job.rows;
  const int64_t second = job.time_major ? job.rows : job.steps;
  return static_cast<float*>(Data(name, buffer, ffi::DataType::F32, {first, second, heads, size}));
}

float* States(const ffi::AnyBuffer& buffer, const MatrixJob& job) {
  return static_cast<float*>(Data("a state", buffer, ffi::DataType::F32,
                                  {job.rows, job.heads, job.key_size, job.value_size}));
}

const bool* Flags(const char* name, const ffi::AnyBuffer& buffer, const MatrixJob& job) {
  if (SizeOf(buffer, 1) == 0) return nullptr;
  return static_cast<bool*>(Data(name, buffer, ffi::DataType::PRED, {job.rows, job.steps}));
}

template <class Float, class Buffers>
MatrixArrays<Float> Arrays(const Buffers& buffers, const MatrixJob& job, int64_t key_heads) {
  return {AtEachStep("query", Buffer(buffers, 0), job, key_heads, job.key_size),
          AtEachStep("key", Buffer(buffers, 1), job, key_heads, job.key_size),
          AtEachStep("value", Buffer(buffers, 2), job, job.heads, job.value_size),
          AtEachStep("log_decay", Buffer(buffers, 3), job, job.heads, job.decays),
          AtEachStep("beta", Buffer(buffers, 4), job, job.heads, job.has_beta),
          States(Buffer(buffers, 5), job)};
}

template <class Float, class Buffers>
MatrixResults<Float> Results(const Buffers& buffers, size_t first, const MatrixJob& job) {
  return {States(Buffer(buffers, first), job),
          AtEachStep("outputs", Buffer(buffers, first + 1), job, job.heads, job.value_size)};
}

MatrixJob ReadJob(const ffi::RemainingArgs& arguments, bool time_major, bool reverse) {
  const ffi::AnyBuffer key = Buffer(arguments, 1), value = Buffer(arguments, 2);
  MatrixJob job = {};
  job.time_major = time_major;
  job.reverse = reverse;
  job.rows = SizeOf(value, time_major ? 1 : 0);
  job.steps = SizeOf(value, time_major ? 0 : 1);
  job.heads = SizeOf(value, 2);
  job.value_size = SizeOf(value, 3);
  job.key_heads = SizeOf(key, 2);
  job.key_size = SizeOf(key, 3);
  job.decays = SizeOf(Buffer(arguments, 3), 3);
  job.has_beta = SizeOf(Buffer(arguments, 4), 3) > 0;
  Require(key.element_count() > 0 && value.element_count() > 0, "no size may be 0");
  Require(job.steps <= INT32_MAX, "there are too many steps");
  Require(job.heads % job.key_heads == 0, "the key's heads must divide the value's");
  Require(job.decays <= 1 || job.decays == job.key_size, "log_decay has the wrong last size");
  job.operands = Arrays<const float>(arguments, job, job.key_heads);
  job.mask = Flags("the mask", Buffer(arguments, 6), job);
  job.restarts = Flags("restarts", Buffer(arguments, 7), job);
  return job;
}

ffi::Error Forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   bool time_major, bool reverse) {
  return WithErrors([&] {
    const MatrixJob job = ReadJob(arguments, time_major, reverse);
    MatrixForward(job, Results<float>(results, 0, job), ThreadsOf(pool));
  });
}

ffi::Error Backward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                    bool time_major, bool reverse) {
  return WithErrors([&] {
    const MatrixJob job = ReadJob(arguments, time_major, reverse);
    const int64_t parts = SizeOf(Buffer(results, 0), 2);
    Require(parts > 0 && parts % job.key_heads == 0 && job.heads % parts == 0,
            "the query's gradient has the wrong number of heads");
    MatrixBackward(job, Results<const float>(arguments, 8, job),
                   {Arrays<float>(results, job, parts), parts}, ThreadsOf(pool));
  });
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<bool>("time_major")
      .Attr<bool>("reverse");
}

}  // namespace
}  // namespace jax_rnn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_matrix_forward, jax_rnn::Forward, jax_rnn::Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_matrix_backward, jax_rnn::Backward, jax_rnn::Binding());

#pragma GCC visibility pop
