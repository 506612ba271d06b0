// What an emulated kernel and the runtime ask of each other. The runtime is built once; a kernel sees only
// this header, which keeps its build short.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

struct Dim3 {
  unsigned x, y, z;
};

struct Range {
  const char *begin, *end;
};

// Each kernel's library exports one.
struct Image {
  void (*run)(void** arguments);
  Range constants;
  Range static_shared;
};

// These never change within a thread, which is all that `const` promises to the compiler.
[[gnu::const]] Dim3 thread_index();
[[gnu::const]] Dim3 block_index();
[[gnu::const]] Dim3 block_size();
[[gnu::const]] Dim3 grid_size();
[[gnu::const]] void* dynamic_shared();

// Waits until all 32 lanes have called with this `operation`. One of them then gets every lane's `offer`, and
// does the work of all before the others go on; they get null.
void* const* meet_warp(const char* operation, void* offer);

void sync_warp();
void sync_block(int line);
void pdl_wait_and_launch();

// Checks for the accesses that the compiler's instrumentation does not see as the GPU does.
void check_global_read(const void* address, unsigned long bytes, unsigned long alignment);
void check_atomic(const void* address, unsigned long bytes);

// Ends the launch, which raises an exception in Python.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);

}  // namespace emulator
#pragma GCC visibility pop
