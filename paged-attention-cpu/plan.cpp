#include "plan.h"

#include <algorithm>
#include <cmath>

#include "masks.h"
#include "prefill.h"
#include "scratch.h"
#include "threads.h"

namespace paged_attention::cpu {
namespace {

// Up to this many rows for each KV head, a sequence goes to decode. With AVX-512, prefill would
// have one vector of rows, and so a load for each multiplication. It gains with two vectors.
constexpr int64_t kFewRows = 16;

// Starting and finishing a row costs about as much as this many keys.
constexpr int64_t kRowCost = 32;

// Work counts channels of K: once for each row that uses them, and twice for the read.
constexpr int64_t kWorkPerThread = 1 << 17;  // some microseconds, the price of waking a thread
constexpr int64_t kWorkPerChunk = 1 << 23;   // enough to hide a chunk's cold start

// Several chunks let a fast core take work that a slow or busy one has not reached.
constexpr int kMaxChunksPerThread = 8;

// Decoding's workspace stays under this, or under a hundredth of the K and V that it reads.
constexpr double kWorkspaceAllowance = 1'000'000;

// Rows times channels in one step, which keeps its queries and sums in the second cache.
constexpr int kDecodeChannels = 16 << 10;
constexpr int kPrefillChannels = 72 << 10;

// No prefill task is much more than this part of a thread's work, so that the threads end together.
constexpr int kPrefillTasksPerThread = 4;
constexpr int kFewestPrefillKeys = 4 * kPrefillTileKeys;  // that are worth a merge

int64_t sums_bytes(const AttentionParams& p, int64_t rows) {
  return rows * Sums::floats(value_channels(p)) * sizeof(float);
}

int64_t count_of(KeyRange keys) { return keys.end - keys.begin; }

// The keys that a token keeps, as the mean over a sequence's tokens.
double mean_keys(Window window, const Sequence& seq) {
  const double length = seq.length;
  // The sum of nearest_edge(key, length) over all keys below `end`.
  const auto edges_below = [length](double end) {
    const double rising = std::clamp(end, 0.0, length);
    return rising * (rising - 1) / 2 + std::max(end - length, 0.0) * length;
  };
  const auto edges = [&](double shift) {
    return edges_below(length + shift) - edges_below(length - seq.tokens + shift);
  };
  return std::max(edges(window.right + 1.0) - edges(-window.left), 0.0) / seq.tokens;
}

class Planner {
 public:
  Planner(const AttentionParams& params, const std::vector<Sequence>& sequences, Engines engines)
      : p_(params),
        sequences_(sequences),
        engines_(engines),
        group_(params.num_heads / params.cache.num_heads) {}

  Plan make(const Launch& launch) && {
    if (p_.mask.memory.data) find_kept_keys();
    double prefill_work = 0;
    for (const Sequence& seq : sequences_) {
      if (seq.tokens == 0) continue;
      const int64_t rows = rows_per_kv_head(seq);
      if (needs_prefill(seq)) {
        prefill_work += work_of(rows, rows, mean_keys(p_.window, seq)) * kv_heads();
        continue;
      }
      decode_work_ += work_of(rows, rows, count_of(all_keys(seq))) * kv_heads();
      decode_keys_ += count_of(all_keys(seq));
      widest_decode_ = std::max(widest_decode_, rows);
    }
    plan_.threads =
        threads_for(launch, std::min(decode_work_ + prefill_work, 1e18), kWorkPerThread);
    if (decode_work_ > 0) plan_decode();
    if (prefill_work > 0) plan_prefill((decode_work_ + prefill_work) / plan_.threads);
    plan_.threads = static_cast<int>(std::min<int64_t>(plan_.threads, plan_.tasks.size()));
    return std::move(plan_);
  }

 private:
  int kv_heads() const { return p_.cache.num_heads; }
  int mean_size() const { return (p_.cache.key_size + p_.cache.value_size) / 2; }
  int64_t rows_per_kv_head(const Sequence& seq) const { return int64_t{seq.tokens} * group_; }

  KeyRange all_keys(const Sequence& seq) const {
    return kept_.empty() ? seq.keys_of(p_.window, 0, seq.tokens - 1) : kept_[seq.index];
  }

  // Padding at either end then takes no share of a thread's work. A mask with a line for each of
  // many tokens is too large to read here, on one thread.
  void find_kept_keys() {
    kept_.reserve(sequences_.size());
    for (const Sequence& seq : sequences_) {
      KeyRange keys = seq.keys_of(p_.window, 0, seq.tokens - 1);
      if (seq.tokens > 0 && (!needs_prefill(seq) || p_.mask.strides.token == 0)) {
        MaskedRows rows(p_, seq, 0, rows_per_kv_head(seq) * kv_heads());
        keys = rows.trim_back(rows.trim_front(keys));
      }
      kept_.push_back(keys);
    }
  }

  // Then a span takes several, which reads memory faster.
  bool heads_lie_together() const {
    const KvCache& cache = p_.cache;
    return cache.form == KvForm::kPaged || cache.block_size == 1 ||
           cache.key.head_stride <= cache.key.token_stride;
  }

  bool needs_prefill(const Sequence& seq) const {
    if (p_.partitions.count > 0 || p_.sparsity.vert_stride > 1) return false;
    if (rows_per_kv_head(seq) >= engines_.exact->rows_to_beat_decode) return true;
    // The decode kernel would take a latent cache's heads in several passes, or barely in one.
    if (mean_size() > kWideHead) return rows_per_kv_head(seq) >= kFewRows;
    const bool is_two_vectors = 3 * rows_per_kv_head(seq) == 2 * engines_.exact->panel_rows;
    return seq.tokens > 1 && rows_per_kv_head(seq) >= (is_two_vectors ? kFewRows : kFewRows + 1);
  }

  double work_of(int64_t rows, int64_t rows_per_kv_head, double keys) const {
    const double reads = std::max(1.0, static_cast<double>(rows) / rows_per_kv_head);
    return (rows + 2 * reads) * mean_size() * (keys + kRowCost);
  }

  int64_t decode_scratch_bytes(int rows, int64_t rows_per_kv_head) const {
    return sums_bytes(p_, local_rows(p_, rows)) +
           DecodeScratch(p_, rows, rows_per_kv_head, nullptr).bytes;
  }

  void add_step(const Span& span, bool prefill, bool is_part) {
    plan_.steps.push_back({span, prefill, is_part ? plan_.part_rows : -1});
    plan_.prefills |= prefill;
    if (is_part) plan_.part_rows += span.rows;
    const int64_t bytes = prefill ? prefill_scratch_bytes(p_, engines_, span)
                                  : decode_scratch_bytes(span.rows, rows_per_kv_head(*span.seq));
    plan_.scratch_bytes = std::max(plan_.scratch_bytes, bytes);
  }

  // Makes a task of the steps that have none yet.
  void end_task(double work) {
    const int64_t begin = plan_.tasks.empty() ? 0 : plan_.tasks.back().end;
    const int64_t end = plan_.steps.size();
    if (end > begin) plan_.tasks.push_back({begin, end, work});
  }

  // Calls body(span, work) for the rows of each decoding sequence, in even sets of up to `limit`.
  // A set takes as many KV heads as fit, where those are neighbours in memory.
  template <typename Body>
  void for_each_decode_span(int limit, Body body) const {
    const int step = p_.sparsity.vert_stride > 1 ? p_.sparsity.head_sliding_step : 0;
    if (step > 0) limit = 1;  // a span's rows must keep the same blocks
    for (const Sequence& seq : sequences_) {
      if (seq.tokens == 0 || needs_prefill(seq)) continue;
      const int width = static_cast<int>(rows_per_kv_head(seq));
      const bool joins_heads = width <= limit && step == 0 && heads_lie_together();
      const int rows = joins_heads
                           ? divide_up(kv_heads(), divide_up(kv_heads(), limit / width)) * width
                           : divide_up(width, divide_up(width, limit));
      const int64_t total = int64_t{width} * kv_heads(), run = joins_heads ? total : width;
      for (int64_t start = 0; start < total; start += run) {
        for (int64_t row = start; row < start + run; row += rows) {
          const int count = static_cast<int>(std::min<int64_t>(rows, start + run - row));
          body(Span{&seq, row, count, all_keys(seq)},
               work_of(count, width, count_of(all_keys(seq))));
        }
      }
    }
  }

  // Lays all spans end to end, and cuts them into chunks.
  void plan_decode() {
    int threads =
        static_cast<int>(std::clamp<double>(decode_work_ / kWorkPerThread, 1, plan_.threads));
    const double rounds =
        std::clamp<double>(decode_work_ / threads / kWorkPerChunk, 1, kMaxChunksPerThread);
    int chunks = threads == 1 ? 1 : threads * static_cast<int>(rounds);
    int limit = static_cast<int>(
        std::min<int64_t>({kMaxDecodeRows, kDecodeChannels / padded_channels(mean_size()),
                           widest_decode_ * kv_heads()}));
    const double read =
        2.0 * decode_keys_ * kv_heads() * mean_size() * element_bytes(p_.dtype, p_.cache.format);
    const auto workspace_bytes = [&] {
      const int64_t scratch = decode_scratch_bytes(limit, widest_decode_);
      return sums_bytes(p_, int64_t{2} * (chunks - 1) * limit) +
             (scratch > kStackScratchBytes ? scratch * threads : 0);
    };
    // A latent cache's rows stay together on any number of threads, so that it is read once.
    const double allowance = kWorkspaceAllowance * (mean_size() > kWideHead ? threads : 1);
    while (workspace_bytes() > std::max(allowance, read / 100)) {
      if (chunks > threads) {
        chunks -= threads;
      } else if (limit > 1) {
        --limit;
      } else {
        chunks = --threads;
      }
    }

    double total = 0, done = 0;
    for_each_decode_span(limit, [&](const Span&, double work) { total += work; });
    const int64_t grain = p_.partitions.count > 0           ? kPartitionSize
                          : p_.cache.form == KvForm::kPaged ? p_.cache.block_size
                                                            : 16;
    // Each round of chunks is shorter than the one before, so that the threads end together.
    const int last_round = chunks / threads;
    const auto share_of = [&](int chunk) {
      return 2 * total * (last_round - chunk / threads) / (chunks * (last_round + 1));
    };
    int chunk = 0;
    double chunk_end = share_of(0);
    plan_.steps.reserve(sequences_.size() + chunks);
    plan_.tasks.reserve(chunks);
    for_each_decode_span(limit, [&](Span span, double work) {
      const KeyRange whole = span.keys;
      for (; chunk + 1 < chunks && chunk_end < done + work; chunk_end += share_of(++chunk)) {
        const double keys = (chunk_end - done) / work * (count_of(whole) + kRowCost);
        const int64_t cut =
            static_cast<int64_t>((whole.begin + keys - kRowCost / 2) / grain + 0.5) * grain;
        if (cut >= whole.end) break;
        if (cut > span.keys.begin) {
          span.keys.end = static_cast<int32_t>(cut);
          add_step(span, false, true);
          span.keys = {span.keys.end, whole.end};
        }
        end_task(share_of(chunk));
      }
      add_step(span, false, span.keys.begin != whole.begin);
      done += work;
    });
    end_task(share_of(chunk));
  }

  // A task is a block of one KV head's rows. Blocks are as large as the cache allows, since each
  // packs K and V anew. With too few of them they shrink, and then share out their keys.
  void plan_prefill(double work_per_thread) {
    const double fair = plan_.threads == 1 ? INFINITY : work_per_thread / kPrefillTasksPerThread;
    const int cached =
        std::clamp(kPrefillChannels / padded_channels(mean_size()) / kPrefillRows, 1, 16);
    const int most = engines_.int8 ? 2 * cached : cached;  // quantising a tile costs more
    for (const Sequence& seq : sequences_) {
      if (!needs_prefill(seq)) continue;
      const int64_t width = rows_per_kv_head(seq), panels = divide_up(width, kPrefillRows);
      const int64_t longest =
          std::min(int64_t{p_.window.left} + p_.window.right + 1, count_of(all_keys(seq)));
      // A decode step reads each key once. Quantising needs many rows, so there the keys are split.
      const bool quantises = engines_.int8 && longest >= 2 * kFewestPrefillKeys;
      const int fewest = std::max(seq.tokens == 1 ? 3 : 2, quantises ? std::min(most, 6) : 0);
      const auto fitting = static_cast<int64_t>(
          std::clamp<double>(fair / work_of(std::min<int64_t>(width, kPrefillRows), width, longest),
                             fewest, std::max(most, fewest)));
      if (fitting >= 2 * panels && heads_lie_together()) {
        const int64_t heads =
            divide_up<int64_t>(kv_heads(), divide_up<int64_t>(kv_heads(), fitting / panels));
        for (int64_t head = 0; head < kv_heads(); head += heads) {
          const auto rows = static_cast<int>(std::min(heads, kv_heads() - head) * width);
          add_prefill_tasks({&seq, head * width, rows, all_keys(seq)}, fair);
        }
        continue;
      }
      const int64_t rows = divide_up(panels, divide_up(panels, fitting)) * kPrefillRows;
      for (int kv_head = 0; kv_head < kv_heads(); ++kv_head) {
        for (int64_t row = 0; row < width; row += rows) {
          const int count = static_cast<int>(std::min(rows, width - row));
          const KeyRange keys =
              within(all_keys(seq), seq.keys_of(p_.window, static_cast<int32_t>(row / group_),
                                                static_cast<int32_t>((row + count - 1) / group_)));
          add_prefill_tasks({&seq, kv_head * width + row, count, keys}, fair);
        }
      }
    }
    // Longest first, so that the last to end are short.
    std::sort(plan_.tasks.begin(), plan_.tasks.end(), [](const Task& a, const Task& b) {
      return a.work != b.work ? a.work > b.work : a.begin < b.begin;
    });
  }

  void add_prefill_tasks(Span span, double fair) {
    const KeyRange whole = span.keys;
    const double work = work_of(span.rows, rows_per_kv_head(*span.seq), count_of(whole));
    const int fewest_keys = span.seq->tokens == 1 ? kPrefillTileKeys : kFewestPrefillKeys;
    const auto parts = static_cast<int64_t>(
        std::max(std::min<double>(work / fair, count_of(whole) / fewest_keys), 1.0));
    const int64_t each = round_up(divide_up(count_of(whole), parts), kPrefillTileKeys);
    do {
      span.keys.end = static_cast<int32_t>(std::min<int64_t>(span.keys.begin + each, whole.end));
      add_step(span, true, parts > 1);
      end_task(work / parts);
      span.keys.begin = span.keys.end;
    } while (span.keys.end < whole.end);
  }

  const AttentionParams& p_;
  const std::vector<Sequence>& sequences_;
  const Engines engines_;
  const int group_;
  Plan plan_;
  std::vector<KeyRange> kept_;  // of each sequence, under a mask
  double decode_work_ = 0;
  int64_t decode_keys_ = 0, widest_decode_ = 0;
};

}  // namespace

Plan make_plan(const AttentionParams& p, const std::vector<Sequence>& sequences, Engines engines,
               const Launch& launch) {
  return Planner(p, sequences, engines).make(launch);
}

}  // namespace paged_attention::cpu
