// The calling convention for a solution in one .cu or .cpp file. It needs none of PyTorch's headers.
//
//   void run(ws::Tensor x, float eps, ws::Tensor y, cudaStream_t stream);
//
// `run` takes the problem's inputs, then its outputs, which it fills. A tensor is a ws::Tensor and a scalar is any
// arithmetic type. On a GPU the stream to launch on may come last. To report a failure, throw a std::exception.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#define WARPSMITH_CONVENTION 1

#ifdef WARPSMITH_CUDA
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace ws {
using bfloat16 = __nv_bfloat16;
using float16 = __half;
}  // namespace ws
#else
#include "warpsmith_floats.h"
#endif

namespace ws {

enum class DType : int32_t {
  float64,
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  float4_e2m1fn_x2,
  int64,
  int32,
  int16,
  int8,
  uint8,
  boolean,
};

namespace detail {

inline const char* name(DType dtype) {
  constexpr const char* names[] = {
      "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2",
      "int64",   "int32",   "int16",   "int8",     "uint8",         "bool"};
  return names[static_cast<int>(dtype)];
}

// Whether `dtype` may be read as T. Only plain numbers are checked: bytes, float4 or a struct may view anything.
template <class T>
constexpr bool readable_as(DType dtype) {
  if (std::is_same_v<T, double>) return dtype == DType::float64;
  if (std::is_same_v<T, float>) return dtype == DType::float32;
  if (std::is_same_v<T, float16>) return dtype == DType::float16;
  if (std::is_same_v<T, bfloat16>) return dtype == DType::bfloat16;
  if (std::is_same_v<T, int64_t>) return dtype == DType::int64;
  if (std::is_same_v<T, int32_t>) return dtype == DType::int32;
  if (std::is_same_v<T, int16_t>) return dtype == DType::int16;
  if (std::is_same_v<T, bool>) return dtype == DType::boolean;
  return true;
}

}  // namespace detail

// Contiguous and row-major. `pointer` is on the problem's device; the rest is on the host, until `run` returns.
struct Tensor {
  void* pointer;
  const int64_t* shape;
  int32_t ndim;
  DType dtype;

  template <class T>
  T* data() const {
    if (!detail::readable_as<std::remove_cv_t<T>>(dtype)) {
      throw std::invalid_argument(std::string("data<T>() asks for another type than the tensor's ") +
                                  detail::name(dtype));
    }
    return static_cast<T*>(pointer);
  }

  // A negative dimension counts from the end.
  int64_t size(int dimension) const {
    if (dimension < -ndim || dimension >= ndim) {
      throw std::out_of_range("size(" + std::to_string(dimension) + ") of a tensor with " + std::to_string(ndim) +
                              " dimensions");
    }
    return shape[dimension < 0 ? dimension + ndim : dimension];
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int dimension = 0; dimension < ndim; ++dimension) count *= shape[dimension];
    return count;
  }
};

}  // namespace ws
