// Stands in for torch's aoti_torch_mps_* functions. Shaders are compiled for the CPU and run on
// fibers, CPU tensors play the device's, and whatever torch or Metal would refuse is refused.
#include "mps.h"

#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "fibers.h"
#include "plugin.h"
#include "shader_abi.h"
#include "torch_shims.h"  // the backend's own declarations must agree with torch's

namespace {

constexpr unsigned kBufferSlots = 31;
constexpr uint64_t kThreadgroupBytes = 32 << 10;
constexpr int kLanes = 32;
// A pipeline's limit is 1024 at best, and falls as its kernel takes more registers.
constexpr uint64_t kThreadgroupThreads = 384;

struct Binding {
  enum { kUnset, kTensor, kBytes } kind = kUnset;
  void* data = nullptr;
  uint64_t element_bytes = 0;
  int64_t bytes = 0;
};

}  // namespace

struct AOTIMetalKernelFunctionOpaque {
  const shader_abi::Function* function;
};

struct AOTIMetalShaderLibraryOpaque {
  const shader_abi::Function* functions;
  std::list<AOTIMetalKernelFunctionOpaque> pipelines;
};

namespace {

// Compiles `source` and writes the library's path, or else the reason, to `answer`.
using Compiler = bool (*)(const char* source, char* answer, size_t room);
Compiler compiler = nullptr;
int64_t libraries_compiled = 0;
int64_t dispatches = 0;

std::mutex queue;
thread_local bool on_queue = false;
AOTIMetalKernelFunctionHandle encoding = nullptr;
Binding bindings[kBufferSlots];

std::vector<void*> threadgroup_variables;
uint64_t threadgroup_bytes = 0;

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

template <typename Body>
AOTITorchError as_status(Body body) {
  try {
    body();
    return AOTI_TORCH_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "MPS stand-in: %s\n", error.what());
    return AOTI_TORCH_FAILURE;
  }
}

void require_encoding(AOTIMetalKernelFunctionHandle function) {
  require(on_queue, "an encoder is used outside a command block");
  require(encoding == function, "start_encoding was not called for this function");
}

Binding& slot(AOTIMetalKernelFunctionHandle function, unsigned index) {
  require_encoding(function);
  require(index < kBufferSlots, "buffer index " + std::to_string(index) + " is above 30");
  return bindings[index] = {};
}

// Each threadgroup finds its memory full of NaN.
void declare_threadgroup(void* memory, unsigned long bytes) {
  auto& known = threadgroup_variables;
  if (std::find(known.begin(), known.end(), memory) != known.end()) return;
  known.push_back(memory);
  threadgroup_bytes += (bytes + 15) / 16 * 16;
  if (threadgroup_bytes > kThreadgroupBytes) emulator::fail("threadgroup memory exceeds 32 KB");
  std::memset(memory, 0xff, bytes);
}

const shader_abi::Runtime runtime = {
    emulator::block_barrier, emulator::warp_collective, declare_threadgroup,
    [](const char* message) { emulator::fail(message); }, [] { return emulator::position.lane; }};

// What is wrong with this binding for this parameter, or null.
const char* mismatch(const shader_abi::Parameter& parameter, const Binding& binding) {
  if (binding.kind == Binding::kUnset) return "is not bound";
  if (binding.kind == Binding::kBytes) {
    if (!parameter.pointer) return parameter.typed_bytes == 8 ? nullptr : "is not 8 bytes";
    if (parameter.writable) return "is writable, but is bound to bytes";
    return binding.bytes == 0 ? nullptr : "is a pointer, but is bound to a number";
  }
  if (!parameter.pointer) return "is a constant, but is bound to a tensor";
  if (binding.data == nullptr) return "is bound to a tensor without a buffer";
  if (reinterpret_cast<uintptr_t>(binding.data) % parameter.alignment != 0) return "is misaligned";
  const bool raw = parameter.typed_bytes == 0 || binding.element_bytes == 1;
  return raw || parameter.typed_bytes == binding.element_bytes ? nullptr : "has another dtype";
}

// Metal's language lets a kernel assume that no other buffer reaches what it writes through one.
bool repeats_a_written_buffer(const shader_abi::Function& function,
                              const shader_abi::Parameter* p) {
  return std::any_of(function.parameters, p, [&](const shader_abi::Parameter& earlier) {
    return (earlier.writable || p->writable) &&
           bindings[earlier.index].data == bindings[p->index].data;
  });
}

// An absent tensor's stand-in bytes become a null pointer, so that reading them is a fault. So does
// the second binding of a tensor that is written.
std::array<void*, kBufferSlots> checked_buffers(const shader_abi::Function& function) {
  std::array<void*, kBufferSlots> buffers{};
  bool wanted[kBufferSlots] = {};
  for (const shader_abi::Parameter* p = function.parameters; p->name; ++p) {
    Binding& binding = bindings[p->index];
    if (const char* problem = mismatch(*p, binding)) {
      throw std::runtime_error(std::string(function.name) + ": " + p->name + " " + problem);
    }
    buffers[p->index] = p->pointer ? binding.data : &binding.bytes;
    if (p->pointer && repeats_a_written_buffer(function, p)) buffers[p->index] = nullptr;
    wanted[p->index] = true;
  }
  for (unsigned i = 0; i < kBufferSlots; ++i) {
    if (!wanted[i] && bindings[i].kind != Binding::kUnset) {
      throw std::runtime_error(std::string(function.name) + " has no buffer " + std::to_string(i));
    }
  }
  return buffers;
}

void run(const shader_abi::Function& function, const uint64_t* threads, const uint64_t* group) {
  const std::array<void*, kBufferSlots> buffers = checked_buffers(function);
  shader_abi::Place place = {};
  for (int d = 0; d < 3; ++d) {
    require(threads[d] > 0 && threads[d] <= UINT32_MAX && group[d] > 0, "a size is out of range");
    place.threads_per_grid[d] = threads[d];
    place.threadgroups_per_grid[d] = (threads[d] + group[d] - 1) / group[d];
  }
  const unsigned* groups = place.threadgroups_per_grid;

  emulator::Grid grid;
  grid.blocks = int64_t(groups[0]) * groups[1] * groups[2];
  grid.threads = group[0] * group[1] * group[2];
  grid.warp_size = kLanes;
  unsigned size[3];  // of this threadgroup, which the grid's edge may cut short
  grid.begin_block = [&] {
    threadgroup_variables.clear();
    threadgroup_bytes = 0;
    int64_t block = emulator::position.block;
    for (int d = 0; d < 3; block /= groups[d++]) {
      place.threadgroup_position_in_grid[d] = block % groups[d];
      size[d] = std::min(group[d], threads[d] - block % groups[d] * group[d]);
    }
  };
  grid.thread = [&] {
    shader_abi::Place own = place;
    unsigned rest = emulator::position.thread;
    for (int d = 0; d < 3; rest /= size[d++]) {
      own.thread_position_in_grid[d] =
          own.threadgroup_position_in_grid[d] * group[d] + rest % size[d];
    }
    own.simdgroup_index_in_threadgroup = emulator::position.warp;
    own.thread_index_in_simdgroup = emulator::position.lane;
    if (rest == 0) function.run(buffers.data(), own);
  };
  emulator::run(grid);
}

}  // namespace

thread_local const void* emulator::host_tensor = nullptr;

EMULATOR_EXPORT void emulator_set_compiler(Compiler function) { compiler = function; }
EMULATOR_EXPORT int64_t emulator_libraries_compiled() { return libraries_compiled; }
EMULATOR_EXPORT int64_t emulator_dispatches() { return dispatches; }

AOTITorchError aoti_torch_mps_create_shader_library(const char* source,
                                                    AOTIMetalShaderLibraryHandle* library) {
  return as_status([&] {
    std::vector<char> answer(16 << 10);
    const bool compiled = compiler(source, answer.data(), answer.size());
    require(compiled, answer.data());
    void* handle = dlopen(answer.data(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) throw std::runtime_error(dlerror());
    const auto entry = reinterpret_cast<shader_abi::Entry>(dlsym(handle, "shader_functions"));
    *library = new AOTIMetalShaderLibraryOpaque{entry(&runtime), {}};
    ++libraries_compiled;
  });
}

AOTITorchError aoti_torch_mps_delete_shader_library(AOTIMetalShaderLibraryHandle library) {
  delete library;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_mps_get_kernel_function(AOTIMetalShaderLibraryHandle library,
                                                  const char* name,
                                                  AOTIMetalKernelFunctionHandle* handle) {
  return as_status([&] {
    const shader_abi::Function* function = library->functions;
    while (function->name && std::strcmp(function->name, name) != 0) ++function;
    require(function->name, std::string("there is no kernel named ") + name);
    library->pipelines.push_back({function});
    *handle = &library->pipelines.back();
  });
}

AOTITorchError aoti_torch_mps_run_command_block(AOTIMetalKernelFunctionHandle function,
                                                aoti_torch_mps_command_block_callback_t callback,
                                                void* context) {
  return as_status([&] {
    require(!on_queue, "a command block inside another would deadlock");
    const std::lock_guard<std::mutex> lock(queue);
    on_queue = true;
    callback(function, context);
    on_queue = false;
    encoding = nullptr;
  });
}

// Metal would keep the last kernel's bindings, which only a mistake could rely on.
AOTITorchError aoti_torch_mps_start_encoding(AOTIMetalKernelFunctionHandle function) {
  return as_status([&] {
    require(on_queue, "an encoder is used outside a command block");
    encoding = function;
    std::fill_n(bindings, kBufferSlots, Binding{});
  });
}

AOTITorchError aoti_torch_mps_set_arg_tensor(AOTIMetalKernelFunctionHandle function, unsigned index,
                                             AtenTensorHandle tensor) {
  return as_status([&] {
    Binding& binding = slot(function, index);
    require(tensor != nullptr, "the tensor is null");
    require(tensor != emulator::host_tensor, "a CPU tensor is passed to a kernel");
    int32_t dtype = 0;
    aoti_torch_get_dtype(tensor, &dtype);
    aoti_torch_get_data_ptr(tensor, &binding.data);  // like Metal's, with the storage offset
    binding.element_bytes = aoti_torch_dtype_element_size(dtype);
    binding.kind = Binding::kTensor;
  });
}

AOTITorchError aoti_torch_mps_set_arg_int(AOTIMetalKernelFunctionHandle function, unsigned index,
                                          int64_t value) {
  return as_status([&] { slot(function, index) = {Binding::kBytes, nullptr, 0, value}; });
}

AOTITorchError aoti_torch_mps_dispatch_array_with_group_size(AOTIMetalKernelFunctionHandle function,
                                                             const uint64_t* threads,
                                                             size_t dimensions,
                                                             const uint64_t* group,
                                                             size_t group_dimensions) {
  return as_status([&] {
    require_encoding(function);
    require(dimensions == 3 && group_dimensions == 3, "only 3-D grids are emulated");
    require(group[0] * group[1] * group[2] <= kThreadgroupThreads, "the threadgroup is too large");
    ++dispatches;
    run(*function->function, threads, group);
  });
}
