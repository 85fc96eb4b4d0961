// The emulated block: shared memory with a race detector, barriers and asynchronous copies.
//
// Only barriers order memory here. Shuffles and matrix instructions make lanes wait for each other,
// but the GPU promises no ordering from them, so they excuse no race.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

struct Extent {
  uint32_t x, y, z;
};

extern Extent block_index;

// If set, it sees each launch first, and returns whether to leave it out.
extern std::function<bool(Extent grid, const void* argument)> intercept_launch;

void run_kernel(Extent grid, int threads, int shared_bytes, const std::function<void()>& kernel);

void sync_threads(int site);
void sync_lanes(int site);

// Each checks the access, and returns the memory.
const void* read_shared(int offset, int bytes, int site);
void* write_shared(int offset, int bytes, int site);
const void* read_global(const void* address, int bytes, int site);
void* write_global(void* address, int bytes, int site);

// The bytes move in the wait that covers them, and until then their destination is out of bounds.
void start_copy(int offset, const void* source, bool wanted, int site);
void end_copy_group();
void await_copies(int pending_groups, int site);

}  // namespace emulator
