// Compiled after a kernel's source: what its library shows to the runtime.
#include "jit/signature.cuh"

// From the linker.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], __bss_start[], _end[];
extern "C" [[gnu::weak]] const char* const __start___patchable_function_entries[];

namespace emulator {

template <int... kIndex, class... Parameters>
[[gnu::no_sanitize("thread")]] void call_with(void (*kernel)(Parameters...), void** arguments) {
  kernel(*static_cast<Parameters*>(arguments[kIndex])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call_with<__integer_pack(sizeof...(Parameters))...>(kernel, arguments);
}

}  // namespace emulator

#pragma GCC visibility push(default)

extern "C" const emulator::Image emulator_image = {
    .run = [](void** arguments) { emulator::call(WS_KERNEL, arguments); },
    .constants = {__ehdr_start, __bss_start},
    .static_shared = {__bss_start, _end},
};

// The first argument of `__launch_bounds__`, or 0.
extern "C" [[gnu::no_sanitize("thread")]] int emulator_launch_bound() {
#if defined(__x86_64__)
  constexpr int kNoOpBytes = 1;
#else
  constexpr int kNoOpBytes = 4;
#endif
  const char* const* padding = __start___patchable_function_entries;
  return padding ? (reinterpret_cast<const char*>(WS_KERNEL) - *padding) / kNoOpBytes : 0;
}

#pragma GCC visibility pop
