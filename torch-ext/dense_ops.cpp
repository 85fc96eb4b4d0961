// The overloads of dense_attention, over plain tensors of [batch, heads, positions, size].
#include "dense_ops.h"

#include <algorithm>
#include <cmath>

#include "attention_call.h"
#include "op_error.h"
#include "torch_binding.h"

namespace paged_attention::binding {
namespace {

void check_inputs(AttentionCall& call, const Tensor& key, const Tensor& value, const Tensor& mask,
                  std::optional<double> scale) {
  const Tensor absent(nullptr, "");
  call.caches({key, value, "auto", absent, absent}, KvForm::kDense);
  if (key.size(0) != call.params.num_seqs) {
    fail("key must have the batch size of query, which is ", call.params.num_seqs, ", got ",
         key.size(0));
  }
  call.params.common_len = key.size(2);
  call.mask(mask);
  call.scale(scale, "scale");
}

// Torch takes any view of keys or values, but a GPU's kernels need each head aligned.
Tensor copy_if_unaligned(const AttentionCall& call, const Tensor& heads) {
  heads.require_present();
  const bool is_aligned = heads.is_aligned(call.device.backend().limits().cache_alignment);
  return heads.dim() == 4 && !is_aligned ? heads.copied_to_device_of(heads) : Tensor(nullptr, "");
}

// Torch's causal mask puts the first query at the first key, and the kernels the last at the last.
// So spare keys are left out, and spare queries move the window's right side.
void keep_from_first_key(AttentionParams& p) {
  const int32_t spare_queries = p.max_query_len - p.cache.block_size;
  if (spare_queries < 0) {
    if (p.window.left != kUnbounded || p.alibi_slopes.data) {
      fail(
          "is_causal counts from the first key, and window and alibi_slopes from the last, so "
          "they ",
          "cannot be combined over more keys than queries; use window=(left, 0) alone");
    }
    p.common_len = p.mask.width = p.max_query_len;
  }
  p.window.right = std::min(p.window.right, std::max(spare_queries, 0));
}

// Float32, with a number for each row, and the tokens before the heads in memory.
Tensor new_lse(const Tensor& query, AttentionParams& p, bool heads_first) {
  const int64_t batch = p.num_seqs, tokens = p.max_query_len, heads = p.num_heads;
  const RowStrides s = p.lse_strides = {std::max<int64_t>(tokens, 1) * heads, heads, 1};
  Tensor lse = heads_first ? query.new_empty("lse", {batch, heads, tokens}, Scalar::kFloat32,
                                             {s.origin, s.head, s.token})
                           : query.new_empty("lse", {batch, tokens, heads}, Scalar::kFloat32);
  p.lse = lse.buffer();
  return lse;
}

struct Inputs {
  Stack& stack;
  const Tensor query = stack.tensor("query");
  const Tensor key = stack.tensor("key");
  const Tensor value = stack.tensor("value");
  const Tensor mask = stack.optional_tensor("mask");
  const std::optional<double> scale = stack.optional_real("scale");
  const bool is_causal = stack.boolean("is_causal");
};

// Torch charges for each argument, None included, so the usual call has a short form.
struct Plain {
  Stack& stack;
  const Inputs in{stack};
  const int64_t left = stack.size("window_left");
  const int64_t right = stack.size("window_right");

  Tensor finish(AttentionCall& call) const {
    const Tensor key = copy_if_unaligned(call, in.key), value = copy_if_unaligned(call, in.value);
    check_inputs(call, key.present() ? key : in.key, value.present() ? value : in.value, in.mask,
                 in.scale);
    call.window(left, right, /*causal=*/false, "window");
    if (in.is_causal) keep_from_first_key(call.params);
    Tensor out = call.new_out();
    call.run();
    return out;
  }

  Tensor run() const {
    AttentionCall call(in.query, QueryForm::kHeadsFirst);
    return finish(call);
  }
};

struct WithOptions {
  Stack& stack;
  const Plain plain{stack};
  const std::optional<double> softcap = stack.optional_real("softcap");
  const Tensor alibi_slopes = stack.optional_tensor("alibi_slopes");
  const Tensor sinks = stack.optional_tensor("sinks");
  const bool int8 = stack.boolean("int8");

  std::pair<Tensor, Tensor> run() const {
    AttentionCall call(plain.in.query, QueryForm::kHeadsFirst);
    call.softcap(softcap);
    call.alibi_slopes(alibi_slopes);
    call.sinks(sinks);
    call.permit_int8(int8);
    Tensor lse = new_lse(plain.in.query, call.params, /*heads_first=*/false);
    return {plain.finish(call), std::move(lse)};
  }
};

}  // namespace

std::pair<Tensor, Tensor> attend_like_torch(const Tensor& query, const Tensor& key,
                                            const Tensor& value, const Tensor& mask,
                                            std::optional<double> scale, bool is_causal,
                                            bool int8) {
  AttentionCall call(query, QueryForm::kHeadsFirst);
  AttentionParams& p = call.params;
  if (!query.on_cpu()) fail("query must be on the cpu, got ", query.device_text());
  check_inputs(call, key, value, mask, scale);
  if (p.cache.value_size != p.cache.key_size) {
    fail("value must have the head size of query, got ", value.shape_text());
  }
  if (is_causal) keep_from_first_key(p);
  call.permit_int8(int8);
  Tensor out = query.empty_like("out"), lse = new_lse(query, p, /*heads_first=*/true);
  out.require_dense_from(3);
  p.out = out.buffer();
  p.out_strides = {out.stride(0), out.stride(2), out.stride(1)};
  call.run();
  if (mask.present() || p.common_len == 0) {
    float* const first = static_cast<float*>(p.lse.data);
    std::replace(first, first + lse.numel(), -INFINITY, 0.0f);
  }
  return {std::move(out), std::move(lse)};
}

std::vector<Op> dense_ops() {
  return {define<Plain>("dense_attention"), define<WithOptions>("dense_attention.with_options")};
}

}  // namespace paged_attention::binding
