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

struct Answer {
  Algorithm algorithm;
  std::string reason;  // Why it is not the one asked for.
};

// Which algorithm served a request for a persistent one. A reserve must be read by the algorithm
// that wrote it, and asking the device would cost a wait, so the first answer stands for good.
class Outcome {
 public:
  Outcome(const Device& device, const Problem& problem, Memory reserve)
      : key_(problem.network.key(), problem.steps, problem.batch, problem.inputs.lengths != nullptr,
             problem.algorithm, device.ordinal, reserve.bytes) {}

  std::optional<Answer> Known() const {
    std::lock_guard lock(TheTable().mutex);
    const auto found = TheTable().answers.find(key_);
    if (found == TheTable().answers.end()) return std::nullopt;
    return found->second;
  }

  // Returns the answer that stands, which is an earlier one if there was any.
  Answer Settle(const Answer& answer) const {
    std::lock_guard lock(TheTable().mutex);
    return TheTable().answers.emplace(key_, answer).first->second;
  }

 private:
  using Key = std::tuple<decltype(Network().key()), int, int, bool, Algorithm, int, size_t>;
  struct Table {
    std::mutex mutex;
    std::map<Key, Answer> answers;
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

std::string ReserveTooSmall(const Plan& plan, Memory reserve) {
  return "cuDNN needs a reserve of " + std::to_string(plan.ReserveBytes()) +
         " bytes, and ours has " + std::to_string(reserve.bytes);
}

}  // namespace

void Forward(const Device& device, const Problem& problem, const Outputs& outputs, Memory reserve) {
  const std::vector<int> lengths = HostLengths(device, problem);
  const BorrowedHandle handle(device);

  if (problem.algorithm != Algorithm::kStandard) {
    const Outcome outcome(device, problem, reserve);
    std::optional<Answer> answer = outcome.Known();
    if (!answer || answer->algorithm == problem.algorithm) {
      try {
        Plan plan(device, handle.get(), problem, lengths, problem.algorithm);
        if (reserve.data && plan.ReserveBytes() > reserve.bytes) {
          throw Unsupported(ReserveTooSmall(plan, reserve));
        }
        plan.Forward(outputs, reserve);
        answer = outcome.Settle({problem.algorithm, ""});
        if (answer->algorithm == problem.algorithm) return;
      } catch (const Unsupported& refusal) {
        answer = outcome.Settle({Algorithm::kStandard, refusal.what()});
        if (answer->algorithm != Algorithm::kStandard) throw;
      }
    }
    fallbacks.NoteReason(answer->reason);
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

  const std::optional<Answer> writer = problem.algorithm == Algorithm::kStandard
                                           ? Answer{Algorithm::kStandard, ""}
                                           : Outcome(device, problem, reserve).Known();
  if (writer) {
    try {
      Plan plan(device, handle.get(), problem, lengths, writer->algorithm);
      if (plan.ReserveBytes() <= reserve.bytes) {
        return plan.Backward(y, cotangents, gradients, reserve);
      }
      fallbacks.NoteReason(ReserveTooSmall(plan, reserve));
    } catch (const Unsupported& refusal) {
      if (writer->algorithm == Algorithm::kStandard) throw;
      fallbacks.NoteReason(refusal.what());
    }
  } else {
    fallbacks.NoteReason("the forward pass did not run on this device in this process");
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
