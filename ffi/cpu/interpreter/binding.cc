// The interpreter's XLA handler. It tells the kind of each buffer from its rank and type, and
// checks its shape against `sizes`, which holds the groups, rows and steps. A mask may come first.

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "../handlers.h"
#include "program.h"

namespace jax_rnn {
namespace {

namespace ffi = xla::ffi;

using Words = ffi::Span<const int32_t>;

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

bool StartsWith(const ffi::AnyBuffer& buffer, std::initializer_list<int64_t> leading) {
  return std::equal(leading.begin(), leading.end(), buffer.dimensions().begin());
}

// `sets` is the first size of the arrays by set, or 0 until one has been seen.
Array AsArray(const ffi::AnyBuffer& buffer, const Job& job, int64_t& sets) {
  const auto sizes = buffer.dimensions();
  const ffi::DataType type = buffer.element_type();
  const bool saved = type == ffi::DataType::U32 && sizes.size() == 4;
  // Packed weights have several values in each word.
  const int64_t each = type == ffi::DataType::U8 ? 4 : type == ffi::DataType::BF16 ? 2 : 1;
  const bool packed = each > 1 && sizes.size() == 2 && sizes[1] % each == 0;
  Require(saved || packed || type == ffi::DataType::F32 || type == ffi::DataType::S32,
          "a buffer has the wrong type");
  Require(sizes.size() >= 2 && sizes.size() <= 4, "a buffer has the wrong rank");
  const ArrayKind kind = saved ? kSaved : static_cast<ArrayKind>(sizes.size() - 2);
  bool fits;
  if (kind == kBySet) {
    if (sets == 0) sets = sizes[0];
    fits = sets > 0 && sizes[0] == sets && job.groups % sets == 0;
  } else if (kind == kByRow) {
    fits = StartsWith(buffer, {job.groups, job.rows});
  } else if (kind == kByStep && job.time_major) {
    fits = StartsWith(buffer, {job.groups, job.steps, job.rows});
  } else {
    fits = StartsWith(buffer, {job.groups, job.rows, job.steps});
  }
  Require(fits && sizes.back() > 0, "a buffer has the wrong shape");
  return {static_cast<float*>(buffer.untyped_data()), kind, sizes.back() / each};
}

ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  Words slots, Words code, Words sections, Words tables,
                  ffi::Span<const int64_t> sizes, bool reverse, bool time_major, bool descending,
                  int64_t format) {
  return WithErrors([&] {
    Require(sizes.size() == 3 && *std::min_element(sizes.begin(), sizes.end()) > 0,
            "sizes must be three positive numbers");
    Job job;
    job.groups = sizes[0];
    job.rows = sizes[1];
    job.steps = sizes[2];
    job.reverse = reverse;
    job.time_major = time_major;
    job.descending = descending;
    job.format = AsFormat(format);
    int64_t sets = 0, groups = job.groups;
    for (size_t index = 0; index < arguments.size(); ++index) {
      const auto buffer = arguments.get<ffi::AnyBuffer>(index);
      Require(buffer.has_value(), "an argument is not a buffer");
      if (index > 0 || buffer->element_type() != ffi::DataType::PRED) {
        job.arguments.push_back(AsArray(*buffer, job, sets));
        continue;
      }
      Require(
          buffer->dimensions().size() == 3 && StartsWith(*buffer, {groups, job.rows, job.steps}),
          "the mask has the wrong shape");
      job.mask = static_cast<const bool*>(buffer->untyped_data());
    }
    job.weight_sets = std::max<int64_t>(1, sets);
    for (size_t index = 0; index < results.size(); ++index) {
      auto buffer = results.get<ffi::AnyBuffer>(index);
      Require(buffer.has_value(), "a result is not a buffer");
      job.results.push_back(AsArray(*buffer.value(), job, groups));
    }
    auto copy = [](Words words) { return std::vector<int32_t>(words.begin(), words.end()); };
    Interpret(Program(copy(slots), copy(code), copy(sections), copy(tables)), job, ThreadsOf(pool));
  });
}

}  // namespace
}  // namespace jax_rnn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_rnn_cpu_program, jax_rnn::Handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<jax_rnn::Words>("slots")
                                  .Attr<jax_rnn::Words>("code")
                                  .Attr<jax_rnn::Words>("sections")
                                  .Attr<jax_rnn::Words>("tables")
                                  .Attr<xla::ffi::Span<const int64_t>>("sizes")
                                  .Attr<bool>("reverse")
                                  .Attr<bool>("time_major")
                                  .Attr<bool>("descending")
                                  .Attr<int64_t>("format"));

extern "C" const char* jax_rnn_cpu_operations() { return jax_rnn::OperationNames(); }

#pragma GCC visibility pop
