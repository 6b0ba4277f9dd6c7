#include "instruction_sets.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jax_rnn {

#define JAX_RNN_DECLARE(isa)                        \
  namespace isa {                                   \
  extern const VectorKernels kKernels;              \
  extern const MatrixKernels kMatrix;               \
  extern const Products kFloat32, kBfloat16, kInt8; \
  }
JAX_RNN_DECLARE(baseline)
JAX_RNN_DECLARE(avx2)
JAX_RNN_DECLARE(avx2_vnni)
JAX_RNN_DECLARE(avx512)
JAX_RNN_DECLARE(avx512_vnni)
JAX_RNN_DECLARE(avx512_bf16)
JAX_RNN_DECLARE(neon)
JAX_RNN_DECLARE(neon_dot)

#define JAX_RNN_SET(isa)                                                                 \
  InstructionSet {                                                                       \
    isa::kKernels, #isa, &isa::kMatrix, { &isa::kFloat32, &isa::kBfloat16, &isa::kInt8 } \
  }

namespace {

std::atomic<const InstructionSet*> selected{nullptr};

// Adds an extension of the last set.
[[maybe_unused]] void Extend(std::vector<InstructionSet>& sets, const char* name, Format format,
                             const Products& products) {
  InstructionSet set = sets.back();
  set.name = name;
  set.formats[static_cast<int>(format)] = &products;
  sets.push_back(set);
}

#if defined(__x86_64__)
// Older compilers' __builtin_cpu_supports does not know these.
struct Extensions {
  bool avx2_vnni = true, avx512_vnni = true, avx512_bf16 = true;

  Extensions() {
#if !defined(JAX_RNN_EMULATED)
    unsigned last_subleaf = 0, eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid_count(7, 0, &last_subleaf, &ebx, &ecx, &edx);
    avx512_vnni = ecx >> 11 & 1;
    if (last_subleaf >= 1) __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
    avx2_vnni = eax >> 4 & 1;
    avx512_bf16 = eax >> 5 & 1;
#endif
  }
};
#elif defined(JAX_RNN_HAS_NEON_DOT)
bool HasDotProduct() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;  // HWCAP_ASIMDDP
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> Detect() {
#if defined(__aarch64__)
  std::vector<InstructionSet> sets = {JAX_RNN_SET(neon)};
#else
  std::vector<InstructionSet> sets = {JAX_RNN_SET(baseline)};
#endif
#if defined(JAX_RNN_HAS_NEON_DOT)
  if (HasDotProduct()) Extend(sets, "neon_dot", Format::kInt8, neon_dot::kInt8);
#endif
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(JAX_RNN_SET(avx2));
  [[maybe_unused]] const Extensions has;
#if defined(JAX_RNN_HAS_AVX2_VNNI)
  if (has.avx2_vnni) Extend(sets, "avx2_vnni", Format::kInt8, avx2_vnni::kInt8);
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return sets;
  sets.push_back(JAX_RNN_SET(avx512));
#if defined(JAX_RNN_HAS_AVX512_VNNI)
  if (has.avx512_vnni) Extend(sets, "avx512_vnni", Format::kInt8, avx512_vnni::kInt8);
#endif
#if defined(JAX_RNN_HAS_AVX512_BF16)
  if (has.avx512_bf16) Extend(sets, "avx512_bf16", Format::kBfloat16, avx512_bf16::kBfloat16);
#endif
#endif
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& InstructionSets() {
  static const std::vector<InstructionSet> sets = Detect();
  return sets;
}

const InstructionSet& CurrentInstructionSet() {
  const InstructionSet* set = selected.load();
  return set ? *set : InstructionSets().back();
}

bool SelectInstructionSet(std::string_view name) {
  const InstructionSet* found = nullptr;
  for (const InstructionSet& set : InstructionSets()) {
    if (name.empty() || name == set.name) found = &set;
  }
  if (found) selected.store(found);
  return found != nullptr;
}

}  // namespace jax_rnn
