// Instantiates the kernels for one instruction set. Include its vector layer first.
#pragma once

#include "decode/flash.h"
#include "decode/paged.h"
#include "prefill/exact.h"
#include "prefill/output.h"
#include "vector/encode.h"

namespace paged_attention::cpu {
namespace {

template <typename Codec>
void decode(const AttentionParams& p, const Span& span, Sums sums, char* scratch) {
  (p.cache.form == KvForm::kPaged ? decode_paged<Codec> : decode_flash<Codec>)(p, span, sums,
                                                                               scratch);
}

// Every cache type, multiplied in float32. A template only so that a file which does not use it
// does not compile it.
template <typename Codec = FloatCodec<float>>
struct FloatKernels {
  static void decode_any(const AttentionParams& p, const Span& span, Sums sums, char* scratch) {
    const auto kernel = with_cache_type(p.dtype, p.cache.format, [](auto element) {
      return &decode<FloatCodec<decltype(element)>>;
    });
    kernel(p, span, sums, scratch);
  }

  static constexpr EngineKind kEngine = kind_of<ExactEngine<Codec>>(kPanelRows, kNeverBeatsDecode);
  static constexpr Kernels kTable{decode_any,   &kEngine,      transpose,
                                  narrow_row<>, write_panel<>, encode_fp8<>};
};

// A bfloat16 cache multiplied in pairs.
template <typename Pairs, typename Multiplier = VectorMultiplier>
struct PairKernels {
  using Codec = PairCodec<Pairs>;

  static constexpr EngineKind kEngine =
      kind_of<ExactEngine<Codec, Multiplier>>(kPanelRows, kNeverBeatsDecode);
  static constexpr Bf16Kernels kTable{decode<Codec>, &kEngine};
};

}  // namespace
}  // namespace paged_attention::cpu
