// The functions of torch 2.10's stable C ABI that this backend calls. Each returns 0 on success,
// and otherwise logs the cause to stderr. The emulator compiles these beside torch's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct AtenTensorOpaque;
struct AOTIMetalShaderLibraryOpaque;
struct AOTIMetalKernelFunctionOpaque;

#pragma GCC visibility push(default)
extern "C" {

int32_t aoti_torch_mps_create_shader_library(const char* source, AOTIMetalShaderLibraryOpaque**);
int32_t aoti_torch_mps_delete_shader_library(AOTIMetalShaderLibraryOpaque*);
int32_t aoti_torch_mps_get_kernel_function(AOTIMetalShaderLibraryOpaque*,
                                           const char* name,
                                           AOTIMetalKernelFunctionOpaque**);

// Runs `encode` on the queue of torch's stream. Only there may the next four be called.
int32_t aoti_torch_mps_run_command_block(AOTIMetalKernelFunctionOpaque*,
                                         void (*encode)(AOTIMetalKernelFunctionOpaque*, void*),
                                         void* context);
int32_t aoti_torch_mps_start_encoding(AOTIMetalKernelFunctionOpaque*);
int32_t aoti_torch_mps_set_arg_tensor(AOTIMetalKernelFunctionOpaque*,
                                      unsigned index,
                                      AtenTensorOpaque*);
int32_t aoti_torch_mps_set_arg_int(AOTIMetalKernelFunctionOpaque*, unsigned index, int64_t value);
int32_t aoti_torch_mps_dispatch_array_with_group_size(AOTIMetalKernelFunctionOpaque*,
                                                      const uint64_t* threads,
                                                      size_t dimensions,
                                                      const uint64_t* group,
                                                      size_t group_dimensions);

int32_t aoti_torch_dtype_uint8();
int32_t aoti_torch_get_storage_offset(AtenTensorOpaque* tensor, int64_t* offset);
int32_t aoti_torch_get_device_type(AtenTensorOpaque*, int32_t* type);
int32_t aoti_torch_get_device_index(AtenTensorOpaque*, int32_t* index);
int32_t aoti_torch_get_data_ptr(AtenTensorOpaque*, void** data);
int32_t aoti_torch_empty_strided(int64_t dimensions,
                                 const int64_t* sizes,
                                 const int64_t* strides,
                                 int32_t dtype,
                                 int32_t device_type,
                                 int32_t device_index,
                                 AtenTensorOpaque**);
int32_t aoti_torch_copy_(AtenTensorOpaque* destination,
                         AtenTensorOpaque* source,
                         int32_t non_blocking);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque*);

}  // extern "C"
#pragma GCC visibility pop
