// The loops that define the hardware's limit. Each is a body for torch_parallel_for.
#include <cstdint>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_BF16)
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

#if defined(__x86_64__)
#define IN_REGISTER(x) asm volatile("" : "+v"(x))
constexpr int kChains = 12;
#else
#define IN_REGISTER(x) asm volatile("" : "+w"(x))
constexpr int kChains = 24;
#endif

using Floats = float __attribute__((vector_size(kBytes)));
using Words = uint64_t __attribute__((vector_size(kBytes), aligned(1)));

}  // namespace

struct Job {
  const char* buffers[2];
  int64_t amount;  // for each thread: bytes of each buffer, or floating-point operations
  int64_t streams;
};

// Reads each thread's share of both buffers once, as several sequential streams side by side.
extern "C" void read_memory(int64_t begin, int64_t end, const Job* job) {
  const int64_t length = job->amount / job->streams / 64 * 64;
  Words seen = {};
  for (const char* buffer : job->buffers) {
    for (int64_t thread = begin; thread < end; ++thread) {
      const char* share = buffer + thread * job->amount;
      for (const char* line = share; line < share + length; line += 64) {
        for (int64_t stream = 0; stream < job->streams; ++stream) {
          const Words* words = reinterpret_cast<const Words*>(line + stream * length);
          for (int i = 0; i < 64 / kBytes; ++i) seen ^= words[i];
        }
      }
    }
  }
  IN_REGISTER(seen);
}

// Runs float32 multiply-adds on registers, in enough independent chains to fill every pipe.
extern "C" void multiply_add(int64_t begin, int64_t end, const Job* job) {
  Floats sums[kChains] = {}, factor = {};
  for (int64_t left = (end - begin) * job->amount; left > 0; left -= kChains * kBytes / 2) {
#pragma GCC unroll 24
    for (Floats& sum : sums) {
      IN_REGISTER(factor);
      sum += factor * factor;
      IN_REGISTER(sum);
    }
  }
}

// The same with dot products of bfloat16 pairs, which do twice the work.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16)
extern "C" void multiply_pairs(int64_t begin, int64_t end, const Job* job) {
  constexpr int kPairChains = 24;  // its latency is longer
  Floats sums[kPairChains] = {}, factor = {};
  for (int64_t left = (end - begin) * job->amount; left > 0; left -= kPairChains * kBytes) {
#pragma GCC unroll 24
    for (Floats& sum : sums) {
      IN_REGISTER(factor);
#if defined(__AVX512BF16__)
      sum = _mm512_dpbf16_ps(sum, (__m512bh)factor, (__m512bh)factor);
#else
      sum = vbfdotq_f32(sum, (bfloat16x8_t)factor, (bfloat16x8_t)factor);
#endif
      IN_REGISTER(sum);
    }
  }
}
#endif
