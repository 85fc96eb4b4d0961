#include "isa.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu_features.h"

namespace paged_attention::cpu {
namespace {

// The AMX engines have run only on a software model. Set this once the tests have passed on a
// processor that has AMX, as CONTRIBUTING.md describes.
constexpr bool kAmxIsDefault = false;

struct Isa {
  const char* name;
  Kernels kernels;
  bool is_present;
  bool only_if_forced = false;
  bool (*request)() = nullptr;  // if the system must permit it first
  bool uses_amx = false;

  bool is_usable() const { return is_present && (!request || request()); }
};

Kernels extended(Kernels kernels, Bf16Kernels bf16, const EngineKind* int8) {
  kernels.bf16 = bf16;
  kernels.int8_engine = int8;
  return kernels;
}

const Features& features() {
  static const Features has = detect_features();
  return has;
}

std::vector<Isa> best_first() {
  [[maybe_unused]] const Features& has = features();
#if defined(__x86_64__)
  const EngineKind* const vnni = has.int8 ? &kAvx512Int8 : nullptr;
#elif defined(__aarch64__)
  const EngineKind* const dot_products = has.int8 ? &kNeonInt8 : nullptr;
#endif
  return {
#if PAGED_ATTENTION_NEWER_X86
      {"amx", extended(kAvx512, {nullptr, &kAmxBf16}, &kAmxInt8), has.amx, !kAmxIsDefault,
       request_amx, /*uses_amx=*/true},
#endif
#if defined(__x86_64__)
      // Processors with AMX run the vector bf16 instructions at half the speed of float32.
      {"avx512_bf16", extended(kAvx512, kAvx512Bf16, vnni), has.bf16, has.amx},
      {"avx512", extended(kAvx512, {}, vnni), has.avx512},
#if PAGED_ATTENTION_NEWER_X86
      {"avx2", extended(kAvx2, {}, has.avx_vnni ? &kAvx2Int8 : nullptr), has.avx2},
#else
      {"avx2", kAvx2, has.avx2},
#endif
#elif defined(__aarch64__)
      {"neon_bf16", extended(kNeon, kNeonBf16, dot_products), has.bf16},
      {"neon", extended(kNeon, {}, dot_products), true},
#endif
      {"baseline", kBaseline, true},
  };
}

// Whether `text` is `name`, in any letter case and between any spaces.
bool spells(std::string_view text, std::string_view name) {
  const auto space = [](char c) { return std::isspace(static_cast<unsigned char>(c)); };
  while (!text.empty() && space(text.front())) text.remove_prefix(1);
  while (!text.empty() && space(text.back())) text.remove_suffix(1);
  return std::equal(text.begin(), text.end(), name.begin(), name.end(),
                    [](char a, char b) { return a == b || (a >= 'A' && a <= 'Z' && a + 32 == b); });
}

const Isa& current_isa() {
  static const std::vector<Isa> all = best_first();
  // Read on every call, so that one process can compare instruction sets.
  const char* forced = std::getenv("PAGED_ATTENTION_CPU_ISA");
  const bool is_forced = forced && !spells(forced, "");
  for (const Isa& isa : all) {
    if ((is_forced ? spells(forced, isa.name) : !isa.only_if_forced) && isa.is_usable()) return isa;
  }
  std::string names;
  for (const Isa& isa : all) {
    if (isa.is_usable()) names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  throw std::runtime_error("PAGED_ATTENTION_CPU_ISA must be unset or one that this CPU supports (" +
                           names + "), got '" + forced + "'");
}

}  // namespace

const Kernels& current_kernels() { return current_isa().kernels; }

}  // namespace paged_attention::cpu

const char* paged_attention::cpu_isa() { return cpu::current_isa().name; }

bool paged_attention::cpu_has_unused_matrix_engine(DType dtype) {
  if (!cpu::features().amx || dtype == DType::kFloat32) return false;
  return dtype == DType::kFloat16 || !cpu::current_isa().uses_amx;
}

bool paged_attention::cpu_multiplies_bf16() {
  return cpu::current_kernels().bf16.engine != nullptr;
}

bool paged_attention::cpu_has_int8() { return cpu::current_kernels().int8_engine != nullptr; }
