#include "instruction_sets.h"

#include <atomic>

namespace jax_rnn {

// clang-format off
namespace baseline { extern const VectorKernels kKernels; }
namespace avx2 { extern const VectorKernels kKernels; }
namespace avx512 { extern const VectorKernels kKernels; }
namespace neon { extern const VectorKernels kKernels; }
// clang-format on

namespace {

std::atomic<const VectorKernels*> selected{nullptr};

std::vector<const VectorKernels*> Detect() {
#if defined(__aarch64__)
  return {&neon::kKernels};
#else
  std::vector<const VectorKernels*> sets = {&baseline::kKernels};
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2::kKernels);
    if (__builtin_cpu_supports("avx512f")) sets.push_back(&avx512::kKernels);
  }
#endif
  return sets;
#endif
}

}  // namespace

const std::vector<const VectorKernels*>& InstructionSets() {
  static const std::vector<const VectorKernels*> sets = Detect();
  return sets;
}

const VectorKernels& CurrentInstructionSet() {
  const VectorKernels* set = selected.load();
  return set ? *set : *InstructionSets().back();
}

bool SelectInstructionSet(std::string_view name) {
  const VectorKernels* found = nullptr;
  for (const VectorKernels* set : InstructionSets()) {
    if (name.empty() || name == set->name) found = set;
  }
  if (found) selected.store(found);
  return found != nullptr;
}

}  // namespace jax_rnn
