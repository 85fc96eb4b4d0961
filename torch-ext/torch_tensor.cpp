#include "torch_tensor.h"

#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/version.h>

#include <algorithm>
#include <utility>

#include "op_error.h"

namespace paged_attention::binding {
namespace {

int32_t dtype_code(Scalar scalar) {
  // In the order of Scalar.
  static const int32_t codes[] = {
      aoti_torch_dtype_float32(),       aoti_torch_dtype_float16(),
      aoti_torch_dtype_bfloat16(),      aoti_torch_dtype_uint8(),
      aoti_torch_dtype_int32(),         aoti_torch_dtype_int64(),
      aoti_torch_dtype_float8_e4m3fn(), aoti_torch_dtype_float8_e4m3fnuz(),
      aoti_torch_dtype_float8_e5m2(),   aoti_torch_dtype_bool()};
  return codes[static_cast<int>(scalar)];
}

const char* dtype_name(int32_t code) {
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_float32(), "float32"},
      {aoti_torch_dtype_float16(), "float16"},
      {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},
      {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int64(), "int64"},
      {aoti_torch_dtype_bool(), "bool"},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz"},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"},
  };
  for (const auto& [known, name] : names) {
    if (known == code) return name;
  }
  return "another dtype";
}

std::string list_text(const int64_t* values, int64_t count) {
  std::string text = "[";
  for (int64_t i = 0; i < count; ++i) {
    if (i > 0) text += ", ";
    text += values[i] == kAnySize ? "any" : std::to_string(values[i]);
  }
  return text + "]";
}

Target target_for(const Tensor& tensor) {
  tensor.require_present();
  return select_target(tensor.device_kind(), std::max(tensor.device_index(), 0));
}

}  // namespace

Tensor::Tensor(AtenTensorHandle handle, const char* name, int64_t list_index) noexcept
    : handle_(handle), name_(name), list_index_(list_index) {
  if (handle == nullptr) return;
  aoti_torch_is_defined(handle, &meta_.present);
  if (!meta_.present) return;
  aoti_torch_get_dim(handle, &meta_.dim);
  aoti_torch_get_sizes(handle, &meta_.sizes);
  aoti_torch_get_strides(handle, &meta_.strides);
  aoti_torch_get_dtype(handle, &meta_.dtype);
  aoti_torch_get_device_type(handle, &meta_.device_type);
  aoti_torch_get_device_index(handle, &meta_.device_index);
  // The dispatcher sends only strided tensors here, so only this call can fail. It then leaves
  // the pointer null, which require_present reports.
  aoti_torch_get_data_ptr(handle, &meta_.data);
  meta_.element_bytes = aoti_torch_dtype_element_size(meta_.dtype);
  int64_t last = 0;
  for (int64_t d = 0; d < dim(); ++d) last += (size(d) - 1) * stride(d);
  meta_.span_bytes = numel() == 0 ? 0 : (last + 1) * element_bytes();
}

Tensor::Tensor(Tensor&& other) noexcept
    : handle_(std::exchange(other.handle_, nullptr)),
      name_(other.name_),
      list_index_(other.list_index_),
      meta_(std::exchange(other.meta_, {})) {}

Tensor::~Tensor() {
  if (handle_ != nullptr) aoti_torch_delete_tensor_object(handle_);
}

Tensor Tensor::allocate(const char* name, int64_t dim, const int64_t* sizes, const int64_t* strides,
                        int32_t dtype) const {
  int64_t dense[] = {1, 1, 1, 1};
  for (int64_t d = dim - 1; d > 0; --d) dense[d - 1] = dense[d] * std::max<int64_t>(sizes[d], 1);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(dim, sizes, strides ? strides : dense, dtype, meta_.device_type,
                               meta_.device_index, &handle) != 0) {
    fail("out of memory: cannot allocate ", name, " of shape ", list_text(sizes, dim), " on ",
         device_text());
  }
  return Tensor(handle, name);
}

Tensor Tensor::scratch(int64_t bytes) const {
  return bytes > 0 ? new_empty("scratch", {bytes}, Scalar::kUInt8) : Tensor(nullptr, "scratch");
}

Tensor Tensor::new_empty(const char* name, Shape shape, std::optional<Scalar> scalar,
                         Shape strides) const {
  return allocate(name, shape.size(), shape.begin(), strides.size() ? strides.begin() : nullptr,
                  scalar ? dtype_code(*scalar) : meta_.dtype);
}

Tensor Tensor::empty_like(const char* name) const {
  AtenTensorHandle self = nullptr;  // the dispatcher takes ownership
  aoti_torch_new_tensor_handle(handle_, &self);
  StableIValue stack[6] = {reinterpret_cast<StableIValue>(self)};  // and five times None
  if (torch_call_dispatcher("aten::empty_like", "", stack, TORCH_ABI_VERSION) != 0) {
    fail("out of memory: cannot allocate ", name, " of shape ", shape_text());
  }
  return Tensor(reinterpret_cast<AtenTensorHandle>(stack[0]), name);
}

Tensor Tensor::copied_to_device_of(const Tensor& other) const {
  Tensor copy = other.allocate(name_, dim(), meta_.sizes, nullptr, meta_.dtype);
  if (aoti_torch_copy_(copy.handle_, handle_, /*non_blocking=*/0) != 0) {
    fail("cannot copy ", name(), " to ", other.device_text());
  }
  return copy;
}

AtenTensorHandle Tensor::release() && { return std::exchange(handle_, nullptr); }

std::string Tensor::name() const {
  std::string text = name_;
  return list_index_ < 0 ? text : text + "[" + std::to_string(list_index_) + "]";
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int64_t d = 0; d < dim(); ++d) count *= size(d);
  return count;
}

bool Tensor::is(Scalar scalar) const { return meta_.dtype == dtype_code(scalar); }

std::optional<DType> Tensor::compute_dtype() const {
  if (is(Scalar::kBFloat16)) return DType::kBFloat16;
  if (is(Scalar::kFloat16)) return DType::kFloat16;
  if (is(Scalar::kFloat32)) return DType::kFloat32;
  return std::nullopt;
}

DeviceKind Tensor::device_kind() const {
  if (meta_.device_type == aoti_torch_device_type_cpu()) return DeviceKind::kCpu;
  if (meta_.device_type == aoti_torch_device_type_cuda()) return DeviceKind::kCuda;
  if (meta_.device_type == aoti_torch_device_type_mps()) return DeviceKind::kMps;
  fail(name(), " must be on a cpu, cuda or mps device");
}

bool Tensor::same_device(const Tensor& other) const {
  return meta_.device_type == other.meta_.device_type &&
         (meta_.device_index == other.meta_.device_index || on_cpu());
}

bool Tensor::has_shape(Shape shape) const {
  return dim() == static_cast<int64_t>(shape.size()) &&
         std::equal(shape.begin(), shape.end(), meta_.sizes, [](int64_t wanted, int64_t got) {
           return wanted == got || wanted == kAnySize;
         });
}

bool Tensor::dense_from(int64_t first_dim) const {
  int64_t expected = 1;
  for (int64_t d = dim() - 1; d >= first_dim; --d) {
    if (size(d) > 1 && stride(d) != expected) return numel() == 0;
    expected *= size(d);
  }
  return true;
}

// Looks from `begin` to `end` in a slice that spans `span` bytes. The slice has an index in each
// dimension whose bit is set in `done_dims`.
bool Tensor::has_byte_in(int64_t begin, int64_t end, int64_t done_dims, int64_t span) const {
  if (end <= 0 || begin >= span) return false;
  if (begin <= 0 || end >= span) return true;
  int64_t widest = -1;
  for (int64_t d = 0; d < std::min<int64_t>(dim(), 63); ++d) {
    if (!(done_dims >> d & 1) && stride(d) > (widest < 0 ? 0 : stride(widest))) widest = d;
  }
  if (widest < 0) return true;
  const int64_t step = stride(widest) * element_bytes(), inner = span - (size(widest) - 1) * step;
  const int64_t last = std::min(size(widest) - 1, (end - 1) / step);
  for (int64_t i = std::max<int64_t>(begin - inner, 0) / step; i <= last; ++i) {
    if (has_byte_in(begin - i * step, end - i * step, done_dims | int64_t{1} << widest, inner)) {
      return true;
    }
  }
  return false;
}

int64_t Tensor::offset_bytes() const {
  int64_t offset = 0;
  aoti_torch_get_storage_offset(handle_, &offset);
  return offset * element_bytes();
}

bool Tensor::is_aligned(int64_t bytes) const {
  int64_t steps = reinterpret_cast<intptr_t>(meta_.data);
  for (int64_t d = 0; d + 1 < dim(); ++d) steps |= stride(d) * element_bytes();
  return steps % bytes == 0;
}

bool Tensor::overlaps(const Tensor& other) const {
  if (meta_.span_bytes == 0 || other.meta_.span_bytes == 0) return false;
  const int64_t begin =
      reinterpret_cast<intptr_t>(other.meta_.data) - reinterpret_cast<intptr_t>(meta_.data);
  if (begin >= meta_.span_bytes || -begin >= other.meta_.span_bytes) return false;
  if (!same_device(other)) return false;
  if (!has_flat_addresses(device_kind()) && begin != other.offset_bytes() - offset_bytes()) {
    return false;  // they have different storages
  }
  if (dense_from(0)) {
    return other.has_byte_in(-begin, meta_.span_bytes - begin, 0, other.meta_.span_bytes);
  }
  return has_byte_in(begin, begin + other.meta_.span_bytes, 0, meta_.span_bytes);
}

std::string Tensor::shape_text() const { return list_text(meta_.sizes, dim()); }
std::string Tensor::strides_text() const { return list_text(meta_.strides, dim()); }
std::string Tensor::dtype_text() const { return dtype_name(meta_.dtype); }

std::string Tensor::device_text() const {
  if (device_kind() == DeviceKind::kCuda) return "cuda:" + std::to_string(device_index());
  return on_cpu() ? "cpu" : "mps";
}

void Tensor::require_present() const {
  if (!present()) fail(name(), " must be a tensor, got None");
  if (meta_.span_bytes == 0) return;
  int64_t stored = 0;
  if (meta_.data != nullptr) aoti_torch_get_storage_size(handle_, &stored);
  if (stored == 0 || stored < offset_bytes() + meta_.span_bytes) {
    fail(name(), " has no memory: its storage was freed or shrunk");
  }
}

void Tensor::require_beside(const Tensor& other) const {
  require_present();
  if (!same_device(other)) {
    fail(name(), " must be on ", other.device_text(), " like ", other.name(), ", got ",
         device_text());
  }
}

void Tensor::require(Scalar scalar) const {
  if (!is(scalar)) {
    fail(name(), " must be ", dtype_name(dtype_code(scalar)), ", got ", dtype_text());
  }
}

void Tensor::require_dtype_of(const Tensor& other) const {
  if (meta_.dtype != other.meta_.dtype) {
    fail(name(), " must be ", other.dtype_text(), " like ", other.name(), ", got ", dtype_text());
  }
}

DType Tensor::require_compute_dtype() const {
  const std::optional<DType> dtype = compute_dtype();
  if (!dtype) fail(name(), " must be float32, float16 or bfloat16, got ", dtype_text());
  return *dtype;
}

void Tensor::require_shape(Shape shape, std::string_view names) const {
  if (has_shape(shape)) return;
  const bool rank_only = std::all_of(shape.begin(), shape.end(), [](int64_t s) { return s < 0; });
  fail(name(), " must have shape ", names,
       rank_only ? std::string() : " = " + list_text(shape.begin(), shape.size()), ", got ",
       shape_text());
}

void Tensor::require_dense_from(int64_t first_dim) const {
  if (dense_from(first_dim)) return;
  fail(name(), " must be contiguous",
       first_dim == 0 ? std::string() : " from dimension " + std::to_string(first_dim) + " on",
       ", got shape ", shape_text(), " with strides ", strides_text());
}

void Tensor::require_distinct_elements() const {
  if (numel() == 0) return;
  // Each dimension must step over all that the dimensions with smaller strides reach.
  for (int64_t d = 0; d < dim(); ++d) {
    int64_t reach = 0;
    for (int64_t inner = 0; inner < dim(); ++inner) {
      if (inner != d && stride(inner) <= stride(d)) reach += (size(inner) - 1) * stride(inner);
    }
    if (size(d) > 1 && stride(d) <= reach) {
      fail(name(), " is written, so its elements must not overlap, got shape ", shape_text(),
           " with strides ", strides_text());
    }
  }
}

void Tensor::require_apart_from(std::initializer_list<const Tensor*> others) const {
  for (const Tensor* other : others) {
    if (overlaps(*other)) fail(name(), " must not overlap ", other->name());
  }
}

void Tensor::require_dense(const Tensor& other, Scalar scalar, Shape shape,
                           std::string_view names) const {
  require_beside(other);
  require(scalar);
  require_shape(shape, names);
  require_dense_from(0);
}

DeviceScope::DeviceScope(const Tensor& tensor) : target_(target_for(tensor)) {
  if (tensor.device_kind() == DeviceKind::kCuda &&
      aoti_torch_create_device_guard(tensor.device_index(), &guard_) != 0) {
    fail("cannot switch to ", tensor.device_text());
  }
}

DeviceScope::~DeviceScope() {
  if (guard_ != nullptr) aoti_torch_delete_device_guard(guard_);
}

}  // namespace paged_attention::binding
