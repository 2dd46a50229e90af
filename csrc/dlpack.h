// The part of DLPack's C exchange interface, version 1, through which a framework describes a
// tensor without a copy or a Python call. The layout is that of https://dmlc.github.io/dlpack.
#pragma once

#include <cstdint>

namespace roundel::dlpack {

constexpr char kCapsuleName[] = "dlpack_exchange_api";

struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t axes;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

struct Interface {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* python_object, Tensor* out);  // Not zero if it has set a Python error.
};

// Whether it has elements, which lie in memory in the order of their indices with no gaps.
inline bool is_contiguous(const Tensor& tensor) {
  int64_t elements = 1;
  for (int axis = tensor.axes - 1; axis >= 0; elements *= tensor.shape[axis--]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != elements) return false;
  }
  return tensor.data && elements;
}

}  // namespace roundel::dlpack
