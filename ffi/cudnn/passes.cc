#include "passes.h"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "handles.h"
#include "plan.h"

namespace jax_rnn::cudnn {

Fallbacks fallbacks;

namespace {

// Which algorithm served a request for a persistent one. A reserve must be read by the algorithm
// that wrote it, and asking the device would cost a wait, so the first answer stands for good.
class Outcome {
 public:
  Outcome(const Device& device, const Problem& problem, Memory reserve)
      : key_(problem.network.key(), problem.steps, problem.batch, problem.inputs.lengths != nullptr,
             problem.algorithm, device.ordinal, reserve.bytes) {}

  std::optional<Algorithm> Known() const {
    std::lock_guard lock(TheTable().mutex);
    const auto found = TheTable().algorithms.find(key_);
    if (found == TheTable().algorithms.end()) return std::nullopt;
    return found->second;
  }

  // Returns the answer that stands, which is an earlier one if there was any.
  Algorithm Settle(Algorithm algorithm) const {
    std::lock_guard lock(TheTable().mutex);
    return TheTable().algorithms.emplace(key_, algorithm).first->second;
  }

 private:
  using Key = std::tuple<decltype(Network().key()), int, int, bool, Algorithm, int, size_t>;
  struct Table {
    std::mutex mutex;
    std::map<Key, Algorithm> algorithms;
  };
  static Table& TheTable() {
    static Table* table = new Table;
    return *table;
  }

  Key key_;
};

// cuDNN wants the lengths in host memory. This is the only place that waits for the device.
std::vector<int> HostLengths(const Device& device, const Problem& problem) {
  std::vector<int> lengths(problem.batch, problem.steps);
  if (problem.inputs.lengths) {
    JAX_RNN_CALL(cuMemcpyDtoHAsync_v2, lengths.data(),
                 reinterpret_cast<DeviceAddress>(problem.inputs.lengths),
                 lengths.size() * sizeof(int), device.stream);
    JAX_RNN_CALL(cuStreamSynchronize, device.stream);
  }
  return lengths;
}

}  // namespace

void Forward(const Device& device, const Problem& problem, const Outputs& outputs, Memory reserve) {
  const std::vector<int> lengths = HostLengths(device, problem);
  const BorrowedHandle handle(device);

  if (problem.algorithm != Algorithm::kStandard) {
    const Outcome outcome(device, problem, reserve);
    if (outcome.Known() != Algorithm::kStandard) {
      try {
        Plan plan(device, handle.get(), problem, lengths, problem.algorithm);
        if (reserve.data && plan.ReserveBytes() > reserve.bytes) {
          throw Unsupported("the persistent algorithm needs a larger reserve");
        }
        plan.Forward(outputs, reserve);
        if (outcome.Settle(problem.algorithm) == problem.algorithm) return;
      } catch (const Unsupported&) {
        if (outcome.Settle(Algorithm::kStandard) != Algorithm::kStandard) throw;
      }
    }
    ++fallbacks.to_standard;
  }

  Plan plan(device, handle.get(), problem, lengths, Algorithm::kStandard);
  const bool fits = reserve.data && plan.ReserveBytes() <= reserve.bytes;
  plan.Forward(outputs, fits ? reserve : Memory());
}

void Backward(const Device& device, const Problem& problem, const void* y,
              const Cotangents& cotangents, const Gradients& gradients, Memory reserve) {
  const std::vector<int> lengths = HostLengths(device, problem);
  const BorrowedHandle handle(device);

  const std::optional<Algorithm> writer = problem.algorithm == Algorithm::kStandard
                                              ? Algorithm::kStandard
                                              : Outcome(device, problem, reserve).Known();
  if (writer) {
    try {
      Plan plan(device, handle.get(), problem, lengths, *writer);
      if (plan.ReserveBytes() <= reserve.bytes) {
        return plan.Backward(y, cotangents, gradients, reserve);
      }
    } catch (const Unsupported&) {
      if (writer == Algorithm::kStandard) throw;
    }
  }

  ++fallbacks.repeated_forward;
  Plan plan(device, handle.get(), problem, lengths, Algorithm::kStandard);
  const Memory own_reserve = device.allocate(plan.ReserveBytes());
  const Memory own_y = device.allocate(problem.network.element_bytes() * problem.steps *
                                       problem.batch * problem.network.output_size());
  plan.Forward({own_y.data, nullptr, nullptr}, own_reserve);
  plan.Backward(own_y.data, cotangents, gradients, own_reserve);
}

}  // namespace jax_rnn::cudnn
