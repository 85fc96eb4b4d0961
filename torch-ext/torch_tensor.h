// A tensor argument that knows its name, and the checks that apply to one tensor.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "devices.h"
#include "kernel_api.h"

struct AtenTensorOpaque;
struct DeviceGuardOpaque;

namespace paged_attention::binding {

enum class Scalar {
  kFloat32,
  kFloat16,
  kBFloat16,
  kUInt8,
  kInt32,
  kInt64,
  kE4M3,
  kE4M3Fnuz,
  kE5M2,
  kBool,
};

using Shape = std::initializer_list<int64_t>;
constexpr int64_t kAnySize = -1;

// Owns one of torch's tensor handles, and reads its metadata once.
class Tensor {
 public:
  // A null handle or an undefined tensor, which is how None arrives, gives an absent tensor.
  Tensor(AtenTensorOpaque* handle, const char* name, int64_t list_index = -1) noexcept;
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(Tensor&&) = delete;
  ~Tensor();

  // Uninitialised memory from torch's allocator for this tensor's device. Absent for 0 bytes.
  Tensor scratch(int64_t bytes) const;
  // Uninitialised, on this tensor's device, and of its dtype unless one is given. It has up to four
  // dimensions, and is dense unless it is given strides.
  Tensor new_empty(const char* name, Shape shape, std::optional<Scalar> scalar = {},
                   Shape strides = {}) const;
  // torch.empty_like, which keeps the order of the dimensions in memory.
  Tensor empty_like(const char* name) const;
  Tensor copied_to_device_of(const Tensor& other) const;
  // Gives up the handle, for torch to own.
  AtenTensorOpaque* release() &&;

  bool present() const { return meta_.present; }
  std::string name() const;
  int64_t dim() const { return meta_.dim; }
  int64_t size(int64_t d) const { return meta_.sizes[d]; }
  // Torch leaves the stride of a dimension of size 1 arbitrary. Nothing steps along it.
  int64_t stride(int64_t d) const { return size(d) > 1 ? meta_.strides[d] : 0; }
  int64_t numel() const;
  int64_t element_bytes() const { return meta_.element_bytes; }
  bool is(Scalar scalar) const;
  std::optional<DType> compute_dtype() const;
  DeviceKind device_kind() const;
  int32_t device_index() const { return meta_.device_index; }
  bool on_cpu() const { return device_kind() == DeviceKind::kCpu; }
  bool same_device(const Tensor& other) const;
  Buffer buffer() const { return present() ? Buffer{meta_.data, handle_} : Buffer{}; }

  bool has_shape(Shape shape) const;
  bool dense_from(int64_t first_dim) const;
  // Whether it starts at a multiple of `bytes`, and steps by such in all dimensions but the last.
  bool is_aligned(int64_t bytes) const;
  // Exact if either tensor is contiguous. Else only the stretches that they span are compared.
  bool overlaps(const Tensor& other) const;

  std::string shape_text() const;
  std::string strides_text() const;
  std::string dtype_text() const;
  std::string device_text() const;

  void require_present() const;
  void require_beside(const Tensor& other) const;  // present, and on the same device
  void require(Scalar scalar) const;
  void require_dtype_of(const Tensor& other) const;
  DType require_compute_dtype() const;
  // `names` spells the dimensions for the message.
  void require_shape(Shape shape, std::string_view names) const;
  void require_dense_from(int64_t first_dim) const;
  void require_distinct_elements() const;
  void require_apart_from(std::initializer_list<const Tensor*> others) const;
  // All that a side input or output needs: beside `other`, of this type and shape, and dense.
  void require_dense(const Tensor& other, Scalar scalar, Shape shape, std::string_view names) const;

 private:
  struct Metadata {
    bool present = false;
    void* data = nullptr;
    int64_t dim = 0;
    int64_t* sizes = nullptr;
    int64_t* strides = nullptr;
    int32_t dtype = 0;
    int32_t device_type = 0;
    int32_t device_index = 0;
    int64_t element_bytes = 0;
    int64_t span_bytes = 0;  // from the first element to past the last
  };

  Tensor allocate(const char* name, int64_t dim, const int64_t* sizes, const int64_t* strides,
                  int32_t dtype) const;
  int64_t offset_bytes() const;  // from the start of its storage
  bool has_byte_in(int64_t begin, int64_t end, int64_t done_dims, int64_t span) const;

  AtenTensorOpaque* handle_;
  const char* name_;
  int64_t list_index_;
  Metadata meta_;
};

// Scratch memory on the device of a tensor.
class TorchWorkspace final : public Workspace {
 public:
  explicit TorchWorkspace(const Tensor& beside) : beside_(beside) {}
  Buffer take(int64_t bytes) override { return memory_.emplace(beside_.scratch(bytes)).buffer(); }

 private:
  const Tensor& beside_;
  std::optional<Tensor> memory_;
};

// The backend for a tensor's device, which is the current device while this object lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Tensor& tensor);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  const Backend& backend() const { return target_.backend; }
  const Launch& launch() const { return target_.launch; }

 private:
  Target target_;
  DeviceGuardOpaque* guard_ = nullptr;
};

}  // namespace paged_attention::binding
