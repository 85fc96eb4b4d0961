#include "attention.h"

#include <algorithm>
#include <atomic>

#include "cache_ops.h"
#include "isa.h"
#include "masks.h"
#include "plan.h"
#include "prefill.h"
#include "results.h"
#include "sequences.h"
#include "threads.h"

namespace paged_attention::cpu {
namespace {

// Parts up to this size lie on the stack, so that a small call takes no workspace.
constexpr int64_t kStackPartBytes = 12 << 10;

constexpr int64_t kMergeBytesPerThread = 128 << 10;

// One call, once it is checked and planned.
class Call {
 public:
  Call(const AttentionParams& params, const Kernels& kernels, Engines engines, const Plan& plan,
       const Verdicts& verdicts, Sums parts)
      : p_(params),
        kernels_(kernels),
        engines_(engines),
        decode_(has_bf16_cache(params) && kernels.bf16.decode ? kernels.bf16.decode
                                                              : kernels.decode),
        plan_(plan),
        verdicts_(verdicts),
        parts_(parts) {}

  // Finishes the rows whose keys it has to itself, and leaves the sums of the others.
  void run_task(const Task& task, char* scratch) const {
    const Sums local{reinterpret_cast<float*>(scratch), parts_.channels};
    for (int64_t i = task.begin; i < task.end; ++i) {
      const Step& step = plan_.steps[i];
      if (step.prefill) {
        prefill(p_, kernels_, engines_, step.span, verdicts_,
                step.part < 0 ? Sums{} : parts_[step.part], scratch);
        continue;
      }
      const Sums sums = step.part < 0 ? local : parts_[step.part];
      char* const rest = reinterpret_cast<char*>(local[local_rows(p_, step.span.rows)].memory);
      if (p_.partitions.count > 0) {
        run_partitions(step.span, sums, local[step.span.rows], rest);
      } else {
        decode_(p_, step.span, sums, rest);
      }
      if (step.part < 0) write_results(p_, kernels_.narrow, step.span, sums);
    }
  }

  // Finishes one share of the rows whose keys were divided.
  void merge_parts(int share, int shares) const {
    const auto end = plan_.steps.end();
    for (auto first = plan_.steps.begin(), next = first; first != end; first = next) {
      Span span = first->span;
      next = std::find_if(first + 1, end, [&](const Step& step) {
        return step.span.seq != span.seq || step.span.first_row != span.first_row;
      });
      if (first->part < 0) continue;
      const int skipped = span.rows * share / shares;
      span.first_row += skipped;
      span.rows = span.rows * (share + 1) / shares - skipped;
      const Sums total = parts_[first->part + skipped];
      for (auto later = first + 1; later != next; ++later) {
        for (int r = 0; r < span.rows; ++r) merge(total[r], parts_[later->part + skipped + r]);
      }
      write_results(p_, kernels_.narrow, span, total);
    }
  }

 private:
  // v2: runs a span one partition at a time, and reports each.
  void run_partitions(const Span& span, Sums total, Sums spare, char* scratch) const {
    const KeyRange all = span.keys;
    if (all.begin == all.end) decode_(p_, span, total, scratch);
    for (Span part = span; part.keys.begin < all.end; part.keys.begin = part.keys.end) {
      const bool first = part.keys.begin == all.begin;
      part.keys.end = std::min<int64_t>(part.keys.begin + kPartitionSize, all.end);
      decode_(p_, part, first ? total : spare, scratch);
      write_partition(p_, kernels_.narrow, part, first ? total : spare);
      for (int r = 0; !first && r < span.rows; ++r) merge(total[r], spare[r]);
    }
  }

  const AttentionParams& p_;
  const Kernels& kernels_;
  const Engines engines_;
  const Decode decode_;
  const Plan& plan_;
  const Verdicts& verdicts_;
  const Sums parts_;
};

// Never inlined, so that the stack holds one scratch memory and not one for each caller.
[[gnu::noinline]] void run_tasks(const Call& call, const Plan& plan, int64_t first,
                                 std::atomic<int64_t>& next, char* scratch) {
  alignas(64) char stack_scratch[kStackScratchBytes];
  for (int64_t i = first; i < static_cast<int64_t>(plan.tasks.size()); i = next++) {
    call.run_task(plan.tasks[i], scratch ? scratch : stack_scratch);
  }
}

}  // namespace

void attention(const AttentionParams& p, Workspace& workspace, const Launch& launch) {
  const Kernels& kernels = current_kernels();
  const std::vector<Sequence> sequences = checked_sequences(p);
  const Engines engines = engines_for(p, kernels);
  const Plan plan = make_plan(p, sequences, engines, launch);

  const int channels = value_channels(p);
  const int64_t part_bytes = plan.part_rows * Sums::floats(channels) * sizeof(float);
  const int64_t taken_for_parts = part_bytes > kStackPartBytes ? part_bytes : 0;
  const int64_t taken_by_thread = plan.scratch_bytes > kStackScratchBytes ? plan.scratch_bytes : 0;
  const int64_t verdicts_at = taken_for_parts + taken_by_thread * plan.threads;
  Verdicts verdicts = plan.prefills ? Verdicts(p, engines.exact->panel_rows) : Verdicts();
  char* const taken = static_cast<char*>(workspace.take(verdicts_at + verdicts.bytes()).data);
  verdicts.use(taken + verdicts_at);
  alignas(64) char stack_parts[kStackPartBytes];
  const Call call(p, kernels, engines, plan, verdicts,
                  {reinterpret_cast<float*>(taken_for_parts ? taken : stack_parts), channels});

  // Nothing can fail from here on, so now it may write.
  append(p, sequences, launch);
  write_padding(p, sequences);
  if (plan.tasks.empty()) return;

  // Each thread starts on its own task, whose K and V may still be in that core's cache.
  std::atomic<int64_t> next{plan.threads};
  run_on_threads(launch, plan.threads, [&](int thread) {
    char* const scratch =
        taken_by_thread ? taken + taken_for_parts + thread * taken_by_thread : nullptr;
    run_tasks(call, plan, thread, next, scratch);
  });
  if (plan.part_rows == 0) return;

  const int threads = threads_for(launch, part_bytes, kMergeBytesPerThread);
  run_on_threads(launch, threads, [&](int thread) { call.merge_parts(thread, threads); });
}

}  // namespace paged_attention::cpu
