#include "dispatch.hpp"

#include <atomic>
#include <stdexcept>

namespace weightsmith {
namespace {

std::atomic<const Kernels*> chosen{nullptr};

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> usable{&kPortable};
#ifdef WEIGHTSMITH_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    usable.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi2")) {
      usable.push_back(&kAvx512);
    }
  }
#endif
  return usable;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> usable = detect();
  return usable;
}

const Kernels& kernels() {
  const Kernels* choice = chosen.load(std::memory_order_relaxed);
  return choice ? *choice : *usable_kernels().back();
}

void choose_kernels(std::string_view name) {
  for (const Kernels* candidate : usable_kernels()) {
    if (name == candidate->name) return chosen.store(candidate, std::memory_order_relaxed);
  }
  throw std::invalid_argument("this processor does not run those kernels");
}

}  // namespace weightsmith
