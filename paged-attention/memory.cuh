// Memory access on real GPUs, included by each vendor's intrinsics.
#pragma once

namespace paged_attention::gpu {

template <typename Argument>
const void* kernel_function(void (*kernel)(Argument)) {
  return reinterpret_cast<const void*>(kernel);
}

template <typename T>
GPU_FUNCTION T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <typename T>
GPU_FUNCTION T load_or_zero(const void* address, bool wanted) {
  T value = {};
  if (wanted) value = load<T>(address);
  return value;
}

template <typename T>
GPU_FUNCTION void store(void* address, T value) {
  *static_cast<T*>(address) = value;
}

// Shared memory is addressed by byte offsets from the start of the block's allocation.
GPU_FUNCTION char* shared_memory() {
  extern GPU_SHARED __attribute__((aligned(128))) char shared_bytes[];
  return shared_bytes;
}

template <typename T>
GPU_FUNCTION T load_shared(int offset) {
  return load<T>(shared_memory() + offset);
}

template <typename T>
GPU_FUNCTION void store_shared(int offset, T value) {
  store<T>(shared_memory() + offset, value);
}

}  // namespace paged_attention::gpu
