// A GPU that runs nothing and notes each launch. It is preloaded in place of CUDA's runtime and
// driver, so that torch makes real CUDA tensors. Calls that are not here succeed and do nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_map>

namespace {

std::string launches;

// Libraries register their kernels while they load, perhaps before our own globals are made.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

cudaError_t note(const void* kernel) {
  Dl_info library;
  if (!kernel_names().count(kernel) || !dladdr(kernel, &library)) {
    return cudaErrorInvalidDeviceFunction;
  }
  launches += std::string(kernel_names()[kernel]) + " " + library.dli_fname + "\n";
  return cudaSuccess;
}

template <typename T>
cudaError_t answer(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

cudaDeviceProp properties() {
  const int capability = std::atoi(std::getenv("STAND_IN_CAPABILITY"));
  cudaDeviceProp gpu{};
  std::strcpy(gpu.name, "stand-in");
  gpu.major = capability / 10;
  gpu.minor = capability % 10;
  gpu.totalGlobalMem = size_t{16} << 30;
  gpu.multiProcessorCount = 100;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = 1024;
  gpu.maxThreadsPerMultiProcessor = 1536;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerBlockOptin = gpu.sharedMemPerMultiprocessor = 99 << 10;
  for (int axis = 0; axis < 3; ++axis) {
    gpu.maxThreadsDim[axis] = 1024;
    gpu.maxGridSize[axis] = 65535;
  }
  return gpu;
}

}  // namespace

extern "C" {

// A line for each launch since the last call: the kernel's name, then its library.
const char* stand_in_take_launches() {
  static std::string taken;
  taken = std::move(launches);
  launches.clear();
  return taken.c_str();
}

// What nvcc's generated code calls.
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return answer(handle, kernel);
}
cudaError_t __cudaLaunchKernel(const void* kernel) { return note(kernel); }
cudaError_t __cudaLaunchKernel_ptsz(const void* kernel) { return note(kernel); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) {
  return note(kernel);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) {
  return note(kernel);
}

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) { return answer(gpu, properties()); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp gpu = properties();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return answer(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor:
      return answer(value, gpu.minor);
    case cudaDevAttrMultiProcessorCount:
      return answer(value, gpu.multiProcessorCount);
    default:
      // The rest are mostly limits, and this one is roomy.
      return answer(value, 99 << 10);
  }
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->binaryVersion = attributes->ptxVersion = 10 * properties().major + properties().minor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 1);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

// Zeroed, since a size that no kernel computed is read from here. Never freed.
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = std::memset(std::aligned_alloc(512, (bytes / 512 + 1) * 512), 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return cudaMalloc(memory, bytes);
}

// The driver's functions, for those who ask the runtime for them.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) {
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

}  // extern "C"
