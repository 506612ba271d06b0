// Included after a solution, never by it: unpacks the words that native.py sends into the arguments of `run`.
//
// Each argument is three 64-bit words, then a tensor's sizes: its type, its pointer or value, and its rank.
#pragma once

#include <tuple>

#include "warpsmith.h"

namespace ws::detail {

constexpr int64_t kInteger = -1, kReal = -2;

template <class T>
constexpr bool kIsStream =
#ifdef WARPSMITH_CUDA
    std::is_same_v<T, cudaStream_t>;
#else
    false;
#endif

struct Arguments {
  const int64_t* words;
  void* stream;
  int taken = 0;

  template <class T>
  T take() {
    if constexpr (kIsStream<T>) {
      return static_cast<T>(stream);
    } else {
      const int64_t *argument = words, type = argument[0], value = argument[1], rank = argument[2];
      words += 3 + rank;
      ++taken;
      if constexpr (std::is_same_v<T, Tensor>) {
        if (type < 0) refuse("a scalar, and should be taken as a number");
        return {reinterpret_cast<void*>(value), argument + 3, static_cast<int32_t>(rank), static_cast<DType>(type)};
      } else {
        static_assert(std::is_arithmetic_v<T>, "run takes only ws::Tensor, numbers and, on a GPU, cudaStream_t");
        if (type >= 0) refuse("a tensor, and should be taken as a ws::Tensor");
        if (type == kInteger) return static_cast<T>(value);
        if (!std::is_floating_point_v<T>) refuse("a real number, and should be taken as a float or a double");
        double real;
        std::memcpy(&real, &value, sizeof real);
        return static_cast<T>(real);
      }
    }
  }

  [[noreturn]] void refuse(const char* what) const {
    throw std::invalid_argument("argument " + std::to_string(taken) + " is " + what);
  }
};

// Null on success, or else a message that lasts until this thread's next call.
template <class Result, class... Parameters>
const char* call(Result (*run)(Parameters...), const std::string& name, const int64_t* words, int64_t count,
                 void* stream) {
  static_assert(std::is_void_v<Result>, "run fills the outputs that it is given, and returns void");
  static thread_local std::string failure;
  try {
    constexpr int64_t wanted = (0 + ... + !kIsStream<std::decay_t<Parameters>>);
    if (count != wanted) {
      throw std::invalid_argument(name + " takes " + std::to_string(wanted) + " arguments, and the problem has " +
                                  std::to_string(count) +
                                  (name == "prepare" ? ": its constant inputs" : ": its inputs, then its outputs"));
    }
    [[maybe_unused]] Arguments arguments{words, stream};
    // Braces evaluate from left to right.
    std::tuple<std::decay_t<Parameters>...> values{arguments.take<std::decay_t<Parameters>>()...};
    std::apply(run, values);
#ifdef WARPSMITH_CUDA
    if (const cudaError_t error = cudaGetLastError()) {
      throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
    }
#endif
    return nullptr;
  } catch (const std::exception& error) {
    failure = *error.what() ? error.what() : "run threw an exception";
  } catch (...) {
    failure = "run threw an exception";
  }
  return failure.c_str();
}

}  // namespace ws::detail

#define WARPSMITH_EXPORT(symbol, function)                                                                  \
  extern "C" __attribute__((visibility("default"))) const char* symbol(const int64_t* words, int64_t count, \
                                                                       void* stream) {                      \
    return ws::detail::call(function, #function, words, count, stream);                                     \
  }
