// What passes between a compiled shader and the stand-in for torch's MPS functions.
// Every shader includes it, so it includes nothing: that keeps a compile short.
#pragma once

namespace shader_abi {

// A kernel's [[buffer(index)]] parameter.
struct Parameter {
  const char* name;
  int index;
  bool pointer;  // else a reference to a constant
  bool writable;
  unsigned long alignment;
  unsigned long typed_bytes;  // the size of what it points to, or 0 if it may be any memory
};

// The values of the position attributes.
struct Place {
  unsigned thread_position_in_grid[3];
  unsigned threads_per_grid[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threadgroups_per_grid[3];
  unsigned simdgroup_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
};

// Both lists end with an entry that has no name.
struct Function {
  const char* name;
  const Parameter* parameters;
  void (*run)(void* const* buffers, const Place&);
};

struct Runtime {
  void (*barrier)(int line);
  void (*collective)(void* slot, void (*combine)(void* const* slots, int lanes), int line);
  void (*declare_threadgroup)(void* memory, unsigned long bytes);
  void (*fail)(const char* message);
  int (*lane)();
};

// A shader library exports this as `shader_functions`.
using Entry = const Function* (*)(const Runtime*);

}  // namespace shader_abi
