#include "dispatch.hpp"

#include <atomic>
#include <stdexcept>

#ifdef WEIGHTSMITH_X86
#include <cpuid.h>
#elif defined(WEIGHTSMITH_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace weightsmith {
namespace {

std::atomic<const Kernels*> chosen{nullptr};

#ifdef WEIGHTSMITH_X86

// Asked of the processor itself, since Windows has no library for `__builtin_cpu_supports`.
std::vector<const Kernels*> detect() {
  const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
  unsigned a, b, c, d, saved;  // `saved` has the kinds of register that the system keeps
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_SSE4_2 | bit_POPCNT)) return {&kPortable};
  const bool has_carryless_products = has(c, bit_PCLMUL);
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2 | bit_BMI | bit_BMI2) ||
      !has(saved, 0x06)) {
    return {&kPortable};
  }
  const bool is_wide = has_carryless_products &&
                       has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                       has(c, bit_AVX512VBMI | bit_AVX512VBMI2 | bit_VPCLMULQDQ);
  if (is_wide && has(saved, 0xe6)) return {&kPortable, &kAvx2, &kAvx512};
  return {&kPortable, &kAvx2};
}

#elif defined(WEIGHTSMITH_ARM)

std::vector<const Kernels*> detect() {
#ifdef __linux__
  if (!(getauxval(AT_HWCAP) & HWCAP_CRC32)) return {&kPortable};  // the others require it
#endif
  return {&kPortable, &kNeon};
}

#else

std::vector<const Kernels*> detect() { return {&kPortable}; }

#endif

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
