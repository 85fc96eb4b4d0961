// For each tile of keys and each of the span's KV heads, an engine packs K and V once and passes
// the head's panels over them. A panel loads its queries when it meets its first key and writes its
// results after its last, so that both can be prefetched behind arithmetic, like the next K and V.
#include "prefill.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "results.h"

namespace paged_attention::cpu {
namespace {

// Quantising a tile pays only if this many rows use it, and it has this many keys.
constexpr int kFewestInt8Rows = 144;
constexpr int kFewestInt8Keys = 64;
// In a smaller head the softmax takes most of the time.
constexpr int kSmallestInt8Head = 40;

// A tile reaches into one group more than it would fill, and runs have a group between them.
constexpr int kMaxRuns = kPrefillTileKeys / kMaskGroup / 2 + 1;

struct Scratch : Arena {
  Scratch(const AttentionParams& p, Engines engines, const Span& span, char* base)
      : Arena(base),
        panel_rows(engines.exact->panel_rows),
        head_rows(std::min<int64_t>(span.rows, row_order(p, *span.seq).rows_per_kv_head())),
        heads(span.rows / head_rows),
        panels(divide_up(head_rows, panel_rows)),
        panel_floats(panel_rows * Sums::floats(value_channels(p))),
        states(take<RowState>(heads * panels * panel_rows)),
        masks(take<MaskedRows>(p.mask.memory.data ? heads * panels : 0)),
        has_queries(take<bool[2]>(heads * panels)),
        sums(take<float>(heads * panels * panel_floats)),
        lookahead(
            take<const char*>(2 * (kPrefillTileKeys + kPrefillRows * sizeof(float)) +
                              kPrefillRows * kPrefillTileKeys * sizeof(float) / kPrefetchBytes)),
        task{p, *span.seq, heads * panels,
             take<float>(panel_rows * std::max({kPrefillTileKeys, key_channels(p),
                                                Sums::floats(value_channels(p))}))},
        exact(take<char>(engines.exact->bytes(task))),
        has_int8(engines.int8 && head_rows >= kFewestInt8Rows),
        int8(take<char>(has_int8 ? engines.int8->bytes(task) : 0)) {}

  const int panel_rows;
  const int head_rows, heads;  // the span's rows of each KV head, and its KV heads
  const int panels;            // of each KV head
  const int panel_floats;
  RowState* const states;
  MaskedRows* const masks;       // of each panel
  bool (*const has_queries)[2];  // whether each engine has loaded each panel's
  float* const sums;
  const char** const lookahead;  // for a tile, and a panel's queries, results and mask
  const EngineTask task;
  char* const exact;
  const bool has_int8;
  char* const int8;
};

class Walk {
 public:
  Walk(const AttentionParams& params, const Kernels& kernels, Engines engines, const Span& span,
       const Verdicts& verdicts, Sums part, char* memory)
      : p_(params),
        kernels_(kernels),
        span_(span),
        verdicts_(verdicts),
        part_(part),
        scratch_(params, engines, span, memory),
        panels_(scratch_.panels),
        first_panel_(span.first_row % row_order(params, *span.seq).rows_per_kv_head() /
                     scratch_.panel_rows),
        exact_(engines.exact->create(scratch_.task, scratch_.exact)),
        int8_(scratch_.has_int8 ? engines.int8->create(scratch_.task, scratch_.int8) : nullptr),
        tile_(params, span),
        lookahead_(scratch_.lookahead, std::max(params.cache.key_size, params.cache.value_size) *
                                           element_bytes(params.dtype, params.cache.format)) {}

  ~Walk() {
    if (int8_) int8_->~Engine();
    exact_->~Engine();
  }

  void run() {
    for (int head = 0; head < scratch_.heads; ++head) describe_panels(head);
    look_ahead(tile_.coming, 0, 0, 1);
    look_ahead_at_queries(panel(0, 0));
    lookahead_.finish();

    // Both ends of the rows' ranges rise, so panels start and finish in order.
    Progress now{};
    while (tile_.next()) {
      const Progress before = now;
      const int32_t end = tile_.range().end;
      while (now.started < panels_ && panel(0, now.started).keys().begin < end) ++now.started;
      while (now.finished < now.started && panel(0, now.finished).keys().end <= end) ++now.finished;
      for (int head = 0; head < scratch_.heads; ++head) add_tile(head, before, now);
    }
    for (int head = 0; head < scratch_.heads; ++head) {
      for (int i = now.finished; i < panels_; ++i) deliver(head, i, false);
    }
  }

 private:
  // Counts of each head's panels.
  struct Progress {
    int started, finished;
  };

  void describe_panels(int head) {
    const int padded = panels_ * scratch_.panel_rows;
    RowState* const rows = scratch_.states + head * padded;
    describe_rows(p_, {span_.seq, first_row(head, 0), scratch_.head_rows, span_.keys}, rows);
    std::fill(rows + scratch_.head_rows, rows + padded, rows[scratch_.head_rows - 1]);
    std::memset(scratch_.has_queries + head * panels_, 0, panels_ * sizeof(bool[2]));
    for (int i = 0; p_.mask.memory.data && i < panels_; ++i) {
      const Panel each = panel(head, i);
      new (scratch_.masks + each.number) MaskedRows(p_, *span_.seq, first_row(head, i), each.count);
    }
  }

  void add_tile(int head, Progress before, Progress after) {
    for (Engine* engine : {exact_, int8_}) {
      if (engine) engine->select_tile(tile_, panel(head, 0).rows->kv_head, panels_ > 1);
    }
    const int next_head = head + 1 < scratch_.heads ? head + 1 : 0;
    bool is_quantised = false;
    for (int i = before.finished; i < after.started; ++i) {
      const Panel now = panel(head, i);
      const bool starts = i >= before.started, finishes = i < after.finished;
      KeyRun runs[kMaxRuns];
      const int count = find_runs(head, i, runs);
      if (count == 0 && !starts && !finishes) continue;

      look_ahead(next_head ? tile_.present : tile_.coming, next_head, i - before.finished,
                 after.started - before.finished);
      if (starts && (i + 1 < panels_ || next_head)) {
        look_ahead_at_queries(i + 1 < panels_ ? panel(head, i + 1) : panel(next_head, 0));
      }
      if (finishes && !part_.memory) look_ahead_at_results(now);
      if (count > 0 && runs[0].biased.end > 0 && i + 1 < after.started) {
        look_ahead_at_mask(panel(head, i + 1));
      }

      if (starts) start_panel(now, /*with_values=*/count == 0);
      const bool in_int8 = int8_ && keeps_whole_tile(now, runs, count) &&
                           (is_quantised || is_worth_quantising(head, i));
      is_quantised |= in_int8;
      Engine& engine = in_int8 ? *int8_ : *exact_;
      for (int r = 0; r < count; ++r) {
        if (!std::exchange(scratch_.has_queries[now.number][in_int8], true)) {
          engine.load_queries(now);
        }
        engine.add(now, runs[r], starts && r == 0, lookahead_);
      }
      if (finishes) deliver(head, i, true);
    }
  }

  int find_runs(int head, int number, KeyRun* runs) const {
    const Panel now = panel(head, number);
    runs[0] = {within(tile_.range(), now.keys()), {}};
    if (!p_.mask.memory.data) return 1;
    return verdicts_.find_runs(*span_.seq, first_panel_ + number, scratch_.masks[now.number],
                               runs[0].keys, runs);
  }

  // A tile's keys share their 8-bit scales, so a key that any row drops must not be among them.
  bool keeps_whole_tile(const Panel& now, const KeyRun* runs, int count) const {
    const auto covers = [tile = tile_.range()](KeyRange keys) {
      return keys.begin <= tile.begin && keys.end >= tile.end;
    };
    return count == 1 && runs[0].biased.end == 0 && covers(runs[0].keys) &&
           covers(now.keys_of_every_row());
  }

  // Given that panel `first` keeps the whole tile.
  bool is_worth_quantising(int head, int first) const {
    if (tile_.end - tile_.begin < kFewestInt8Keys) return false;
    for (int i = first + 1, rows = scratch_.panel_rows; rows < kFewestInt8Rows; ++i) {
      KeyRun runs[kMaxRuns];
      if (i == panels_ || !keeps_whole_tile(panel(head, i), runs, find_runs(head, i, runs))) {
        return false;
      }
      rows += panel(head, i).count;
    }
    return true;
  }

  int64_t first_row(int head, int number) const {
    return span_.first_row + head * scratch_.head_rows + number * scratch_.panel_rows;
  }

  Panel panel(int head, int number) const {
    const int rows = scratch_.panel_rows, index = head * panels_ + number;
    return {scratch_.states + index * rows, std::min(rows, scratch_.head_rows - number * rows),
            index, scratch_.sums + index * scratch_.panel_floats};
  }

  void start_panel(const Panel& now, bool with_values) const {
    const int rows = scratch_.panel_rows;
    float* const maxima = now.sums + value_channels(p_) * rows;
    if (with_values) std::fill(now.sums, maxima, 0.0f);
    std::fill_n(maxima, rows, kLowest);
    std::fill_n(maxima + rows, rows, 0.0f);
  }

  // Starts the list anew, with one of equal shares of a head's keys and values.
  void look_ahead(const TileLines& lines, int head, int share, int shares) {
    const int64_t offset = panel(head, 0).rows->kv_head * element_bytes(p_.dtype, p_.cache.format);
    const int64_t key_offset = offset * p_.cache.key.head_stride,
                  value_offset = offset * p_.cache.value.head_stride;
    const bool values_in_keys = p_.cache.value.memory.data == p_.cache.key.memory.data;
    Lookahead list = lookahead_;
    list.clear();
    for (int t = lines.count * share / shares, end = lines.count * (share + 1) / shares; t < end;
         ++t) {
      list.add(lines.keys[t] + key_offset);
      if (!values_in_keys) list.add(lines.values[t] + value_offset);
    }
    lookahead_ = list;
  }

  void look_ahead_at_queries(const Panel& panel) {
    const int bytes = p_.cache.key_size * element_bytes(p_.dtype);
    for (int r = 0; r < panel.count; ++r) lookahead_.add(panel.rows[r].query, bytes);
  }

  void look_ahead_at_results(const Panel& panel) {
    const int bytes = p_.cache.value_size * element_bytes(p_.dtype);
    for (int r = 0; r < panel.count; ++r) lookahead_.add(panel.rows[r].out, bytes);
  }

  // Where one panel has biases, the next is likely to have them too.
  void look_ahead_at_mask(const Panel& panel) {
    if (p_.mask.key_stride != 1 || p_.mask.strides.token == 0) return;
    const KeyRange keys = tile_.range();
    const int64_t column = int64_t{keys.begin} - first_masked_key(p_.mask.width, span_.seq->length);
    const int bytes = p_.mask.entry_bytes();
    for (int r = 0; column >= 0 && r < panel.count; ++r) {
      if (r > 0 && panel.rows[r].mask == panel.rows[r - 1].mask) continue;
      lookahead_.add(panel.rows[r].mask + column * bytes, (keys.end - keys.begin) * bytes);
    }
  }

  // Turns a panel's sums back into rows, and writes them.
  void deliver(int head, int number, bool started) const {
    const Panel done = panel(head, number);
    const Span rows{span_.seq, first_row(head, number), done.count, span_.keys};
    const Sums sums{scratch_.task.logits, value_channels(p_)};
    if (started && !part_.memory) {
      const float* const maxima = done.sums + sums.channels * scratch_.panel_rows;
      float factors[kPrefillRows] = {};
      finish_rows(p_, rows, maxima, maxima + scratch_.panel_rows, factors);
      return kernels_.write_panel(p_.dtype, done, p_.cache.value_size, factors);
    }
    if (started) {
      kernels_.transpose(sums.memory, Sums::floats(sums.channels), done.sums, scratch_.panel_rows,
                         sums.channels + 2, done.count);
    } else {
      start_sums(sums, done.count);
    }
    if (!part_.memory) return write_results(p_, kernels_.narrow, rows, sums);
    std::copy(sums.memory, sums[done.count].memory, part_[rows.first_row - span_.first_row].memory);
  }

  const AttentionParams& p_;
  const Kernels& kernels_;
  const Span& span_;
  const Verdicts& verdicts_;
  const Sums part_;
  const Scratch scratch_;
  const int panels_;           // of each head
  const int64_t first_panel_;  // among all of its KV head's
  Engine* const exact_;
  Engine* const int8_;
  PrefillTile tile_;
  Lookahead lookahead_;
};

}  // namespace

Engines engines_for(const AttentionParams& p, const Kernels& kernels) {
  const bool may_quantise = p.precision == Precision::kInt8 &&
                            p.cache.key_size + p.cache.value_size >= 2 * kSmallestInt8Head;
  return {has_bf16_cache(p) && kernels.bf16.engine ? kernels.bf16.engine : kernels.float_engine,
          may_quantise ? kernels.int8_engine : nullptr};
}

int64_t prefill_scratch_bytes(const AttentionParams& p, Engines engines, const Span& span) {
  return Scratch(p, engines, span, nullptr).bytes;
}

void prefill(const AttentionParams& p, const Kernels& kernels, Engines engines, const Span& span,
             const Verdicts& verdicts, Sums part, char* scratch) {
  Walk(p, kernels, engines, span, verdicts, part, scratch).run();
}

}  // namespace paged_attention::cpu
