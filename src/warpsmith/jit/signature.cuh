// Compiled after every kernel. It writes the types of the kernel's parameters into the binary, where
// signature.py finds them: so they are declared once, and are known on every target without a driver.
#pragma once

#include "primitives.cuh"

namespace ws::signature {

// `count` values of the type that Python's struct module calls `code`.
struct Parameter {
  int code, count;
};

template <class T>
constexpr Parameter kParameter = [] {
  static_assert(__is_class(T) && alignof(T) >= 8,
                "a parameter is a pointer, a bool, a 32- or 64-bit integer, a float, or a struct of "
                "pointers and int64");
  return Parameter{'S', sizeof(T) / 8};
}();
template <class T>
constexpr Parameter kParameter<T*> = {'P', 1};
template <>
constexpr Parameter kParameter<bool> = {'?', 1};
template <>
constexpr Parameter kParameter<int> = {'i', 1};
template <>
constexpr Parameter kParameter<uint32> = {'I', 1};
template <>
constexpr Parameter kParameter<int64> = {'q', 1};
template <>
constexpr Parameter kParameter<uint64> = {'Q', 1};
template <>
constexpr Parameter kParameter<float> = {'f', 1};

template <class Function>
struct Record;
template <class... Types>
struct Record<void(Types...)> {
  char marker[16] = "<ws parameters>";
  Parameter parameters[sizeof...(Types) + 1] = {kParameter<Types>..., {0, 0}};
};

#if defined(__HIP__)
[[gnu::used]]  // hiprtc drops whatever no kernel refers to
#endif
__device__ Record<decltype(WS_KERNEL)> record = {};

}  // namespace ws::signature
