// Finds the builds of the kernels that this CPU runs.

#include <algorithm>
#include <stdexcept>
#include <string>

#include "numerics/codec_kernels.hpp"
#include "numerics/kernels.hpp"
#include "numerics/reduce.hpp"
#include "numerics/weighted_sum.hpp"

#ifdef CLOSERANKS_HAS_AVX2
#include <cpuid.h>
#endif

namespace closeranks::internal {
namespace {

struct Build {
  Isa isa;
  Kernels (*find_kernels)(DType, Op);
  CodecKernels (*find_codec_kernels)(Wire);
  WeightedSum (*find_weighted_sum)(DType);
};

#ifdef CLOSERANKS_HAS_AVX2
// Clang's __builtin_cpu_supports does not know F16C.
bool cpu_has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}
#endif

std::vector<Build> detect_runnable_builds() {
  std::vector<Build> builds;
#ifdef CLOSERANKS_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    builds.push_back(
        {Isa::avx512, avx512::find_kernels, avx512::find_codec_kernels, avx512::find_weighted_sum});
  }
  if (__builtin_cpu_supports("avx2") && cpu_has_f16c()) {
    builds.push_back(
        {Isa::avx2, avx2::find_kernels, avx2::find_codec_kernels, avx2::find_weighted_sum});
  }
#endif
#ifdef CLOSERANKS_HAS_NEON
  builds.push_back(
      {Isa::neon, neon::find_kernels, neon::find_codec_kernels, neon::find_weighted_sum});
#endif
  builds.push_back({Isa::portable, portable::find_kernels, portable::find_codec_kernels,
                    portable::find_weighted_sum});
  return builds;
}

const std::vector<Build>& runnable_builds() {
  // Never destroyed: a communicator may still reduce while the process exits.
  static const auto* const builds = new std::vector<Build>(detect_runnable_builds());
  return *builds;
}

}  // namespace

Kernels find_kernels(Isa isa, DType dtype, Op op) {
  for (const Build& build : runnable_builds()) {
    if (build.isa == isa) return build.find_kernels(dtype, op);
  }
  return {};
}

CodecKernels find_codec_kernels(Isa isa, Wire format) {
  if (format == Wire::none) throw std::invalid_argument("an 8-bit format is needed, not 'none'");
  for (const Build& build : runnable_builds()) {
    if (build.isa == isa) return build.find_codec_kernels(format);
  }
  throw std::invalid_argument("this build on this CPU does not support the instruction set");
}

WeightedSum find_weighted_sum(Isa isa, DType dtype) {
  for (const Build& build : runnable_builds()) {
    if (build.isa == isa) return build.find_weighted_sum(dtype);
  }
  return nullptr;
}

ReduceKernel find_reduce_kernel(Isa isa, DType dtype, Op op) {
  return find_kernels(isa, dtype, op).reduce;
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
  for (const Build& build : runnable_builds()) isas.push_back(build.isa);
  return isas;
}

Isa choose_isa(std::optional<Isa> forced) {
  const std::vector<Isa> isas = supported_isas();
  if (!forced) return isas.front();
  if (std::find(isas.begin(), isas.end(), *forced) != isas.end()) return *forced;

  std::string message = "CLOSERANKS_ISA is ";
  message += name_of(*forced);
  message += ", but this build on this CPU supports only ";
  for (const Isa isa : isas) {
    if (isa != isas.front()) message += ", ";
    message += name_of(isa);
  }
  throw std::invalid_argument(message);
}

}  // namespace closeranks::internal
